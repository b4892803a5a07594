#include "src/plan/fastest.h"

#include "kernels/elementary.h"
#include "src/plan/shard_ranks.h"

namespace {

// A smaller micro-batch saves memory. A larger one makes fewer rounds, if the batch has enough for every rank.
std::vector<i64> micro_batches_to_try(const DataConfig& data, i64 ranks) {
  if (data.packed) return {data.micro_batch};  // The rows were packed to suit it.
  std::vector<i64> all = divisors_of(data.micro_batch);
  for (i64 times = 2; data.micro_batches() % (times * ranks) == 0; times *= 2) {
    if (times * data.micro_batch_tokens() <= most_micro_batch_tokens) all.push_back(times * data.micro_batch);
  }
  return all;
}

// The given run with each shard size and micro-batch, and a batch that gives the ranks of a shard group equal work.
std::vector<TrainingConfig> batches_to_try(const TrainingConfig& given, const Machines& machines, bool keeps_replicas) {
  std::vector<TrainingConfig> all;
  const i64 ranks = machines.ranks;
  const Spread spread = machines.spread();
  for (const i64 S : divisors_of(ranks)) {
    const i64 R = keeps_replicas ? given.sharding.replicas : ranks / S;
    const bool is_whole_hosts = S == ranks || (spread.in_common == spread.on_host && S % spread.on_host == 0);
    if (R < ranks / S || !(is_whole_hosts || spread.in_common % S == 0)) continue;
    for (const i64 B : micro_batches_to_try(given.data, ranks)) {
      TrainingConfig& config = all.emplace_back(given);
      config.sharding.shard_ranks = S;
      config.sharding.replicas = R;
      config.data.micro_batch = B;
      config.data.batch_tokens = round_up(config.data.micro_batches(), R * S) * config.data.micro_batch_tokens();
      if (config.data.batch_tokens > INT32_MAX) all.pop_back();  // The flag takes no more.
    }
  }
  return all;
}

// The calculation is rough, so every change must gain something to be worth it, and one that changes the bits more.
double handicap(const TrainingConfig& given, const TrainingConfig& other, i64 ranks_on_host) {
  const auto unless = [](bool is_kept, double factor) { return is_kept ? 1 : factor; };
  const ShardingConfig &from = given.sharding, &to = other.sharding;
  // Small micro-batches make slow matrix products, and a larger batch learns less from each token.
  const double smaller = std::max(1.0, static_cast<double>(given.data.micro_batch) / other.data.micro_batch);
  const double larger = static_cast<double>(other.data.batch_tokens) / given.data.batch_tokens;
  return portable::pow(smaller * larger, 0.1) * unless(to.replicas == from.replicas, 1.05) *
         unless(other.data.micro_batch == given.data.micro_batch, 1.05) *
         unless(to.shard_ranks == ranks_on_host || to.replicas == 1, 1.02) *
         unless(to.recompute == from.recompute, 1.01) * (1 + 0.005 * std::abs(to.stage - from.stage));
}

}  // namespace

std::optional<TrainingConfig> fastest_layout(const TrainingConfig& given, const Machines& machines,
                                             bool keeps_replicas) {
  std::optional<TrainingConfig> best;
  double least_cost = INFINITY;
  for (TrainingConfig config : batches_to_try(given, machines, keeps_replicas)) {
    for (const Recompute recompute : {Recompute::none, Recompute::block}) {
      config.sharding.recompute = recompute;
      for (i64& stage = config.sharding.stage = 0; stage <= 3; ++stage) {
        if (make_plan(config, machines.ranks).bytes.total() > machines.budget(config).bytes) continue;
        const double cost = step_time(config, machines).seconds() / config.data.batch_tokens *
                            handicap(given, config, machines.spread().on_host);
        if (cost >= least_cost) continue;
        least_cost = cost;
        best = config;
      }
    }
  }
  return best;
}
