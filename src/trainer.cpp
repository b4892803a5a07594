#include "src/trainer.h"

#include "src/floats.h"
#include "src/optimizer.h"
#include "src/signals.h"

Trainer::Trainer(Device& its_device, Communicator& its_comm, const Settings& its_settings)
    : device(its_device),
      comm(its_comm),
      settings(its_settings),
      layout(gpt2_layout(settings.shape, comm.size())),
      allocation_(device.allocate(lay_out(settings, layout).bytes.total())),
      memory(lay_out(settings, layout, allocation_.get())),
      fsdp(device, comm, settings, layout, memory.shards),
      model_(device, fsdp, settings, memory.activations),
      sampling_model_(device, fsdp, settings, memory.sampling),
      host_batches_(device.allocate_host(memory.batches.bytes())),
      host_totals_(device.allocate_host(sizeof(Totals))),
      totals_reduced_(device.create_event()) {
  device.set_workspace(memory.workspace);
  device.fill({allocation_.get(), Type::byte, 1, memory.bytes.lasting()}, 0);  // The lasting state comes first.
  fsdp.forget_gathered();
}

StepResult Trainer::step(i64 step, const Loader& data) {
  auto* totals = memory.totals.as<Totals>();
  const i64 G = settings.micro_batches(), N = comm.size(), sent_before = comm.bytes_sent();
  const std::optional<Error> failure = load_step(step, data);
  device.fill(memory.totals, 0);

  // Gradients: each round adds up to N more micro-batches to the owners' sums.
  for (i64 first = 0; first < G; first += N) {
    const Round round{step, first, std::min(N, G - first), first + N >= G};
    fsdp.begin_round(round);
    model_.train(device_batch(first / N), comm.rank() < round.count ? &totals->loss : nullptr);
  }

  // The loss, the norm and the flags, in one all-reduce. All ranks then decide alike.
  add_gradient_squares(device, fsdp, totals);
  if (failure) raise_flag(&totals->failures);
  if (stop_requested()) raise_flag(&totals->stops);
  reduce_totals();

  // The update needs the global norm, and the summed gradients that came before it on that stream.
  device.wait(Stream::compute, totals_reduced_);
  update_weights(device, fsdp, settings, memory, step);

  // The step's only wait on the host. A GPU goes on with the update while the next step's data is read.
  const Totals& result = await_totals();
  return {.loss = result.loss.value() / settings.batch_tokens,
          .grad_norm = std::sqrt(result.squares.value()),
          .updated = result.usable(),
          .stop = result.stops != 0,
          .wire_bytes = comm.bytes_sent() - sent_before,
          .failure = result.failures ? comm.host().first_error(failure) : std::nullopt};
}

// A rank that cannot read its data must still make the step's collectives, or the others would hang.
std::optional<Error> Trainer::load_step(i64 step, const Loader& data) {
  std::optional<Error> failure;
  const i64 G = settings.micro_batches();
  for (i64 round = 0; round < memory.batches.rows; ++round) {
    const i64 j = std::min(round * comm.size() + comm.rank(), G - 1);
    try {
      data.fill(host_batch(round), settings.overfit ? j : (step - 1) * G + j);
    } catch (const Error& error) {
      if (!failure) failure = error;
      std::fill_n(host_batch(round), memory.batches.cols, 0);
    }
  }
  device.copy(memory.batches.data, host_batch(0), memory.batches.bytes(), Stream::compute);
  return failure;
}

void Trainer::raise_flag(i64* flag) { device.fill({flag, Type::byte, 1, 1}, 1, Stream::comm); }

void Trainer::reduce_totals() {
  comm.all_reduce(memory.totals);
  device.copy(host_totals_.get(), memory.totals.data, sizeof(Totals), Stream::comm);
  device.record(totals_reduced_, Stream::comm);
}

const Totals& Trainer::await_totals() {
  device.synchronize(Stream::comm);
  return *static_cast<const Totals*>(host_totals_.get());
}

double Trainer::validate(const Loader& data, i64 micro_batches) {
  device.fill(memory.totals, 0);
  for (i64 first = 0; first < micro_batches; first += comm.size()) {
    const i64 j = first + comm.rank();
    comm.host().agree([&] { data.fill(host_batch(0), std::min(j, micro_batches - 1)); });
    device.upload(memory.batches.row_range(0, 1), host_batch(0));
    model_.evaluate(device_batch(0), j < micro_batches ? &memory.totals.as<Totals>()->loss : nullptr);
  }
  comm.drain();
  reduce_totals();
  fsdp.forget_gathered();  // So that every step sends the same bytes, whatever came before it.
  return await_totals().loss.value() / (micro_batches * settings.micro_batch * settings.seq_len);
}

// The pass always has the same length, so that it needs one set of kernels. Attention is causal, so what
// pads the window after the last token changes nothing.
std::vector<float> Trainer::predict(const std::vector<int>& tokens) {
  const i64 length = memory.sampling.shape.T, used = std::min<i64>(length, std::ssize(tokens));
  std::vector<int> window(tokens.end() - used, tokens.end());
  window.resize(length);
  const Tensor on_device = memory.batches.view(0, 1, length);
  device.upload(on_device, window.data());
  return download_floats(device, sampling_model_.predict(on_device, used - 1).slice(0, settings.shape.vocab));
}
