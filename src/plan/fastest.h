// The layout that a plan recommends.
#pragma once

#include <optional>

#include "src/plan/machines.h"

// Of the layouts that fit and leave no rank idle, the one that is calculated to take the least time for a token.
// It may have another stage, recomputation and shard size, another micro-batch and a larger batch. It has
// a replica for each shard group, unless it `keeps_replicas`. Then whole shard groups may idle in the last turn.
std::optional<TrainingConfig> fastest_layout(const TrainingConfig& given, const Machines& machines,
                                             bool keeps_replicas);
