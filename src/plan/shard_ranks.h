// Which layouts hybrid sharding accepts, and which it takes by itself.
#pragma once

#include <functional>

#include "src/config/config.h"

// The divisors of a number from `least` on, in rising order.
std::vector<i64> divisors_of(i64 number, i64 least = 1);

// Throws unless the replicas divide the step's micro-batches, and a typed --shard-ranks suits this many ranks.
void check_replicas(const TrainingConfig& config, i64 ranks);

// The default for --shard-ranks, where every host has a multiple of `on_host` ranks.
using BudgetOf = std::function<i64(const TrainingConfig&)>;
i64 choose_shard_ranks(const TrainingConfig& config, i64 ranks, i64 on_host, const BudgetOf& budget);
