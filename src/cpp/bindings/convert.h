// Converts between the generated structs and Python's protobuf messages, field by field and by
// name. An enum keeps the number that its .proto gives it.
//
// To Python, a struct becomes a dict, which its message's constructor takes.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace rpg::bindings {

namespace py = pybind11;

// Calls `visit` with each field's name, as a Python string, and its member.
template <typename Struct, typename Visit>
void EachField(Struct& whole, Visit visit) {
  // They are never freed, so that nothing touches the interpreter after it has shut down.
  static const auto names = [&whole] {
    std::vector<py::handle> interned;
    Struct::EachField(whole, [&interned](const char* name, const auto&) {
      interned.push_back(PyUnicode_InternFromString(name));
    });
    return interned;
  }();
  auto name = names.begin();
  Struct::EachField(whole, [&](const char*, auto& member) { visit(*name++, member); });
}

template <typename T>
constexpr bool kIsOptional = false;
template <typename T>
constexpr bool kIsOptional<std::optional<T>> = true;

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
      EachField(value, [from](py::handle name, auto& member) {
        using Member = std::decay_t<decltype(member)>;
        if constexpr (kIsOptional<Member>) {
          if (!from.attr("HasField")(name).template cast<bool>()) return;
        }
        member = Convert<Member>::From(py::getattr(from, name));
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
      EachField(value, [&dict](py::handle name, const auto& member) {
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
  static std::optional<T> From(py::handle from) { return Convert<T>::From(from); }
  static py::object To(const std::optional<T>& value) {
    return value ? Convert<T>::To(*value) : py::none();
  }
};

template <typename T>
struct Convert<std::shared_ptr<const T>> {
  // Neighbours are mostly equal, and then share one copy. The GIL guards `last`.
  static std::shared_ptr<const T> From(py::handle from) {
    static std::weak_ptr<const T> last;
    T value = Convert<T>::From(from);
    auto shared = last.lock();
    if (shared == nullptr || !(*shared == value))
      last = shared = std::make_shared<const T>(std::move(value));
    return shared;
  }
  static py::object To(const std::shared_ptr<const T>& value) { return Convert<T>::To(*value); }
};

template <typename T>
T FromPython(PyObject* from) {
  return Convert<T>::From(from);
}

template <typename T>
PyObject* ToPython(const T& value) {
  return Convert<T>::To(value).release().ptr();
}

}  // namespace rpg::bindings
