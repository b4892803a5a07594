// One rank's share of a training run: its memory, and what a step, a validation and a prediction consist of.
#pragma once

#include <optional>

#include "kernels/error.h"
#include "src/data/loader.h"
#include "src/model.h"

struct StepResult {
  double loss, grad_norm;        // Before the update, and before clipping.
  bool updated;                  // False if either is not finite, or if a rank had no data.
  bool stop;                     // A rank was asked to stop.
  i64 wire_bytes;                // What this rank sent.
  std::optional<Error> failure;  // Why a rank had no data. All ranks hold the same error.
};

class Trainer {
 public:
  // All state starts at zero; state.h fills it.
  Trainer(Device& device, Communicator& comm, const Settings& settings);

  // Every rank must make the same calls, and every rank gets the same results.
  StepResult step(i64 step, const Loader& data);
  double validate(const Loader& data, i64 micro_batches);
  std::vector<float> predict(const std::vector<int>& tokens);  // The logits of the token after these.

  Device& device;
  Communicator& comm;
  const Settings settings;
  const Layout layout;

 private:
  const Allocation allocation_;

 public:
  const Memory memory;
  Fsdp fsdp;

 private:
  int* host_batch(i64 round) const { return static_cast<int*>(host_batches_.get()) + round * memory.batches.cols; }
  Batch device_batch(i64 round) const {
    return {memory.batches.row_range(round, 1), settings.micro_batch, settings.seq_len};
  }
  std::optional<Error> load_step(i64 step, const Loader& data);
  void raise_flag(i64* flag);
  void reduce_totals();
  const Totals& await_totals();

  Model model_, sampling_model_;
  const Allocation host_batches_, host_totals_;
  const Event totals_reduced_;
};
