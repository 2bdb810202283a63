// Everything that the core can be told. service.proto defines the requests, and core.proto the
// rest.
#pragma once

#include <variant>

#include "model/records.h"
#include "protos/core.h"

namespace rpg {

// Answered by one Reply effect with the same `call`, now or in a later step.
struct Request {
  uint64_t call = 0;
  std::variant<CreateGroup, AddBundles, RemoveBundles, Resize, RemoveGroup, GetGroup, ListGroups,
               WaitReady, UseBundle, ClaimBundle, Explain, TransferBundles, FindBundle, MoveBundles,
               Configure, Preview, Survey, DrainNode, ResumeNode, SetQueues, ListQueues, TakeUsage,
               GetJob>
      body;
  std::string job_id{};  // The caller's, if it says.
};

using Input = std::variant<Tick, Request, Abandon, Report, StreamChanged, Failed, Done, NativeInfo,
                           ClusterReading, ActorList, ProcessDied, DeathsMissed>;

}  // namespace rpg
