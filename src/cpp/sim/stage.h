// Everything in one run, wired together.
#pragma once

#include "sim/client.h"

namespace rpg::sim {

struct Stage {
  Stage(uint64_t seed, bool large, bool tracing) : large(large), world(seed, tracing) {
    gcs.on_placed = [this](const std::string& id) { ledger.OnPlaced(id); };
    host.on_publish = [this](const std::string& group_id) {
      for (Client& client : clients) client.OnPublish(group_id);
    };
    host.on_crash = [this] {
      for (Client& client : clients) client.BreakStream();
    };
  }
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;

  // One that dies is replaced, so there is always a live one.
  Client& PickClient() {
    Client& client = clients[world.random.Next() % clients.size()];
    return client.alive() ? client : PickClient();
  }
  void AddClient() { clients.emplace_back(world, host, work); }

  const bool large;
  bool shares = false;   // Whether groups have priorities.
  bool cordons = false;  // Whether nodes are emptied for maintenance.
  bool queues = false;   // Whether groups are in queues.
  bool jobs = false;     // Whether most are of a job that has a limit.
  World world;
  Gcs gcs{world};
  Work work;
  Ledger ledger{world, gcs, work};
  Host host{world, gcs, work, ledger};
  std::deque<Client> clients;
  std::string head_id, work_group_id;
  std::vector<std::string> node_ids, group_ids;
};

}  // namespace rpg::sim
