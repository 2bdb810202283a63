// Converts between the core's plain structs and Python, field by field and by name.
//
// From Python, a struct is read from any object with those attributes, such as a protobuf
// message. To Python, it becomes a dict, which a protobuf message's constructor takes.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace rpg::bindings {

namespace py = pybind11;

template <typename T>
struct Fields;

// Lists every field of a struct, in order. The compiler rejects a list of the wrong length.
#define RPG_FIELDS(Type, ...)                              \
  template <>                                              \
  struct Fields<Type> {                                    \
    static constexpr const char* kName = #Type;            \
    template <typename Struct, typename Visit>             \
    static void Each(Struct& whole, Visit visit) {         \
      static const auto names = InternNames(#__VA_ARGS__); \
      auto& [__VA_ARGS__] = whole;                         \
      VisitAll(names.data(), visit, __VA_ARGS__);          \
    }                                                      \
  }

#define RPG_NO_FIELDS(Type)                     \
  template <>                                   \
  struct Fields<Type> {                         \
    static constexpr const char* kName = #Type; \
    template <typename Struct, typename Visit>  \
    static void Each(Struct&, Visit) {}         \
  }

// The strings are never freed, so that nothing touches the interpreter after it has shut down.
inline std::vector<py::handle> InternNames(const char* list) {
  std::vector<py::handle> names;
  std::istringstream stream(list);
  for (std::string name; std::getline(stream >> std::ws, name, ',');) {
    names.push_back(PyUnicode_InternFromString(name.c_str()));
  }
  return names;
}

template <typename Visit, typename... Members>
void VisitAll(const py::handle* name, Visit visit, Members&... members) {
  (visit(*name++, members), ...);
}

template <typename T>
struct Convert {
  static constexpr bool kScalar = std::is_arithmetic_v<T> || std::is_same_v<T, std::string>;

  static T From(py::handle from) {
    if constexpr (kScalar) {
      return from.cast<T>();
    } else if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(from.cast<int>());
    } else {
      T value;
      Fields<T>::Each(value, [from](py::handle name, auto& member) {
        member = Convert<std::decay_t<decltype(member)>>::From(py::getattr(from, name));
      });
      return value;
    }
  }

  static py::object To(const T& value) {
    if constexpr (kScalar) {
      return py::cast(value);
    } else if constexpr (std::is_enum_v<T>) {
      return py::int_(static_cast<int>(value));
    } else {
      py::dict dict;
      Fields<T>::Each(value, [&dict](py::handle name, const auto& member) {
        dict[name] = Convert<std::decay_t<decltype(member)>>::To(member);
      });
      return std::move(dict);
    }
  }
};

template <typename T>
struct Convert<std::vector<T>> {
  static std::vector<T> From(py::handle from) {
    std::vector<T> values;
    for (py::handle item : from) values.push_back(Convert<T>::From(item));
    return values;
  }
  static py::object To(const std::vector<T>& values) {
    py::list list(values.size());
    for (size_t i = 0; i < values.size(); ++i) list[i] = Convert<T>::To(values[i]);
    return std::move(list);
  }
};

template <typename T>
struct Convert<std::map<std::string, T>> {
  static std::map<std::string, T> From(py::handle from) {
    std::map<std::string, T> values;
    for (py::handle key : from) values[key.cast<std::string>()] = from[key].cast<T>();
    return values;
  }
  static py::object To(const std::map<std::string, T>& values) {
    py::dict dict;
    for (const auto& [key, value] : values) dict[py::str(key)] = value;
    return std::move(dict);
  }
};

template <typename T>
struct Convert<std::optional<T>> {
  static std::optional<T> From(py::handle from) {
    return from.is_none() ? std::nullopt : std::optional(Convert<T>::From(from));
  }
  static py::object To(const std::optional<T>& value) {
    return value ? Convert<T>::To(*value) : py::none();
  }
};

template <typename T>
struct Convert<std::shared_ptr<const T>> {
  static std::shared_ptr<const T> From(py::handle from) {
    return std::make_shared<const T>(Convert<T>::From(from));
  }
  static py::object To(const std::shared_ptr<const T>& value) { return Convert<T>::To(*value); }
};

}  // namespace rpg::bindings
