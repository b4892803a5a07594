// One training step, as every rank runs it:
//
//   for each round:   forward and backward on this rank's micro-batch, while the engine sums the gradients
//   all-reduce the loss, the squared norm of the gradient, and a few counts
//   clip, and update this rank's slice of the weights
#include "src/train/trainer.h"

#include "kernels/floats.h"
#include "src/base/signals.h"
#include "src/fsdp/optimizer.h"

Trainer::Trainer(Device& its_device, Communicator& its_comm, TrainingConfig its_config)
    : device(its_device),
      comm(its_comm),
      config(std::move(its_config)),
      layout(make_layout(config, comm.size())),
      allocation(comm.allocate_on_all(Memory(config, layout).arena.used.total())),
      memory(config, layout, allocation.get()),
      fsdp(device, comm, layout, memory.shards, config.seed),
      model_(fsdp, memory.activations, config),
      host_batches_(device.allocate_host(2 * memory.batches.bytes())),
      host_totals_(device.allocate_host(sizeof(StepTotals))),
      totals_reduced_(device.create_event()) {
  device.set_workspace(memory.workspace);
}

StepResult Trainer::step(i64 step, const Loader& data) {
  auto* totals = memory.totals.as<StepTotals>();
  const i64 G = config.data.micro_batches(), sent_before = comm.bytes_sent();
  comm.set_step(step);
  if (read_.step != step || read_.data != &data) read_step(step, data);
  const std::optional<Error> failure = read_.failure;
  device.copy(memory.batches.data, read_.batches, memory.batches.bytes(), Stream::compute);
  auto* start = static_cast<StepTotals*>(host_totals_.get());
  *start = read_.counts;
  device.copy(totals, start, sizeof(StepTotals), Stream::compute);

  // Gradient accumulation. Each round adds up to N more of the step's G micro-batches to the owners' sums.
  for (i64 i = 0; i < memory.batches.rows; ++i) {
    const Round round = fsdp.round(step, G, i);
    fsdp.begin_round(round);
    model_.train(Batch(memory.batches.row_range(i, 1), read_.shapes[i]), round.is_idle ? nullptr : &totals->loss);
  }

  // The loss, the norm, the counts and the flags go into one all-reduce, so that all ranks then decide alike.
  add_gradient_squares(fsdp, totals);
  if (stop_requested()) device.fill({&totals->stops, Type::byte, 1, 1}, 1, Stream::comm);
  reduce_totals();

  // Without this wait, the update could read the norm or the summed gradients before the communication stream has
  // written them. A step whose update is skipped still counts, for the schedule and for AdamW's bias correction.
  device.wait(Stream::compute, totals_reduced_);
  update_weights(fsdp, config.optimizer, step, totals, memory.clip_scale.as<float>());

  // So far the host has only queued work, and a GPU is still busy with it. That leaves time to read the next step's
  // data, before the one place in a step where the host waits for the device.
  read_step(step + 1, data);
  const StepTotals& result = await_totals();
  const i64 counted = result.targets - result.ignored;
  return {.loss = result.loss.value() / std::max<i64>(counted, 1),
          .grad_norm = result.norm(),
          .usable = result.usable(),
          .stop = result.stops != 0,
          .counted = counted,
          .computed = result.computed,
          .wire_bytes = comm.bytes_sent() - sent_before,
          .failure = result.failures ? comm.host().first_error(failure) : std::nullopt};
}

// Reads this rank's micro-batches into host memory. A rank that cannot read its data must still make the step's
// collectives, or the others would hang. So it keeps the error, and trains on zeros.
void Trainer::read_step(i64 step, const Loader& data) {
  // The two halves of the memory take turns, because the last step's copy to the device may not have run yet.
  int* const halves = static_cast<int*>(host_batches_.get());
  read_ = {.step = step, .data = &data, .batches = read_.batches == halves ? halves + memory.batches.size() : halves};
  for (i64 i = 0; i < memory.batches.rows; ++i) {
    const Round round = fsdp.round(step, config.data.micro_batches(), i);
    Sequences sequences(config.data.micro_batch_tokens());
    try {
      sequences = data.read(first_micro_batch(step) + round.mine);
    } catch (const Error& error) {
      if (!read_.failure) read_.failure = error;
      read_.counts.failures = 1;
    }
    const BatchShape shape = lay_out_batch(read_.batches + i * memory.batches.cols, sequences, config);
    read_.shapes.push_back(shape);
    if (round.is_idle) continue;
    read_.counts.targets += std::ssize(sequences.targets);
    read_.counts.ignored += sequences.ignored();
    read_.counts.computed += shape.B * shape.T;
  }
}

void Trainer::reduce_totals() {
  comm.all_reduce(memory.totals);
  device.copy(host_totals_.get(), memory.totals.data, sizeof(StepTotals), Stream::comm);
  device.record(totals_reduced_, Stream::comm);
}

const StepTotals& Trainer::await_totals() {
  device.synchronize(Stream::comm);
  return *static_cast<const StepTotals*>(host_totals_.get());
}

// Forward passes alone.
std::optional<Trainer::Score> Trainer::score(const Loader& data, Range micro_batches, bool is_validation,
                                             const MustStop& must_stop) {
  device.fill(memory.totals, 0);
  std::vector<int> batch(memory.batches.cols);
  const i64 begin = micro_batches.begin, end = micro_batches.end;
  i64 mine = 0;  // This rank's targets that count.
  i64 first = begin;
  for (; first < end; first += comm.size()) {
    if (first > begin && must_stop()) break;
    // A rank without a micro-batch still makes the pass, because the others need its slices of the weights.
    const i64 j = first + comm.rank();
    Sequences sequences(0);
    comm.host().agree([&] { sequences = data.read(std::min(j, end - 1), is_validation); });
    if (j < end) mine += std::ssize(sequences.targets) - sequences.ignored();
    const BatchShape shape = lay_out_batch(batch.data(), sequences, config);
    device.upload(memory.batches.row_range(0, 1), batch.data());
    model_.evaluate({memory.batches, shape}, j < end ? &memory.totals.as<StepTotals>()->loss : nullptr);
  }
  // host() also waits for compute, so the losses are complete before the all-reduce.
  const i64 counted = comm.host().sum(mine);
  reduce_totals();
  fsdp.forget_gathered();  // This way every step sends the same bytes, whatever came before it.
  const Score result{await_totals().loss.value(), counted};
  return first < end ? std::nullopt : std::optional(result);
}

std::optional<double> Trainer::validate(const Loader& data, i64 micro_batches, const MustStop& must_stop) {
  const std::optional<Score> result = score(data, {0, micro_batches}, true, must_stop);
  if (!result) return {};
  return result->loss_sum / std::max<i64>(result->counted, 1);
}

double Trainer::loss_on_batch_of(i64 step, const Loader& data) {
  const i64 first = first_micro_batch(step);
  const Score result = *score(data, {first, first + config.data.micro_batches()}, false, never_stop);
  return result.counted > 0 ? result.loss_sum / result.counted : NAN;
}

// The pass always has the window's length, so that it needs only one set of kernels. Attention is causal, so the
// zeros that follow the last token change nothing.
std::vector<float> Trainer::predict(const std::vector<int>& tokens, i64 window) {
  const i64 used = std::min<i64>(window, std::ssize(tokens));
  std::vector<int> padded(tokens.end() - used, tokens.end());
  padded.resize(window);
  const Tensor on_device = memory.batches.view(0, 1, window);
  device.upload(on_device, padded.data());
  return download_floats(device, model_.predict(on_device, used - 1).slice(0, config.model.vocab));
}
