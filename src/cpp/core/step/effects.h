// Everything that the core can ask its host to do. core.proto defines each.
#pragma once

#include <variant>

#include "model/records.h"
#include "protos/core.h"

namespace rpg {

using Effect =
    std::variant<Store, Reply, Publish, CreateNative, AwaitNative, ReadNative, RemoveNative,
                 ReleaseLeak, ReadCluster, ReadActors, KillActor, CheckProcesses>;

}  // namespace rpg
