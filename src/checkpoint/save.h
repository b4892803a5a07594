// One save, from its first byte to its end. All of its work on the disk is done by another thread, the writer:
//
//   writing      each rank's writer writes and syncs that rank's shard
//   committing   if all succeeded, the leader's writer makes the checkpoint whole, and removes old ones
//   clearing     if anything failed, the leader's writer removes what was written
//
// A stage begins only when every rank has finished the one before. The writers cannot tell each other, because MPI
// serves one thread at a time. So the ranks' main threads do it, whenever they call `wait`.
#pragma once

#include <future>

#include "src/checkpoint/checkpoint.h"

// All calls but the constructor and the destructor are collective, and the communication stream must be empty.
class Save {
 public:
  using Commit = std::function<void(const std::vector<ShardFile>& files)>;

  // The writer starts at once. It calls `read` for the values, and on the leader it later calls `commit`.
  Save(const Layout& layout, Group& group, fs::path run, i64 step, StateReader read, Commit commit);

  // Moves the save along for that many seconds at most, and says whether it is over. With 0, it only looks.
  bool wait(double seconds = INFINITY);

  std::optional<Error> failure;  // All ranks hold the same error.

 private:
  enum class Stage { writing, committing, clearing, over };

  void start_writer(std::function<void()> work);
  void begin_next_stage();

  const Layout& layout_;
  Group& group_;
  const fs::path run_;
  const i64 step_;
  const Commit commit_;
  Stage stage_ = Stage::writing;
  ShardFile shard_;
  std::future<void> writer_;  // This comes last, so that the writer ends before anything that it uses.
};
