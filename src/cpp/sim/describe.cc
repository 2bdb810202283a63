#include "sim/describe.h"

#include "model/text.h"

namespace rpg::sim {
namespace {

std::string Op(const char* name, uint64_t op) { return name + (" #" + std::to_string(op)); }

std::string Nodes(const std::vector<std::string>& node_ids) {
  std::string text;
  for (const auto& node_id : node_ids) text += " @" + node_id.substr(0, 4);
  return text;
}

struct Describer {
  std::string operator()(const Tick&) { return "tick"; }
  std::string operator()(const Request& request) {
    constexpr const char* kNames[] = {
        "CreateGroup", "AddBundles",      "RemoveBundles", "Resize",      "RemoveGroup",
        "GetGroup",    "ListGroups",      "WaitReady",     "UseBundle",   "ClaimBundle",
        "Explain",     "TransferBundles", "FindBundle",    "MoveBundles", "Configure",
        "Preview",     "Survey",          "DrainNode",     "ResumeNode",  "SetQueues",
        "ListQueues",  "TakeUsage",       "GetJob"};
    return Op(kNames[request.body.index()], request.call);
  }
  std::string operator()(const Abandon& abandon) { return Op("abandon", abandon.call); }
  std::string operator()(const Report& report) {
    std::string text = Op("report", report.sequence) + " of " + report.worker_id.substr(0, 4) +
                       " on " + report.group_id + " v" + std::to_string(report.version) +
                       " busy [" + Ranges(report.busy) + "]";
    for (const ActorCreated& created : report.created_actors)
      text += " created " + created.actor_id.substr(0, 4);
    return text;
  }
  std::string operator()(const StreamChanged& stream) {
    return stream.worker_id.substr(0, 4) + (stream.connected ? " connected" : " left");
  }
  std::string operator()(const Failed& failed) { return Op("failed", failed.op); }
  std::string operator()(const Done& done) { return Op("done", done.op); }
  std::string operator()(const NativeInfo& seen) {
    constexpr const char* kNames[] = {"absent", "placing", "parked", "placed", "removed", "queued"};
    return Op(kNames[static_cast<int>(seen.state)], seen.op) + Nodes(seen.node_ids);
  }
  std::string operator()(const ClusterReading& reading) {
    std::string text = Op("reading", reading.op);
    for (const NodeInfo& node : reading.nodes) {
      text += Nodes({node.id}) + (node.draining ? " draining " : " ") + Describe(node.available);
    }
    return text;
  }
  std::string operator()(const ActorList& seen) {
    std::string text = Op("actors", seen.op);
    for (const ActorInfo& actor : seen.actors) {
      text += " " + actor.actor_id.substr(0, 4) + (actor.dead ? " dead" : " alive");
    }
    return text;
  }
  std::string operator()(const ProcessDied& died) { return died.worker_id.substr(0, 4) + " died"; }
  std::string operator()(const DeathsMissed&) { return "deaths missed"; }

  std::string operator()(const Store& store) {
    constexpr const char* kStates[] = {"PENDING", "READY", "RESCHEDULING", "DRAINING", "REMOVED"};
    std::string text = store.entry.compaction ? "store compaction" : "store";
    for (const Queue& queue : store.entry.queues.value_or(QueueList{}).queues) {
      text += " " + queue.name + " " + Describe(queue.guarantee) + " to " + Describe(queue.limit) +
              " w" + Number(queue.weight) + " p" + std::to_string(queue.priority) + ";";
    }
    for (const Change& change : store.entry.changes) {
      text += " " + change.group.id + " " + Describe(change.group.settings.strategy) + " v" +
              std::to_string(change.group.version) + " p" +
              std::to_string(PriorityOf(change.group));
      if (const auto& queue = SharingOf(change.group).queue) text += " in " + *queue;
      for (const BundleRecord& record : change.bundles) {
        text += ", " + std::to_string(record.index) + " " +
                kStates[static_cast<int>(record.state)] + (record.used ? " used" : "") +
                Nodes(record.node_ids);
        if (!record.nominated_nodes.empty()) text += " nominated" + Nodes(record.nominated_nodes);
        if (!record.reused_carrier.empty()) text += " reuses " + record.reused_carrier;
        if (record.replaces) text += " replaces " + std::to_string(record.replaces->index);
        if (record.yields) {
          constexpr const char* kReasons[] = {" going", " preempted", " moved"};
          text += kReasons[static_cast<int>(record.yields->reason)] +
                  (" for " + record.yields->group_id.substr(0, 4));
        }
        if (!record.transfer) continue;
        constexpr const char* kStages[] = {"arrived", "arriving", "leaving",
                                           "evicted", "lost",     "given up"};
        text += std::string(" ") + kStages[static_cast<int>(record.transfer->stage)];
      }
    }
    return text;
  }
  std::string operator()(const Reply& reply) {
    return Op("reply", reply.call) + " " + reply.message;
  }
  std::string operator()(const Publish& publish) { return "publish " + publish.group_id; }
  std::string operator()(const CreateNative& create) {
    std::string text = Op("create", create.op) + " " + create.id + " " + create.spec.topology_label;
    for (const Part& part : create.spec.parts) {
      text += " " + Describe(part.resources) + Describe(part.label_selector);
    }
    return text;
  }
  std::string operator()(const AwaitNative& await) {
    return Op("await", await.op) + " " + await.id;
  }
  std::string operator()(const ReadNative& read) { return Op("read", read.op) + " " + read.id; }
  std::string operator()(const RemoveNative& remove) {
    return Op("remove", remove.op) + " " + remove.id;
  }
  std::string operator()(const ReleaseLeak& leak) {
    return Op("release", leak.op) + " " + leak.id + Nodes(leak.node_ids);
  }
  std::string operator()(const ReadCluster& poll) { return Op("poll", poll.op); }
  std::string operator()(const ReadActors& read) {
    return Op(read.actor_ids.empty() ? "recount" : "read actors", read.op);
  }
  std::string operator()(const KillActor& kill) { return "kill " + kill.actor_id.substr(0, 4); }
  std::string operator()(const CheckProcesses& check) {
    return "check " + std::to_string(check.connected.size() + check.disconnected.size());
  }

  template <typename T>
  static std::string Describe(const T& value) {
    return rpg::Describe(value);
  }
};

}  // namespace

std::string Describe(const Input& input) { return std::visit(Describer{}, input); }
std::string Describe(const Effect& effect) { return std::visit(Describer{}, effect); }

}  // namespace rpg::sim
