// What a run leaves behind: checkpoints as it goes, and at its end a last one and the export.
//
// A save that comes due pauses training only to copy the state, and save.h then writes the copy in the background. The
// last save, and any save for whose copy there is no room, is written from the state itself, while training waits.
// A save that fails does not end the run, which tries again at the next one, though not for ever.
#pragma once

#include "src/report/log.h"
#include "src/run/exporter.h"
#include "src/run/save.h"
#include "src/store/shelf.h"
#include "src/store/state_copy.h"
#include "src/train/divergence.h"

// This is collective. It says whether any rank has been asked to stop.
bool any_rank_stops(Group& group);

// This is collective. It reserves nothing if the job needs no copy, or if some host has no room to spare for it.
StateCopy reserve_copy_for_saves(const Fsdp& fsdp, const Backend& backend, const Settings& settings,
                                 const Origin& origin, Notices& notices);

// All calls are collective.
class Saver {
 public:
  Saver(const Fsdp& fsdp, const Settings& settings, const Origin& origin, const Data& data, DivergenceWatch& watch,
        StateCopy& copy, Log& log);

  // Returns false if a request to stop came while it waited for the save before. Then the job ends at this step.
  bool save_if_due(i64 step);
  // Moves a save that is in flight along, without waiting for it. The communication stream must be empty.
  void attend();
  // Saves the step at which the job ends, unless it is saved already or --checkpoint-every is 0.
  std::optional<Error> try_last_save(i64 step);
  // This is for an error that ends the run although its steps so far are good, as when a data file goes bad.
  [[noreturn]] void save_and_throw(i64 step, const Error& error);
  // Saves, exports and reports. It throws if the run has diverged.
  void finish(i64 step, Exporter& exporter, const CommandLine& line);

 private:
  using Clock = std::chrono::steady_clock;

  Standing standing_at(i64 step);
  Manifest describe(i64 step);
  void start(i64 step, Clock::time_point began, StateReader read);
  void start_from_copy(i64 step, Clock::time_point began);
  void commit(const std::vector<ShardFile>& files);
  std::optional<Error> conclude();
  std::optional<Error> save_and_wait(i64 step, Clock::time_point began);
  void tally(const std::optional<Error>& failure);
  void settle();
  bool await_turn(i64 step);
  bool supersede(i64 step);
  std::optional<Checkpoint> find_refuge() const;
  std::string way_back(const CommandLine& line) const;
  void report_end(i64 step, Health health);

  const Fsdp& fsdp_;
  Group& group_;
  const Settings& settings_;
  const Origin& origin_;
  const Data& data_;
  DivergenceWatch& watch_;
  StateCopy& copy_;
  Log& log_;
  std::optional<Shelf> shelf_;
  i64 saved_step_;
  int failures_ = 0;  // In a row.
  bool has_blamed_disk_ = false;

  // The newest save. While it is being committed, the leader's writer reads these, and has the shelf and
  // `committed_` to itself.
  Manifest manifest_;
  Clock::time_point began_;
  double paused_seconds_ = 0;
  struct {
    double seconds = 0;
    std::string warning;
  } committed_;
  std::optional<Save> in_flight_;  // This comes last, so that the writer ends before anything that it uses.
};
