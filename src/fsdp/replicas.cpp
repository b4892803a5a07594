#include "src/fsdp/replicas.h"

#include "src/comm/two_levels.h"
#include "src/fsdp/fsdp.h"

ReplicaMemory take_replica_memory(Arena& arena, const Layout& layout, const ShardingConfig& config) {
  const i64 S = config.shard_size(layout.ranks);
  const bool is_ordered = config.reduce == Reduce::ordered;
  ReplicaMemory memory{.group_sums = std::vector<Tensor>(layout.units.size()), .received = {}};
  i64 largest_trained = 0, largest_ordinary = 0;
  for (i64 u = 0; u < layout.unit_count(); ++u) {
    const Unit& unit = layout.units[u];
    if (!unit.resident) largest_ordinary = std::max(largest_ordinary, unit.size);
    if (unit.frozen) continue;
    largest_trained = std::max(largest_trained, unit.size);
    // Below stage 2, the native reduction adds up a rank's own micro-batches whole.
    const i64 size = is_ordered || config.slices_gradients() ? unit.size / S : unit.size;
    memory.group_sums[u] = arena.take(&Bytes::gradients, config.gradient_type(), 1, size);
  }
  if (is_ordered && S < layout.ranks)
    memory.received =
        arena.take(&Bytes::buffers, config.gradient_type(), 1, std::min(largest_trained, largest_ordinary) / S);
  return memory;
}

Replicas::Replicas(const Fsdp& fsdp, const Shards& shards)
    : fsdp_(fsdp),
      shards_(shards),
      peers_(dynamic_cast<TwoLevels&>(fsdp.comm).peers()),
      is_shared_(shards.units.size()) {}

i64 Replicas::groups_in(i64 turn) const {
  return std::min<i64>(peers_.size(), fsdp_.config.replicas - turn * peers_.size());
}

// A shard group that is left over in the last turn repeats the last group, as a rank does in the last round.
Round Replicas::round(i64 step, i64 G, i64 i) const {
  const Communicator& shard_group = fsdp_.comm.shard_group();
  const i64 size = G / fsdp_.config.replicas, rounds = ceil_div(size, shard_group.size()), turn = i / rounds;
  const i64 group = turn * peers_.size() + std::min<i64>(peers_.rank(), groups_in(turn) - 1);
  Round round(step, {group * size, (group + 1) * size}, i % rounds, shard_group);
  round.is_idle = round.is_idle || peers_.rank() >= groups_in(turn);
  round.turn = turn;
  return round;
}

// Frozen weights never cross hosts, since each shard group has loaded all of them.
void Replicas::share_weights(i64 unit) {
  if (is_shared_[unit] || fsdp_.layout.units[unit].frozen || !fsdp_.config.slices_optimizer()) return;
  is_shared_[unit] = true;
  const Tensor& weights = shards_.units[unit].weights;
  peers_.all_gather(fsdp_.part(weights, unit, fsdp_.shard(unit)), fsdp_.part(weights, unit, fsdp_.owned(unit)));
}

// This is the engine's reduce-scatter again, among peers instead of within a shard group.
void Replicas::add_group_sums(i64 unit, const Round& round) {
  const Range shard = fsdp_.shard(unit), mine = fsdp_.owned(unit);
  const Tensor& held = shards_.replicas.group_sums[unit];
  const Tensor sum = fsdp_.part(held, unit, shard);
  const i64 K = peers_.size();

  if (fsdp_.config.reduce == Reduce::native) {
    peers_.reduce_scatter(sum);  // The sum of a shard group that was left over is zero.
    add_to_total(unit, mine, fsdp_.part(held, unit, mine), round);
  } else {
    const Tensor& inbox = K == 1 ? sum : shards_.replicas.received;
    const i64 most = inbox.size() / K;
    for (i64 done = 0; done < mine.size(); done += most) {
      const Range piece{mine.begin + done, std::min(mine.begin + done + most, mine.end)};
      const Tensor received = inbox.view(0, K, piece.size());
      peers_.all_to_all(received, sum, done);
      add_to_total(unit, piece, received.row_range(0, groups_in(round.turn)), round);
    }
  }

  // In stage 0 every rank updates everything, so after the last turn it gathers the owners' totals.
  if (fsdp_.config.slices_optimizer() || groups_in(round.turn + 1) > 0) return;
  const Tensor& total = shards_.units[unit].gradients;
  peers_.all_gather(fsdp_.part(total, unit, shard), fsdp_.part(total, unit, mine));
  fsdp_.comm.shard_group().all_gather(total, fsdp_.part(total, unit, shard));
}

// A total that is kept in bf16 is rounded at random. The random numbers depend on the group's number, and on no rank's.
void Replicas::add_to_total(i64 unit, Range range, const Tensor& sums, const Round& round) const {
  const Random random = Random::of(fsdp_.seed, Purpose::replica_rounding).at(round.step).at(unit);
  fsdp_.device.run(AddGradients{.sum = fsdp_.state(unit, range).gradients,
                                .parts = sums,
                                .from_zero = round.turn == 0,
                                .first_part = round.turn * peers_.size(),
                                .noise = {.random = random, .first = range.begin}},
                   Stream::comm);
}
