// FSDP in one file. It trains a tiny GPT-2 on the bytes of a text, with the weights, the gradients and the optimizer's
// state all sharded (ZeRO stage 3).
//
//   make minimal && mpirun -np 4 ./minimal TEXT STEPS [FOLDER]
//
// Each of the N ranks keeps 1 / N of every array. In each step:
//
//   for each round of gradient accumulation, every rank takes one micro-batch:
//     forward     for each block: all-gather its weights, and compute
//     backward    for each block: all-gather its weights again, compute its gradient, and reduce-scatter that
//   all-reduce the gradient's norm, clip, and run AdamW on this rank's slice
//
// On any number of ranks, it ends on the same bits as the real trainer:
//   ./train_gpt --device cpu -i TEXT --steps STEPS --val-every 0 --no-shuffle
//
// The arithmetic is in operations such as Linear and Attention. Each is a struct of named arguments, which
// kernels/ops.h explains. A Tensor is a pointer with a number of rows and columns.
#include <iconv.h>
#include <mpi.h>
#include <xxhash.h>

#include <charconv>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <numeric>

#include "kernels/cpu/backend.h"
#include "kernels/error.h"

namespace fs = std::filesystem;
using Floats = std::vector<float>;

// The model has L blocks of width C with H heads, and a vocabulary of V bytes.
constexpr i64 L = 4, C = 128, H = 4, V = 256;
// A step has G micro-batches, however many ranks there are. Each is B sequences of T tokens, which makes M rows.
constexpr i64 G = 8, B = 4, T = 128, M = B * T;
constexpr AttentionShape attention_shape{.B = B, .T = T, .H = H, .D = C / H};

// This process's number, and the number N of all. They are set once, at the start of main.
int rank = 0, ranks = 1;

// Runs an operation, on this thread alone.
template <class Operation>
void run(const Operation& operation) {
  static cpu::Team one_thread(1);
  cpu::run(one_thread, operation);
}

Tensor view(Floats& array, i64 first, i64 rows, i64 cols) { return {array.data() + first, Type::f32, rows, cols}; }

// ---- Parameters, in flat units ----
//
// A unit is what is gathered at one time: a block, or the root, which is all that lies outside the blocks. Its
// parameters lie end to end in one array, so that one collective moves them all. Rank r owns the r-th slice of that.
//
//   parameters   |  qkv          | out |  MLP up            |  MLP down          | padding |
//   slices       |  rank 0                   |  rank 1                   |  rank 2         |

struct Parameter {
  i64 rows, cols;         // A matrix is (outputs, inputs), and a vector has one row.
  float mean, deviation;  // Of its initial values.
  i64 id = 0;             // Its number in the model.
  i64 offset = 0;         // Where it starts in its unit.
};

struct Unit {
  std::vector<Parameter> parameters;
  i64 size = 0, slice = 0;  // In elements: of the whole unit, and of one rank's part.
  // These four hold only this rank's slice. No other array lasts beyond a pass.
  Floats weights, gradient, mean, variance;
};

// Sums and hashes go by chunks of 256 elements. Parameters and slices begin at whole chunks, so that a chunk has the
// same elements on any number of ranks.
Unit make_unit(std::vector<Parameter> parameters, i64 first_id) {
  Unit unit;
  unit.parameters = std::move(parameters);
  for (Parameter& parameter : unit.parameters) {
    parameter.id = first_id++;
    parameter.offset = unit.size;
    unit.size += round_up(parameter.rows * parameter.cols, chunk_size);
  }
  unit.size = round_up(unit.size, ranks * chunk_size);
  unit.slice = unit.size / ranks;
  unit.weights = unit.gradient = unit.mean = unit.variance = Floats(unit.slice);
  return unit;
}

// The parameters of the two kinds of unit, in the order of the lists below.
// clang-format off
enum { token_table, position_table, final_weight, final_bias };
enum { norm1_weight, norm1_bias, qkv_weight, qkv_bias, out_weight, out_bias,
       norm2_weight, norm2_bias, up_weight, up_bias, down_weight, down_bias };

