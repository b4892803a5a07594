// What a run leaves behind: checkpoints as it goes, and at its end a last one and the export.
// A save that fails does not end the run, which tries again at the next one, though not for ever.
#pragma once

#include "src/report/log.h"
#include "src/run/exporter.h"
#include "src/store/shelf.h"
#include "src/train/divergence.h"

// All calls are collective.
class Saver {
 public:
  Saver(const Fsdp& fsdp, const Settings& settings, const Origin& origin, const Data& data, DivergenceWatch& watch,
        Log& log);

  void save_if_due(i64 step);
  // Saves the step at which the job ends, unless it is saved already or --checkpoint-every is 0.
  std::optional<Error> try_last_save(i64 step);
  // This is for an error that ends the run although its steps so far are good, as when a data file goes bad.
  [[noreturn]] void save_and_throw(i64 step, const Error& error);
  // Saves, exports and reports. It throws if the run has diverged.
  void finish(i64 step, Exporter& exporter, const CommandLine& line);

 private:
  Standing standing_at(i64 step);
  std::optional<Error> try_save(i64 step);
  std::optional<Checkpoint> find_refuge() const;
  std::string way_back(const CommandLine& line) const;
  void report_end(i64 step, Health health);

  const Fsdp& fsdp_;
  const Settings& settings_;
  const Origin& origin_;
  const Data& data_;
  DivergenceWatch& watch_;
  Log& log_;
  std::optional<Shelf> shelf_;
  i64 saved_step_;
  int failures_ = 0;
};
