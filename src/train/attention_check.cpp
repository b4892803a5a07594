#include "src/train/attention_check.h"

#include "kernels/floats.h"
#include "src/base/hash.h"
#include "src/train/memory.h"

namespace {

constexpr int repeats = 5;

struct CheckMemory {
  CheckMemory(const TrainingConfig& config, PassKind pass, void* base = nullptr) : arena{base} {
    const ActivationAllocator allocator{
        .arena = arena, .type = Type::bf16, .shape = config.attention_shape(pass), .saved_blocks = 1};
    const AttentionShape& shape = allocator.shape;
    op = {.d_qkv = allocator.take(shape.qkv_width()),
          .d_out = allocator.take(shape.H * shape.D),
          .out = allocator.take(shape.H * shape.D),
          .logsumexp = allocator.take_f32(shape.H),
          .qkv = allocator.take(shape.qkv_width()),
          .shape = shape};
    if (shape.packed) op.positions = arena.take(&Bytes::activations, Type::int32, shape.B, shape.T);
    workspace = take_workspace(arena, config);
  }

  Arena arena;
  AttentionBackward op{};
  Tensor workspace;
};

// Drawing hundreds of millions of numbers would take seconds, so a few are drawn and then copied. Their count is a
// prime, so that the copies do not line up with the rows.
void fill_randomly(Device& device, const Tensor& tensor, Random random) {
  std::vector<float> values(std::min<i64>(tensor.size(), 65'521));
  for (size_t i = 0; i < values.size(); ++i) values[i] = random.at(i).normal();
  upload_floats(device, tensor.slice(0, std::ssize(values)), values);
  for (i64 filled = std::ssize(values); filled < tensor.size(); filled *= 2) {
    const Tensor next = tensor.slice(filled, std::min(filled, tensor.size() - filled));
    device.copy(next.data, tensor.data, next.bytes(), Stream::compute);
  }
}

std::string checksum_of(Device& device, const Tensor& tensor) {
  std::vector<bf16> values(std::min<i64>(tensor.size(), 1 << 24));
  RunningChecksum sum;
  for (i64 first = 0; first < tensor.size(); first += std::ssize(values)) {
    const Tensor piece = tensor.slice(first, std::min<i64>(std::ssize(values), tensor.size() - first));
    device.download(values.data(), piece);
    sum.add(values.data(), piece.bytes());
  }
  return sum.value();
}

}  // namespace

std::string repeat_attention(Device& device, const TrainingConfig& config, PassKind pass) {
  const Allocation allocation = device.allocate(CheckMemory(config, pass).arena.used.total());
  const CheckMemory memory(config, pass, allocation.get());
  const AttentionBackward& op = memory.op;
  device.set_workspace(memory.workspace);
  fill_randomly(device, op.qkv, Random{1});
  fill_randomly(device, op.d_out, Random{2});
  if (op.positions) {
    // Each sequence holds a conversation of two thirds of its length, and then a shorter one.
    const i64 T = pass.T;
    std::vector<int> positions(op.positions.size());
    for (i64 row = 0; row < op.positions.size(); ++row) positions[row] = static_cast<int>(row % T % (2 * T / 3));
    device.upload(op.positions, positions.data());
  }
  device.run(
      Attention{.out = op.out, .logsumexp = op.logsumexp, .qkv = op.qkv, .shape = op.shape, .positions = op.positions});

  std::vector<std::string> results;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    // What was in the memory before must not matter either, so each pass finds something else there.
    device.fill(op.d_qkv, repeat);
    device.fill(memory.workspace, 255 - 50 * repeat);
    device.run(op);
    results.push_back(checksum_of(device, op.d_qkv));
  }
  device.set_workspace({});

  if (std::ranges::count(results, results[0]) != repeats) {
    throw Error(
        "cuDNN's attention gave different bits when its backward pass was repeated on the same input, so no two "
        "runs on this GPU would agree. Use --attention own, which is slower, or another version of cuDNN.");
  }
  return results[0];
}
