#include "src/plan/shard_ranks.h"

#include "kernels/error.h"
#include "src/plan/plan.h"

std::vector<i64> divisors_of(i64 number, i64 least) {
  std::vector<i64> found;
  for (i64 low = 1; low * low <= number; ++low) {
    if (number % low != 0) continue;
    if (low >= least) found.push_back(low);
    if (number / low >= least && number / low != low) found.push_back(number / low);
  }
  std::ranges::sort(found);
  return found;
}

namespace {

// Such as "2 or 4": the values of a rising list that lie next to one which is not in it.
std::string neighbours_in(const std::vector<i64>& allowed, i64 value) {
  const auto above = std::ranges::upper_bound(allowed, value);
  if (above == allowed.begin()) return cat(*above);
  return above == allowed.end() ? cat(allowed.back()) : cat(above[-1], " or ", *above);
}

// A shard group needs a group of micro-batches to work on, so there are no more of them than replicas.
std::vector<i64> shard_sizes(i64 replicas, i64 ranks) { return divisors_of(ranks, ceil_div(ranks, replicas)); }

}  // namespace

void check_replicas(const TrainingConfig& config, i64 ranks) {
  const i64 G = config.data.micro_batches(), R = config.sharding.replicas, S = config.sharding.shard_ranks;
  if (G % R != 0) {
    const i64 tokens = round_up(G, R) * config.data.micro_batch_tokens();
    throw Error("--replicas ", R, " does not divide the step's ", G, " micro-batches. Use --replicas ",
                neighbours_in(divisors_of(G), R), tokens > INT32_MAX ? "" : cat(", or --batch-tokens ", tokens), ".");
  }
  if (S == unset || S == config.sharding.shard_size(ranks)) return;
  const std::string nearest = "Use --shard-ranks " + neighbours_in(shard_sizes(R, ranks), S);
  if (ranks % S != 0)
    throw Error("--shard-ranks ", S, " does not divide the number of ranks, ", ranks, ". ", nearest, ".");
  throw Error("--shard-ranks ", S, " makes ", ranks / S, " shard groups, which is more than --replicas ", R, ". ",
              nearest, G % (ranks / S) == 0 ? cat(", or --replicas ", ranks / S, ", which changes the bits.") : ".");
}

i64 choose_shard_ranks(const TrainingConfig& config, i64 ranks, i64 on_host, const BudgetOf& budget) {
  const auto with_size = [&](i64 S) {
    TrainingConfig trial = config;
    trial.sharding.shard_ranks = S;
    return trial;
  };
  // First of all a shard group should stay within a host, and then few ranks should idle. Within a host a larger group
  // saves memory, and across hosts a smaller one saves traffic.
  const auto cost = [&](i64 S) {
    const bool spans_hosts = on_host % S != 0;
    return std::tuple(spans_hosts, with_size(S).accumulation_rounds(ranks), spans_hosts ? S : -S);
  };
  std::vector<i64> sizes = shard_sizes(config.sharding.replicas, ranks);
  std::ranges::sort(sizes, {}, cost);
  if (sizes.size() == 1) return ranks;
  const auto fits = [&](i64 S) { return make_plan(with_size(S), ranks).bytes.total() <= budget(with_size(S)); };
  const auto best = std::ranges::find_if(sizes, fits);
  return best == sizes.end() ? ranks : *best;  // If nothing fits, the refusal starts from the least memory.
}
