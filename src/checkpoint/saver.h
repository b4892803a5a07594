// A run's saves, one at a time.
//
// A save that comes due pauses training to copy the state, and save.h then writes the copy in the background. The last
// save, and any save for whose copy there is no room, is written from the state itself while training waits.
// A save that fails does not end the run, unless it is the last or the third in a row.
#pragma once

#include "src/checkpoint/inventory.h"
#include "src/checkpoint/save.h"
#include "src/checkpoint/state_copy.h"
#include "src/log/log.h"

// All calls are collective.
class Saver {
 public:
  using Clock = std::chrono::steady_clock;

  Saver(const Fsdp& fsdp, const OutputConfig& output, const TokenizerFiles& tokenizer, StateCopy& copy, Log& log)
      : fsdp_(fsdp), group_(fsdp.comm.host()), output_(output), tokenizer_(tokenizer), copy_(copy), log_(log) {}

  // Saves the present state, once the save before is over. Training has stood still for it since `began`.
  void save(const Manifest& manifest, Clock::time_point began, bool is_last);
  // Moves a background save along, without waiting for it. The communication stream must be empty.
  void poll();
  void wait();
  void release_copy() { copy_.release(); }
  bool has_given_up() const { return failures_ == most_failures; }

  // All ranks know the newest step that is saved. Only the leader has the list, and its writer changes that.
  i64 saved_step = -1;
  Summaries checkpoints;

 private:
  static constexpr int most_failures = 3;

  void start(StateReader read);
  void commit(const std::vector<ShardFile>& files);
  void conclude(bool is_last);

  const Fsdp& fsdp_;
  Group& group_;
  const OutputConfig& output_;
  const TokenizerFiles& tokenizer_;
  StateCopy& copy_;
  Log& log_;
  int failures_ = 0;  // In a row.
  bool has_blamed_disk_ = false;

  // The newest save. While it is being committed, the leader's writer has `manifest_` and `committed_` to itself.
  Manifest manifest_;
  Clock::time_point began_;
  std::optional<double> paused_seconds_;  // If it is in the background.
  struct {
    double seconds = 0;
    std::string warning;
  } committed_;
  std::optional<Save> in_flight_;  // This comes last, so that the writer ends before anything that it uses.
};