// Unit 0 is the root, and unit l + 1 is block l.
std::vector<Unit> make_units() {
  const auto matrix = [](i64 rows, i64 cols, float deviation = 0.02F) { return Parameter{rows, cols, 0, deviation}; };
  const auto filled = [](i64 size, float value) { return Parameter{1, size, value, 0}; };
  const float smaller = 0.02F / std::sqrt(2.F * L);  // For the 2 L matrices that add to the residual stream.

  std::vector<Unit> units{make_unit({matrix(V, C), matrix(T, C), filled(C, 1), filled(C, 0)}, 0)};
  for (i64 l = 0; l < L; ++l) {
    units.push_back(make_unit({filled(C, 1), filled(C, 0), matrix(3 * C, C), filled(3 * C, 0),
                               matrix(C, C, smaller), filled(C, 0),
                               filled(C, 1), filled(C, 0), matrix(4 * C, C), filled(4 * C, 0),
                               matrix(C, 4 * C, smaller), filled(C, 0)},
                              units.back().parameters.back().id + 1));
  }
  return units;
}

// One chunk of this rank's slice. It is `count` elements of a parameter, from that parameter's element `first` on.
struct Chunk {
  Parameter parameter;
  i64 first, count;
  i64 in_slice;  // Where it starts in the slice.
};

std::vector<Chunk> my_chunks(const Unit& unit) {
  std::vector<Chunk> chunks;
  for (const Parameter& parameter : unit.parameters) {
    const i64 size = parameter.rows * parameter.cols;
    for (i64 first = 0; first < size; first += chunk_size) {
      const i64 in_slice = parameter.offset + first - rank * unit.slice;
      if (in_slice < 0 || in_slice >= unit.slice) continue;  // It is another rank's.
      chunks.push_back({parameter, first, std::min(chunk_size, size - first), in_slice});
    }
  }
  return chunks;
}

// Random has no state: a number follows from the path that leads to it. So each rank can draw just its own weights.
void initialize(Unit& unit, u64 seed) {
  for (const auto& [parameter, first, count, in_slice] : my_chunks(unit)) {
    const Random random = Random::of(seed, Purpose::initial_weights).at(parameter.id);
    for (i64 i = 0; i < count; ++i)
      unit.weights[in_slice + i] = parameter.mean + parameter.deviation * random.at(first + i).normal();
  }
}

// ---- The two collectives of FSDP ----

// A whole unit's weights, or one micro-batch's gradient of them. It lives only while it is in use.
struct Whole {
  const Unit& unit;
  Floats values = Floats(unit.size);

  Tensor operator[](int index) {
    const Parameter& parameter = unit.parameters[index];
    return view(values, parameter.offset, parameter.rows, parameter.cols);
  }
};

// Every rank sends its slice to all the others.
Whole all_gather(const Unit& unit) {
  Whole weights{unit};
  MPI_Allgather(unit.weights.data(), unit.slice, MPI_FLOAT, weights.values.data(), unit.slice, MPI_FLOAT, MPI_COMM_WORLD);
  return weights;
}

// Every rank sends each slice of its gradient to that slice's owner, who adds what the first `senders` ranks sent.
//
// MPI_Reduce_scatter_block would do both at once, but in an order that depends on N, and floats round differently in
// each order. Here the sum is always ((g0 + g1) + g2) + ..., in the order of the micro-batches.
void reduce_scatter(Unit& unit, const Whole& gradient, i64 senders) {
  Floats received(unit.size);
  MPI_Alltoall(gradient.values.data(), unit.slice, MPI_FLOAT, received.data(), unit.slice, MPI_FLOAT, MPI_COMM_WORLD);
  for (i64 sender = 0; sender < senders; ++sender) {
    for (i64 i = 0; i < unit.slice; ++i) unit.gradient[i] += received[sender * unit.slice + i];
  }
}

// ---- Forward and backward ----

// A matrix of activations, with a row for each token. It can be passed as a Tensor.
struct Rows {
  i64 cols;
  Floats values = Floats(M * cols);

