// For hybrid sharding, the N ranks form K shard groups of S ranks each. Ranks that have the same place in their shard
// groups are peers. With two hosts of three ranks:
//
//                   peers   peers   peers
//   shard group 0     0       2       4        on one host
//   shard group 1     1       3       5        on the other
//
// The ranks are numbered anew for this, column by column. A set of peers then owns neighbouring slices of a unit, which
// together are the slice that each of them holds for its shard group. And rank r still owns slice r, so checkpoints
// and exports need to know nothing of all this.
#pragma once

#include "src/comm/communicator.h"

class TwoLevels final : public Communicator {
 public:
  // Makes the communicator of one level.
  using Connect = std::function<std::unique_ptr<Communicator>(Group& group, bool of_peers)>;

  // `place` numbers the job's ranks host by host. Each S of them in that order become a shard group.
  TwoLevels(Device& device, Group& job, int place, int S, const Connect& connect)
      : TwoLevels(device, renumbered(job, place, S), job.size() / S, connect) {}

  Communicator& shard_group() override { return *shard_comm_; }
  Communicator& peers() { return *peer_comm_; }
  i64 bytes_sent() const override { return shard_comm_->bytes_sent() + peer_comm_->bytes_sent(); }

 private:
  static std::unique_ptr<Group> renumbered(Group& job, int place, int S) {
    const int K = job.size() / S, row = place / S, column = place % S;
    return std::make_unique<Group>(job, 0, column * K + row);
  }

  TwoLevels(Device& device, std::unique_ptr<Group> all, int K, const Connect& connect)
      : Communicator(device, *all),
        all_(std::move(all)),
        shard_ranks_(*all_, rank() % K, rank()),
        peer_ranks_(*all_, rank() / K, rank()),
        shard_comm_(connect(shard_ranks_, false)),
        peer_comm_(connect(peer_ranks_, true)) {}

  // Only a step's totals travel among all ranks. They are integers, so summing them level by level is exact, and it
  // saves the memory that a third communicator would take on a GPU.
  void queue(const Collective& c) override {
    if (c.kind != Collective::all_reduce) throw Error("internal error: an ", c.name(), " spans both levels.");
    shard_comm_->all_reduce(c.whole);
    peer_comm_->all_reduce(c.whole);
  }

  const std::unique_ptr<Group> all_;
  Group shard_ranks_, peer_ranks_;
  const std::unique_ptr<Communicator> shard_comm_, peer_comm_;
};
