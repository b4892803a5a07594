// One rank's share of a training run. The trainer owns the rank's memory, the engine and the model, and says what a
// step, a validation and a prediction consist of.
#pragma once

#include "src/data/loader.h"
#include "src/train/memory.h"

struct StepResult {
  double loss, grad_norm;        // Both are from before the update, and the norm is from before clipping.
  bool usable;                   // If either is not finite, or a rank had no data, nothing was updated.
  bool stop;                     // Some rank was asked to stop.
  i64 counted;                   // How many targets the loss is the mean of. With none, nothing was updated.
  i64 computed;                  // How many positions the blocks computed, padding included.
  i64 wire_bytes;                // What this rank sent.
  std::optional<Error> failure;  // Why a rank had no data. All ranks hold the same error.
};

// Long work calls this between its passes, and ends early if it returns true. All ranks must get the same answer.
using MustStop = std::function<bool()>;
inline bool never_stop() { return false; }

// Every rank must make the same calls, the constructor included, and every rank gets the same results.
class Trainer {
 public:
  Trainer(Device& its_device, Communicator& its_comm, TrainingConfig its_config);

  StepResult step(i64 step, const Loader& data);
  // Returns the mean loss over the first micro-batches of the data, or nothing if it had to stop.
  std::optional<double> validate(const Loader& data, i64 micro_batches, const MustStop& must_stop = never_stop);
  // Returns the loss that the present weights have on a step's batch, or NaN if none of its targets count.
  double loss_on_batch_of(i64 step, const Loader& data);
  // Returns the logits of the token that follows these. It sees the last `window` of them at most.
  std::vector<float> predict(const std::vector<int>& tokens, i64 window);

  Device& device;
  Communicator& comm;
  const TrainingConfig config;
  const Layout layout;
  const Allocation allocation;
  Memory memory;
  Fsdp fsdp;

 private:
  i64 first_micro_batch(i64 step) const { return config.data.overfit ? 0 : (step - 1) * config.data.micro_batches(); }
  struct Score {
    double loss_sum;
    i64 counted;
  };
  std::optional<Score> score(const Loader& data, Range micro_batches, bool is_validation, const MustStop& must_stop);
  void read_step(i64 step, const Loader& data);
  void reduce_totals();
  const StepTotals& await_totals();

  // The step whose data was read last.
  struct {
    i64 step = 0;
    const Loader* data = nullptr;
    int* batches = nullptr;
    std::vector<BatchShape> shapes = {};  // One for each round.
    StepTotals counts = {};               // Of those of this rank's micro-batches that are part of the step.
    std::optional<Error> failure = {};
  } read_;

  Model model_;
  const Allocation host_batches_, host_totals_;
  const Event totals_reduced_;
};