  operator Tensor() { return view(values, 0, M, cols); }
};

// What a block's forward pass leaves for its backward pass. Sharding does not shrink this.
struct Saved {
  Rows input{C}, norm1{C}, stats1{2}, qkv{3 * C}, attended{C}, logsumexp{H};
  Rows middle{C}, norm2{C}, stats2{2}, up{4 * C}, gelu{4 * C};
};

// x += attention(norm(x)), and then x += mlp(norm(x)).
//
// Neither addition has an operation of its own. A norm must read the residual stream anyway, so it first adds the
// `branch` that was computed before it, and stores that `sum`. Between blocks, the stream is thus stream + branch.
void block_forward(Whole& w, Saved& s, Tensor stream, Rows& branch) {
  run(Norm{.out = s.norm1, .stats = s.stats1, .sum = s.input, .in = stream, .branch = branch,
           .weight = w[norm1_weight], .bias = w[norm1_bias]});
  run(Linear{.out = s.qkv, .in = s.norm1, .weight = w[qkv_weight], .bias = w[qkv_bias]});
  run(Attention{.out = s.attended, .logsumexp = s.logsumexp, .qkv = s.qkv, .shape = attention_shape});
  run(Linear{.out = branch, .in = s.attended, .weight = w[out_weight], .bias = w[out_bias]});

  run(Norm{.out = s.norm2, .stats = s.stats2, .sum = s.middle, .in = s.input, .branch = branch,
           .weight = w[norm2_weight], .bias = w[norm2_bias]});
  run(Linear{.out = s.up, .gelu = s.gelu, .in = s.norm2, .weight = w[up_weight], .bias = w[up_bias]});
  run(Linear{.out = branch, .in = s.gelu, .weight = w[down_weight], .bias = w[down_bias]});
}

// The same list, upwards. d_x is the gradient of the loss with respect to x, and `d` holds those of the weights.
// d_stream comes in as the gradient of the block's output. Each norm adds to it, and it leaves as that of the input.
void block_backward(Whole& w, Whole& d, Saved& s, Rows& d_stream) {
  Rows d_up{4 * C}, d_norm{C}, d_attended{C}, d_qkv{3 * C};
  run(LinearBackward{.d_in = d_up, .d_weight = d[down_weight], .d_bias = d[down_bias], .d_out = d_stream,
                     .in = s.gelu, .weight = w[down_weight]});
  run(GeluBackward{.gradient = d_up, .in = s.up});
  run(LinearBackward{.d_in = d_norm, .d_weight = d[up_weight], .d_bias = d[up_bias], .d_out = d_up,
                     .in = s.norm2, .weight = w[up_weight]});
  run(NormBackward{.d_x = d_stream, .d_weight = d[norm2_weight], .d_bias = d[norm2_bias], .d_out = d_norm,
                   .x = s.middle, .stats = s.stats2, .weight = w[norm2_weight]});

  run(LinearBackward{.d_in = d_attended, .d_weight = d[out_weight], .d_bias = d[out_bias], .d_out = d_stream,
                     .in = s.attended, .weight = w[out_weight]});
  run(AttentionBackward{.d_qkv = d_qkv, .d_out = d_attended, .out = s.attended, .logsumexp = s.logsumexp,
                        .qkv = s.qkv, .shape = attention_shape});
  run(LinearBackward{.d_in = d_norm, .d_weight = d[qkv_weight], .d_bias = d[qkv_bias], .d_out = d_qkv,
                     .in = s.norm1, .weight = w[qkv_weight]});
  run(NormBackward{.d_x = d_stream, .d_weight = d[norm1_weight], .d_bias = d[norm1_bias], .d_out = d_norm,
                   .x = s.input, .stats = s.stats1, .weight = w[norm1_weight]});
}

// The text is cut into windows of T tokens, and the run's micro-batches take those in order, round and round. Each
// token's target is the one after it.
struct Batch {
  std::vector<int> tokens, targets;
  std::vector<int> order;  // The rows, sorted by their tokens. The embedding's gradient is summed in this order.
};

