#include "src/fsdp/quantized.h"

#include "kernels/nf4.h"

namespace {

constexpr i64 block_bytes = sizeof(nf4::Block);

// How many bytes the matrices take. The other parameters follow them.
i64 bytes_of_blocks(const Unit& unit) { return unit.decayed / nf4::block_size * block_bytes; }

// A range of the widened unit, with zeros for its padding.
std::vector<float> read_range(const Layout& layout, i64 unit, Range range, const Source& source) {
  std::vector<float> values(range.size());
  for (const Piece& piece : layout.pieces_in(unit, range))
    source(piece, std::span(values).subspan(piece.in_unit().begin - range.begin, piece.count));
  return values;
}

}  // namespace

std::string unquantizable_in(const Unit& unit) {
  for (const Parameter& parameter : unit.parameters) {
    if (parameter.decayed && parameter.cols % nf4::block_size != 0)
      return cat(parameter.name, " has rows of ", parameter.cols);
  }
  return "";
}

void make_quantized(Unit& unit, Type type, i64 ranks) {
  const Parameter last = std::ranges::max(unit.parameters, {}, &Parameter::offset);
  unit.widened_size = last.offset + round_up(last.size(), chunk_size);
  unit.size = round_up(bytes_of_blocks(unit) / size_of(type) + unit.widened_size - unit.decayed, ranks * chunk_size);
}

void load_quantized(Fsdp& fsdp, i64 unit, Range range, const Source& source) {
  const Unit& described = fsdp.layout.units[unit];
  const Tensor held = fsdp.state(unit, range).weights;
  const i64 each = size_of(held.type);

  // A slice may begin or end within a block. Both of its ranks then make that block, and each keeps its own bytes.
  const auto keep = [&](const void* bytes, i64 first_byte, i64 count) {
    const i64 begin = std::max(range.begin, first_byte / each), end = std::min(range.end, (first_byte + count) / each);
    if (begin >= end) return;
    fsdp.device.upload(held.slice(begin - range.begin, end - begin),
                       static_cast<const std::byte*>(bytes) + (begin * each - first_byte));
  };
  constexpr i64 most_blocks = 1 << 18;
  const i64 end = ceil_div(std::min(range.end * each, bytes_of_blocks(described)), block_bytes);
  for (i64 first = range.begin * each / block_bytes; first < end; first += most_blocks) {
    std::vector<nf4::Block> blocks(std::min(most_blocks, end - first));
    const Range weights{first * nf4::block_size, (first + std::ssize(blocks)) * nf4::block_size};
    const std::vector<float> values = read_range(fsdp.layout, unit, weights, source);
    for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = nf4::quantize(&values[i * nf4::block_size]);
    keep(blocks.data(), first * block_bytes, std::ssize(blocks) * block_bytes);
  }

  const std::vector<float> rest = read_range(fsdp.layout, unit, {described.decayed, described.widened_size}, source);
  with_type(held, [&]<class T>(T) {
    std::vector<T> stored(rest.size());
    std::ranges::transform(rest, stored.begin(), narrow<T>);
    keep(stored.data(), bytes_of_blocks(described), std::ssize(stored) * each);
  });
}

Tensor acquire_widened(Fsdp& fsdp, i64 unit, const Tensor& buffer) {
  const Unit& described = fsdp.layout.units[unit];
  const Tensor acquired = fsdp.acquire(unit);
  if (described.widened_size == 0) return acquired;

  const Tensor blocks{acquired.data, Type::byte, 1, bytes_of_blocks(described)};
  const Tensor rest = buffer.slice(described.decayed, described.widened_size - described.decayed);
  fsdp.device.run(
      Dequantize{.out = buffer.view(0, described.decayed / nf4::block_size, nf4::block_size), .blocks = blocks});
  fsdp.device.copy(rest.data, blocks.slice(blocks.size(), 0).data, rest.bytes(), Stream::compute);
  return buffer;
}
