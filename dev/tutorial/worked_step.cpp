// One training step of stage 3, small enough to follow with a pencil: two ranks, eight weights and two examples.
// docs/how-it-works.md goes through what this prints. Run it with: make worked-step
//
// The engine, the collectives and the optimizer are train_gpt's own. Only the model is a toy. It predicts y = w . x,
// and an example's loss is (y - target)^2 / 2.
#include <iostream>
#include <numeric>

#include "kernels/cpu/device.h"
#include "kernels/floats.h"
#include "src/comm/job.h"
#include "src/fsdp/optimizer.h"
#include "src/fsdp/state.h"

namespace {

using Numbers = std::vector<float>;

constexpr i64 ranks = 2, half = 4;  // Each rank owns half of the weights.
constexpr i64 unit = 0;             // The whole model is one unit.

// These are the step's two micro-batches, and rank r computes example r.
constexpr float inputs[ranks][ranks * half] = {{3, 1, 3, 1, 2, 0, 0, 2}, {1, 2, -1, 1, -1, 2, -2, -1}};
constexpr float targets[ranks] = {42, -5};

// ---- Printing ----

// The engine pads every tensor to a whole chunk. This returns the real numbers of each chunk, without the padding.
Numbers numbers_in(Device& device, const Tensor& tensor) {
  const Numbers padded = download_floats(device, tensor);
  Numbers numbers;
  for (auto chunk = padded.begin(); chunk != padded.end(); chunk += chunk_size)
    numbers.insert(numbers.end(), chunk, chunk + half);
  return numbers;
}

// Returns a row with a column for each weight. The numbers start at column `first`, and other columns get a dot.
std::string columns(const Numbers& numbers, i64 first = 0) {
  std::string row;
  for (i64 i = 0; i < ranks * half; ++i) {
    const bool held = i >= first && i < first + std::ssize(numbers);
    // Adding 0 turns a negative zero into a plain one.
    row += cat(i == half ? "  |" : "", std::setw(8), held ? cat(std::setprecision(4), numbers[i - first] + 0) : ".");
  }
  return row;
}

// Both ranks call this, and rank 0 prints a line for each.
void show(Fsdp& fsdp, const std::string& label, const std::string& mine) {
  const std::vector<std::string> lines = fsdp.comm.host().collect(mine);
  for (i64 rank = 0; fsdp.comm.rank() == 0 && rank < ranks; ++rank)
    std::cout << "rank " << rank << "  " << std::left << std::setw(14) << label << lines[rank] << "\n";
}

void show_slice(Fsdp& fsdp, const std::string& label, const Tensor& slice) {
  fsdp.comm.host();  // The communication stream may still be writing it.
  show(fsdp, label, columns(numbers_in(fsdp.device, slice), fsdp.comm.rank() * half));
}

void heading(const Fsdp& fsdp, const char* text) {
  if (fsdp.comm.rank() == 0) std::cout << "\n" << text << "\n";
}

// ---- The step. Compare it with Trainer::step. ----

// The toy's forward and backward pass. It borrows its weights and hands over its gradient just as Model does.
void compute_gradient(Fsdp& fsdp, Totals* totals) {
  heading(fsdp, "1. Gather");
  const Numbers weights = numbers_in(fsdp.device, fsdp.acquire(unit));
  show(fsdp, "weights", columns(weights));

  heading(fsdp, "2. Gradients");
  const Numbers x(std::begin(inputs[fsdp.comm.rank()]), std::end(inputs[fsdp.comm.rank()]));
  const float y = std::inner_product(x.begin(), x.end(), weights.begin(), 0.F), target = targets[fsdp.comm.rank()];
  const float error = y - target, loss = error * error / 2;
  const ExactSum::Term term = ExactSum::split(loss);
  totals->loss.bins[term.bin] += term.mantissa;

  // The step's loss is the mean over its examples, so each gradient is divided by their number.
  Numbers padded(ranks * chunk_size);
  for (i64 i = 0; i < ranks * half; ++i) padded[i / half * chunk_size + i % half] = error * x[i] / ranks;
  const Tensor gradient = fsdp.acquire_gradient(unit);
  upload_floats(fsdp.device, gradient, padded);
  show(fsdp, "input x", columns(x));
  show(fsdp, "forward", cat("y = ", y, ", target = ", target, ", error = ", error, ", loss = ", loss));
  show(fsdp, "gradient", columns(numbers_in(fsdp.device, gradient)));

  fsdp.release(unit);
  fsdp.reduce_gradient(unit);
}

void work_step(Fsdp& fsdp, const Tensor& inbox) {
  const OptimizerConfig optimizer{.schedule = Schedule::constant, .lr = 0.1, .weight_decay = 0};
  const UnitState mine = fsdp.state(unit, fsdp.owned(unit));
  Totals totals{};  // On the CPU, the device can use the host's memory.
  float scale = 0;

  heading(fsdp, "0. Before the step");
  show_slice(fsdp, "weights", mine.weights);

  fsdp.begin_round(fsdp.round(1, ranks, 0));
  compute_gradient(fsdp, &totals);

  heading(fsdp, "3. Exchange");
  for (i64 from = 0; from < ranks; ++from)
    show_slice(fsdp, cat("from rank ", from), inbox.slice(from * chunk_size, chunk_size));
  show_slice(fsdp, "sum", mine.gradients);

  heading(fsdp, "4. Norm");
  add_gradient_squares(fsdp, &totals);
  fsdp.comm.host();
  show(fsdp, "its own", cat("squares = ", totals.squares.value(), ", losses = ", totals.loss.value()));
  fsdp.comm.all_reduce({&totals, Type::int64, 1, sizeof(Totals) / sizeof(i64)});
  fsdp.comm.host();
  show(fsdp, "all-reduced",
       cat("squares = ", totals.squares.value(), ", losses = ", totals.loss.value(), ", norm = ", totals.norm()));

  heading(fsdp, "5. Update");
  update_weights(fsdp, optimizer, 1, &totals, &scale);
  show(fsdp, "clipping", cat("scale = ", scale));
  show_slice(fsdp, "mean", mine.mean);
  show_slice(fsdp, "variance", mine.variance);
  show_slice(fsdp, "weights", mine.weights);
}

void run(Group& world) {
  if (world.size() != ranks) throw agreed(Error("the worked step is for 2 ranks. Run it with: make worked-step"));

  // A slice is a whole number of chunks, so eight weights in one tensor would all fall to rank 0. As two tensors
  // they take a chunk each, and each rank owns one.
  const Parameter left{.name = "left", .rows = 1, .cols = half, .init = {}};
  const Parameter right{.name = "right", .rows = 1, .cols = half, .init = {}};
  const Layout layout({Unit{.parameters = {left, right}}}, ranks);

  // The first arena has no memory, and only counts the bytes.
  const ShardingConfig sharding{.stage = 3, .precision = Precision::fp32};
  Arena counter;
  const Shards counted(counter, layout, sharding);
  const std::unique_ptr<Device> device = make_cpu_device(1);
  const Allocation memory = device->allocate(counter.used.total());
  Arena arena{memory.get()};
  const Shards shards(arena, layout, sharding);

  const std::unique_ptr<Communicator> comm = connect_with_mpi(*device, world, counter.used.total());
  Fsdp fsdp(*device, *comm, layout, shards, 0);
  load_state(fsdp, State::master, [](const Piece& piece, std::span<float> values) {
    std::iota(values.begin(), values.end(), static_cast<float>(1 + piece.parameter->id * half));
  });
  work_step(fsdp, shards.received);
}

}  // namespace

int main() {
  Job job;
  try {
    run(job.world);
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