Batch read_batch(const std::string& text, i64 micro_batch) {
  Batch batch{.tokens = {}, .targets = {}, .order = std::vector<int>(M)};
  const i64 windows = (std::ssize(text) - 1) / T;
  for (i64 row = 0; row < M; ++row) {
    const i64 at = (micro_batch * B + row / T) % windows * T + row % T;
    batch.tokens.push_back(static_cast<unsigned char>(text[at]));
    batch.targets.push_back(static_cast<unsigned char>(text[at + 1]));
  }
  std::iota(batch.order.begin(), batch.order.end(), 0);
  std::ranges::stable_sort(batch.order, {}, [&](int row) { return batch.tokens[row]; });
  return batch;
}

// One micro-batch's pass. All ranks run it at once, and the gradients of the first `senders` of them are added up.
void forward_and_backward(std::vector<Unit>& units, Batch batch, i64 senders, ExactSum* loss) {
  const auto integers = [](std::vector<int>& values) { return Tensor{values.data(), Type::int32, B, T}; };
  std::vector<Saved> saved(L);
  Rows embedded{C}, branch{C}, last{C}, normed{C}, stats{2}, logits{V}, d_normed{C}, d_stream{C};

  // The token table is the output head too, so the root stays gathered for the whole pass.
  Whole root = all_gather(units[0]), d_root{units[0]};
  run(Embedding{.out = embedded, .tokens = integers(batch.tokens), .token_table = root[token_table],
                .position_table = root[position_table]});
  Tensor stream = embedded;
  for (i64 l = 0; l < L; ++l) {
    Whole weights = all_gather(units[l + 1]);
    block_forward(weights, saved[l], stream, branch);
    stream = saved[l].middle;
  }  // Here the block's whole weights are freed, and only this rank's slice is left.

  // The head and the loss. The cross-entropy replaces the logits by their gradient, for a mean over the whole step.
  run(Norm{.out = normed, .stats = stats, .sum = last, .in = stream, .branch = branch,
           .weight = root[final_weight], .bias = root[final_bias]});
  run(Linear{.out = logits, .in = normed, .weight = root[token_table]});
  run(CrossEntropy{.logits = logits, .loss = loss, .targets = integers(batch.targets), .vocab = V,
                   .gradient_scale = 1.F / (G * M)});
  run(LinearBackward{.d_in = d_normed, .d_weight = d_root[token_table], .d_out = logits, .in = normed,
                     .weight = root[token_table]});
  run(NormBackward{.d_x = d_stream, .d_weight = d_root[final_weight], .d_bias = d_root[final_bias], .d_out = d_normed,
                   .x = last, .stats = stats, .weight = root[final_weight]});

  for (i64 l = L - 1; l >= 0; --l) {
    Whole weights = all_gather(units[l + 1]), gradient{units[l + 1]};
    block_backward(weights, gradient, saved[l], d_stream);
    reduce_scatter(units[l + 1], gradient, senders);
  }
  run(EmbeddingBackward{.d_token_table = d_root[token_table], .d_position_table = d_root[position_table],
                        .d_out = d_stream, .tokens = integers(batch.tokens), .order = integers(batch.order)});
  reduce_scatter(units[0], d_root, senders);
}
// clang-format on

// ---- One step ----

// A linear warm-up, and then a cosine down to a tenth of the peak. Steps count from 1.
double learning_rate(i64 step, i64 steps) {
  constexpr double peak = 3e-3, lowest = peak * 0.1;
  const i64 warmup = std::min<i64>(steps / 10, 700);
  if (step <= warmup) return peak * step / warmup;
  const double progress = static_cast<double>(step - 1 - warmup) / (steps - warmup);
  return lowest + (peak - lowest) * (1 + portable::cos(M_PI * progress)) / 2;
}

