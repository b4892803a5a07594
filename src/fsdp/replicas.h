// Hybrid sharding (--replicas R): a second level above the engine, for hosts with slow links between them.
//
// No host can start alone on the sum ((g0 + g1) + g2) + ..., so this changes the sum. The step's micro-batches are cut
// into R groups. Each group is summed in order, and then the R sums are, in order:
//
//   R = 2:   ((g0 + g1) + g2) + ((g3 + g4) + g5)
//
// The bits then depend on R, and still on nothing about the ranks. Those form K shard groups, usually one a host
// (src/comm/two_levels.h). In each turn, the shard groups take the next K groups of micro-batches, one each, and run
// plain FSDP on them. So the turns are to shard groups what the rounds are to ranks.
//
// Every element still has one owner among all ranks, who alone has its optimizer state. Two things cross hosts: a
// finished group's sum goes to the owners, and their new weights come back.
#pragma once

#include "src/config/config.h"
#include "src/fsdp/arena.h"
#include "src/fsdp/round.h"

class Fsdp;
struct Shards;

struct ReplicaMemory {
  std::vector<Tensor> group_sums;  // For each trained unit, the sum over the group that is being computed.
  Tensor received;                 // Where the all-to-all puts the peers' sums.
};
ReplicaMemory take_replica_memory(Arena& arena, const Layout& layout, const ShardingConfig& config);

// All of this is queued on the communication stream, so it needs no events of its own.
class Replicas {
 public:
  Replicas(const Fsdp& fsdp, const Shards& shards);

  Round round(i64 step, i64 G, i64 i) const;

  // Completes this rank's shard of the weights with what its peers have updated, unless that has been done.
  void share_weights(i64 unit);
  void forget_shared() { is_shared_.assign(is_shared_.size(), false); }

  // After a group's last round: sends its sum to the owners, who add it to the step's.
  void add_group_sums(i64 unit, const Round& round);

 private:
  // How many shard groups have a group of micro-batches in a turn.
  i64 groups_in(i64 turn) const;
  void add_to_total(i64 unit, Range range, const Tensor& sums, const Round& round) const;

  const Fsdp& fsdp_;
  const Shards& shards_;
  Communicator& peers_;
  std::vector<bool> is_shared_;
};
