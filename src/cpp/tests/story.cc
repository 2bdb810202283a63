#include "tests/story.h"

#include "model/text.h"

namespace rpg {
namespace {

std::string NameOf(const std::string& id) {
  const bool rivals = GroupOf(id) == kRival;
  if (KindOf(id) == IdKind::kAnchor) return rivals ? "anchor100" : "anchor";
  if (KindOf(id) == IdKind::kFence) return "fence";
  return (KindOf(id) == IdKind::kCarrier ? "c" : "p") +
         std::to_string(NumberOf(id) + 100 * rivals) + std::string(GenerationOf(id), '\'');
}

// The nodes that it prefers or insists on. None for one that is meant to wait.
std::string PinsOf(const NativeSpec& spec) {
  std::string pins = spec.soft_target_node_id.substr(0, 1);
  for (const Part& part : spec.parts) {
    const auto pin = part.label_selector.find(kNodeIdLabel);
    if (pin != part.label_selector.end() && IsHex(pin->second, 56)) pins += pin->second[0];
  }
  return pins;
}

std::string Show(const Reply& reply) {
  if (reply.refusal != Refusal::kNone) return "refuse";
  const ChangeReply answer = reply.change.value_or(ChangeReply{});
  return "reply" + (answer.added.empty() ? "" : " added " + Ranges(answer.added)) +
         (answer.removed.empty() ? "" : " removed " + Ranges(answer.removed)) +
         (reply.wait_ready && reply.wait_ready->ready ? " ready" : "");
}

}  // namespace

void Story::Begin(const std::map<char, double>& cpus, const std::vector<BundleSpec>& bundles,
                  Strategy strategy) {
  for (const auto& [letter, count] : cpus) {
    nodes_[letter] = {NodeId(letter), {}, {{"CPU", count}}, {{"CPU", count}}};
  }
  Restart();
  CreateGroup request{kGroup, settings_, bundles, {}};
  request.settings.job_id = kJob;
  request.settings.strategy = strategy;
  placed_.insert("anchor");
  Ask(request);
  Obey();
  Look();
}

void Story::CreateRival(const std::vector<BundleSpec>& bundles, int64_t priority) {
  CreateGroup request{kRival, {}, bundles, {}, Sharing{priority}};
  request.settings.job_id = kJob;
  placed_.insert("anchor100");
  Ask(request);
}

std::string Story::Restart() {
  ops_.clear();
  core_ = std::make_unique<Core>(now_ms_, tuning_);
  EXPECT_EQ(core_->Load(now_ms_, journal_), "");
  return Tell(Tick{});
}

std::string Story::Expect(const std::string& verb, const std::string& id, uint64_t op) {
  ids_[NameOf(id)] = id;
  ops_[verb + " " + NameOf(id)] = op;
  return verb + " " + NameOf(id);
}

// Effects that come with the mere passing of time are left out.
std::string Story::Note(const Effect& effect) {
  if (auto* store = std::get_if<Store>(&effect)) {
    if (store->entry.compaction) journal_.clear();
    journal_.push_back(store->entry);
    return "store";
  }
  if (auto* reply = std::get_if<Reply>(&effect)) return Show(reply_ = *reply);
  if (auto* create = std::get_if<CreateNative>(&effect)) {
    specs_[NameOf(create->id)] = create->spec;
    removed_.erase(NameOf(create->id));
    once_placed_.erase(NameOf(create->id));
    const std::string pins = KindOf(create->id) == IdKind::kCarrier ? PinsOf(create->spec) : "";
    nodes_of_[NameOf(create->id)] = pins;
    return Expect("create", create->id, create->op) + (pins.empty() ? "" : " @" + pins);
  }
  if (auto* await = std::get_if<AwaitNative>(&effect)) return Expect("await", await->id, await->op);
  if (auto* read = std::get_if<ReadNative>(&effect)) return Expect("read", read->id, read->op);
  if (auto* remove = std::get_if<RemoveNative>(&effect)) {
    placed_.erase(NameOf(remove->id));
    removed_.insert(NameOf(remove->id));
    return Expect("remove", remove->id, remove->op);
  }
  if (auto* leak = std::get_if<ReleaseLeak>(&effect)) {
    return Expect("release", leak->id, leak->op) + " @" + leak->node_ids.at(0)[0];
  }
  if (auto* check = std::get_if<CheckProcesses>(&effect)) checks_.push_back(*check);
  if (auto* kill = std::get_if<KillActor>(&effect)) return "kill " + kill->actor_id.substr(0, 1);
  if (auto* poll = std::get_if<ReadCluster>(&effect)) ops_["poll"] = poll->op;
  if (auto* read = std::get_if<ReadActors>(&effect); read && read->actor_ids.empty()) {
    ops_["recount"] = read->op;
    return "recount";
  }
  return "";
}

std::string Story::Tell(const Input& input) {
  std::string text;
  for (const Effect& effect : core_->Step(now_ms_, input)) {
    if (auto line = Note(effect); !line.empty()) text += (text.empty() ? "" : "; ") + line;
  }
  return text;
}

std::string Story::Ask(Body body) { return Tell(Request{++last_call_, std::move(body)}); }

std::string Story::Add(const std::vector<BundleSpec>& bundles, const std::string& request_id) {
  return Ask(AddBundles{kGroup, request_id.empty() ? std::to_string(last_call_) : request_id, "", 0,
                        bundles});
}

std::string Story::Remove(const std::vector<int64_t>& indexes, double drain_s) {
  return Ask(RemoveBundles{kGroup, std::to_string(last_call_), "", 0, indexes, drain_s});
}

std::string Story::ResizeTo(int64_t count, Part bundle, Report report) {
  return Ask(Resize{kGroup, std::to_string(last_call_), "", 0, count, bundle, 0, report});
}

std::string Story::Join(const std::string& worker_id, char node) {
  GetGroup request;
  request.group_id = kGroup;
  request.process = {worker_id, NodeId(node)};
  return Ask(request);
}

std::string Story::After(int64_t ms) {
  now_ms_ += ms;
  return Tell(Tick{});
}

uint64_t Story::TakeOp(const std::string& effect) {
  auto op = ops_.extract(effect);
  if (!op) ADD_FAILURE() << "The core did not ask to " << effect;
  return op ? op.mapped() : 0;
}

std::string Story::Done(const std::string& effect) {
  if (effect.rfind("await ", 0) == 0) {
    once_placed_.insert(*placed_.insert(effect.substr(6)).first);
    parked_.erase(effect.substr(6));
  }
  return Tell(rpg::Done{TakeOp(effect)});
}

std::string Story::Failed(const std::string& effect) { return Tell(rpg::Failed{TakeOp(effect)}); }

std::string Story::Seen(const std::string& native, NativeState state, const std::string& nodes) {
  if (state == NativeState::kPlaced) {
    once_placed_.insert(native);
    parked_.erase(native);
    nodes_of_[native] = nodes;
  }
  if (state == NativeState::kParked) parked_.insert(native);
  const bool was_placed = once_placed_.count(native) != 0;
  NativeInfo seen{TakeOp("read " + native),
                  state,
                  {},
                  was_placed && parked_.count(native) == 0,
                  kJob,
                  was_placed,
                  retry_ms_};
  if (native[0] == 'c' && specs_.count(native) != 0) seen.parts = specs_.at(native).parts;
  for (char letter : nodes) seen.node_ids.push_back(NodeId(letter));
  seen.pinned = state == NativeState::kPlaced && specs_.count(native) != 0 &&
                specs_.at(native).soft_target_node_id.empty() && !PinsOf(specs_.at(native)).empty();
  state == NativeState::kPlaced ? void(placed_.insert(native)) : void(placed_.erase(native));
  return Tell(seen);
}

std::string Story::Recount(const std::vector<ActorInfo>& actors) {
  return Tell(ActorList{TakeOp("recount"), actors});
}

std::string Story::Look() {
  std::string text;
  while (ops_.count("poll") == 0) text += After(core_->NextWake() - now_ms_);
  ClusterReading reading{TakeOp("poll"), {}, strays_};
  reading.backlog = backlog_;
  std::map<char, NodeInfo> nodes = nodes_;
  for (const auto& name : placed_) {
    if (unlisted_.count(name) == 0) reading.reserved.push_back(ids_[name]);
    if (name[0] != 'c' || (overwritten_ && unlisted_.count(name) != 0)) continue;
    const char letter = nodes_of_.at(name)[0];
    if (nodes.count(letter) == 0) continue;
    nodes.at(letter).available["CPU"] -= specs_.at(name).parts[0].resources.at("CPU");
  }
  for (const auto& [letter, node] : nodes) reading.nodes.push_back(node);
  const std::string more = Tell(reading);
  return text + (text.empty() || more.empty() ? "" : "; ") + more;
}

bool Story::ObeyOne() {
  for (const auto& entry : ops_) {
    const std::string effect = entry.first, name = effect.substr(effect.find(' ') + 1);
    if (effect == "poll") {
      Look();
    } else if (effect == "recount") {
      Recount({});
    } else if (effect.rfind("await ", 0) == 0 &&
               (name[0] == 'p' || (name[0] == 'c' && !Fits(name)))) {
      continue;
    } else if (effect.rfind("read ", 0) != 0) {
      Done(effect);
    } else if (removed_.count(name) != 0) {
      Seen(name, NativeState::kRemoved);
    } else if (name[0] == 'p') {
      Seen(name, NativeState::kParked);
    } else if (name[0] != 'c') {
      Seen(name, NativeState::kPlaced, "a");
    } else if (specs_.count(name) == 0) {
      Seen(name, NativeState::kAbsent);
    } else {
      Fits(name) ? Seen(name, NativeState::kPlaced, nodes_of_.at(name))
                 : Seen(name, NativeState::kParked);
    }
    return true;
  }
  return false;
}

void Story::Obey() {
  for (int i = 0; i < 10; ++i) {
    After(30);
    while (ObeyOne()) continue;
  }
}

std::string Story::Table(const std::string& group_id) const {
  constexpr const char* kStates[] = {"PENDING", "READY", "RESCHEDULING", "DRAINING"};
  std::string text;
  for (const auto& [index, bundle] : core_->groups().at(group_id).bundles()) {
    if (bundle.record.state == BundleState::kRemoved) continue;
    text += (text.empty() ? "" : " ") + std::to_string(index) + ":" +
            kStates[static_cast<int>(bundle.record.state)];
    for (const auto& node_id : bundle.record.node_ids) text += "@" + node_id.substr(0, 1);
  }
  return text;
}

}  // namespace rpg