// AdamW treats each element by itself, so a rank can update its slice without hearing from the others.
void update(Unit& unit, i64 step, i64 steps, float clip) {
  constexpr double beta1 = 0.9, beta2 = 0.95;
  const AdamRule rule{.rate = static_cast<float>(learning_rate(step, steps)),
                      .decay = 0.1F,
                      .mean_gain = static_cast<float>(1 - beta1),
                      .variance_gain = static_cast<float>(1 - beta2),
                      .mean_correction = static_cast<float>(1 / (1 - portable::pow(beta1, step))),
                      .variance_correction = static_cast<float>(1 / (1 - portable::pow(beta2, step)))};
  for (const Chunk& chunk : my_chunks(unit)) {
    const bool decays = chunk.parameter.rows > 1;  // Biases and the norms' weights get no weight decay.
    for (i64 i = chunk.in_slice; i < chunk.in_slice + chunk.count; ++i)
      unit.weights[i] = rule.apply(unit.weights[i], clip * unit.gradient[i], unit.mean[i], unit.variance[i], decays);
  }
}

void train_step(std::vector<Unit>& units, const std::string& text, i64 step, i64 steps) {
  // The loss and the gradient's squares are summed as integers, whose order does not matter: see kernels/numerics.h.
  Totals totals{};
  for (Unit& unit : units) std::ranges::fill(unit.gradient, 0);

  // Gradient accumulation. A rank that is left over in the last round must still take part in the collectives. So it
  // computes a micro-batch too, and its result is ignored.
  for (i64 first = 0; first < G; first += ranks) {
    const i64 senders = std::min<i64>(ranks, G - first);
    const Batch batch = read_batch(text, (step - 1) * G + first + rank);
    forward_and_backward(units, batch, senders, rank < senders ? &totals.loss : nullptr);
  }

  // Clipping needs the norm of the whole gradient, which no rank has. But its squares can be summed in parts.
  for (Unit& unit : units) run(SumSquares{.total = &totals.squares, .values = view(unit.gradient, 0, 1, unit.slice)});
  MPI_Allreduce(MPI_IN_PLACE, &totals, sizeof totals / sizeof(i64), MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
  const double norm = std::sqrt(totals.squares.value());
  for (Unit& unit : units) update(unit, step, steps, static_cast<float>(norm > 1 ? 1 / norm : 1));

  const std::string figures = cat("  loss ", fixed(totals.loss.value() / (G * M), 4), "  norm ", fixed(norm, 3), "\n");
  if (rank == 0) std::cout << "step " << step << "/" << steps << figures << std::flush;
}

// A fingerprint of one array, such as the weights, over all ranks. Each chunk is hashed with a key for its place in the
// model, and the hashes are added as integers. So it does not matter which rank hashed which.
u64 hash_of(const std::vector<Unit>& units, Floats Unit::*array) {
  u64 sum = 0;
  for (const Unit& unit : units) {
    for (const auto& [parameter, first, count, in_slice] : my_chunks(unit)) {
      const u64 key = Random::of(0, Purpose::weights_hash).at(parameter.id).at(first).bits;
      sum += XXH3_64bits_withSeed(&(unit.*array)[in_slice], count * sizeof(float), key);
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  return sum;
}

// ---- Checkpoints, and the program ----

// All ranks call this. If one left by itself, the others would wait for it for ever. So all leave if any has failed.
void require(bool holds, const char* complaint) {
  int all_hold = holds ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &all_hold, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (all_hold == 1) return;
  if (rank == 0) std::cerr << "minimal: " << complaint << '\n';
  MPI_Finalize();
  std::exit(2);
}

u64 checksum(const std::vector<Unit>& units) {
  return hash_of(units, &Unit::weights) + hash_of(units, &Unit::mean) + hash_of(units, &Unit::variance);
}

// Each rank saves its own slices. It takes turns between two files, so that the last checkpoint stays whole meanwhile.
constexpr i64 save_every = 10;
fs::path my_file(const fs::path& folder, i64 step) { return folder / cat("rank_", rank, "_", step / save_every % 2); }

// The checkpoint counts once the file `latest` names its step. That is written only when all ranks have finished.
void save(const std::vector<Unit>& units, const fs::path& folder, i64 step, const std::string& run_name) {
  std::ofstream file(my_file(folder, step), std::ios::binary);
  for (const Unit& unit : units) {
    for (const Floats* array : {&unit.weights, &unit.mean, &unit.variance})
      file.write(reinterpret_cast<const char*>(array->data()), unit.slice * static_cast<i64>(sizeof(float)));
  }
  file.close();  // This survives a kill. To survive a power cut, train_gpt also waits for the disk.
  require(file.good(), "a checkpoint cannot be written in FOLDER.");
  const std::string latest = cat(run_name, " ", step, " ", checksum(units), "\n");
  std::error_code error;
  const bool is_written = rank > 0 || (std::ofstream(folder / "next") << latest).flush().good();
  if (rank == 0 && is_written) fs::rename(folder / "next", folder / "latest", error);
  require(is_written && !error, "a checkpoint cannot be written in FOLDER.");
}

// Returns the step of the checkpoint, or 0 if there is none.
i64 load(std::vector<Unit>& units, const fs::path& folder, const std::string& run_name) {
  std::error_code error;
  fs::create_directories(folder, error);
  require(fs::is_directory(folder, error), "FOLDER cannot be made.");
  int has_checkpoint = fs::exists(folder / "latest", error) ? 1 : 0;
  MPI_Bcast(&has_checkpoint, 1, MPI_INT, 0, MPI_COMM_WORLD);
  if (has_checkpoint == 0) return 0;
  std::string saved_name;
  u64 step = 0, hash = 0;
  std::ifstream(folder / "latest") >> saved_name >> step >> hash;
  require(saved_name == run_name, "FOLDER is not shared by all ranks, or has another TEXT, STEPS or number of ranks.");
  std::ifstream file(my_file(folder, step), std::ios::binary);
  for (Unit& unit : units) {
    for (Floats* array : {&unit.weights, &unit.mean, &unit.variance})
      file.read(reinterpret_cast<char*>(array->data()), unit.slice * static_cast<i64>(sizeof(float)));
  }
  require(checksum(units) == hash && file.good(), "the checkpoint in FOLDER is damaged.");
  return step;
}

// train_gpt would first convert any other text, and so train on other bytes.
bool is_plain_utf8(std::string text) {
  std::string converted = text;
  char *in = text.data(), *out = converted.data();
  size_t in_left = text.size(), out_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-8");
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  return in_left == 0 && !text.starts_with("\xef\xbb\xbf") && text.find_first_of(std::string("\r\0", 2)) == text.npos;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  require(argc == 3 || argc == 4, "run it as: mpirun -np N ./minimal TEXT STEPS [FOLDER]");
  std::error_code error;
  std::ifstream file(argv[1], std::ios::binary);
  require(fs::is_regular_file(argv[1], error) && file.good(), "TEXT is no file that can be read.");
  const std::string text = cat(file.rdbuf());
  require(std::ssize(text) > T, "TEXT is too short: one sequence takes 129 bytes.");
  require(is_plain_utf8(text), "TEXT must be plain UTF-8 with Unix line ends. train_gpt reads other texts too.");
  int steps = 0;
  const char* end = std::from_chars(argv[2], argv[2] + std::strlen(argv[2]), steps).ptr;
  require(*end == '\0' && steps > 0, "STEPS must be a whole number from 1 to 2147483647.");

  std::vector<Unit> units = make_units();
  for (Unit& unit : units) initialize(unit, 42);
  const std::string run_name = cat(XXH3_64bits(text.data(), text.size()), "/", steps, "/", ranks);
  for (i64 step = 1 + (argc == 4 ? load(units, argv[3], run_name) : 0); step <= steps; ++step) {
    train_step(units, text, step, steps);
    if (argc == 4 && step % save_every == 0) save(units, argv[3], step, run_name);
  }

  const std::string hash = cat(std::hex, std::setw(16), std::setfill('0'), hash_of(units, &Unit::weights));
  if (rank == 0) std::cout << "Weights hash at step " << steps << ": " << hash << '\n';
  MPI_Finalize();
}
