#include "src/fsdp/state.h"

#include "kernels/cpu/team.h"
#include "kernels/floats.h"
#include "src/base/hash.h"
#include "src/fsdp/optimizer.h"
#include "src/fsdp/quantized.h"

Tensor pick(const UnitState& held, State state) {
  if (state == State::master) return held.master ? held.master : held.weights;
  return state == State::mean ? held.mean : held.variance;
}

Source random_weights(i64 seed, int threads) {
  return [seed, team = std::make_shared<cpu::Team>(threads)](const Piece& piece, std::span<float> values) {
    const Init init = piece.parameter->init;
    const Random random = Random::of(seed, Purpose::initial_weights).at(piece.parameter->id);
    constexpr i64 task_size = 1 << 14;
    team->each(ceil_div(piece.count, task_size), [&](i64 task) {
      const i64 end = std::min(piece.count, (task + 1) * task_size);
      for (i64 i = task * task_size; i < end; ++i)
        values[i] = init.mean + init.deviation * random.at(piece.first + i).normal();
    });
  };
}

static void load_piece(Fsdp& fsdp, State state, const Source& source, const Piece& piece) {
  std::vector<float> values(piece.count);
  source(piece, values);
  const UnitState held = fsdp.state(piece.unit, piece.in_unit());
  upload_floats(fsdp.device, pick(held, state), values);
  if (state != State::master || !held.master) return;

  // The bf16 weights are rounded just as AdamW rounds them, or a resumed run would go on from other ones.
  const Noise noise = weight_noise(fsdp, piece.unit, piece.in_unit().begin);
  std::vector<bf16> rounded(piece.count);
  for (i64 i = 0; i < piece.count; ++i) rounded[i] = narrow_randomly<bf16>(values[i], noise.random.at(noise.first + i));
  fsdp.device.upload(held.weights, rounded.data());
}

void load_state(Fsdp& fsdp, State state, const Source& source, bool frozen) {
  for (i64 unit = 0; unit < fsdp.layout.unit_count(); ++unit) {
    if (fsdp.layout.units[unit].frozen != frozen) continue;
    const Range range = !fsdp.gathers(frozen) ? fsdp.whole(unit) : frozen ? fsdp.shard(unit) : fsdp.owned(unit);
    if (fsdp.layout.units[unit].widened_size > 0) {
      load_quantized(fsdp, unit, range, source);
      continue;
    }
    for (const Piece& piece : fsdp.layout.pieces_in(unit, range)) {
      for (const Piece& part : piece.in_parts()) load_piece(fsdp, state, source, part);
    }
  }
  fsdp.forget_gathered();
}

std::vector<float> read_state(const Fsdp& fsdp, State state, i64 unit, Range range) {
  return download_floats(fsdp.device, pick(fsdp.state(unit, range), state));
}

// Each chunk is hashed with a key that stands for its place in its parameter, and the hashes are added as integers.
// Slices begin at whole chunks and addition commutes, so it does not matter which rank hashed which chunk.
u64 hash_piece(const Piece& piece, State state, std::span<const float> values) {
  const Random keys = Random::of(static_cast<u64>(state), Purpose::weights_hash).at(piece.parameter->id);
  u64 sum = 0;
  for (i64 i = 0; i < piece.count; i += chunk_size) {
    const i64 bytes = std::min(chunk_size, piece.count - i) * size_of(Type::f32);
    sum += XXH3_64bits_withSeed(&values[i], bytes, keys.at(piece.first + i).bits);
  }
  return sum;
}

std::string hash_state(const Fsdp& fsdp, std::initializer_list<State> states) {
  u64 mine = 0;
  for (const Piece& piece : fsdp.layout.pieces(fsdp.comm.rank())) {
    for (const State state : states)
      mine += hash_piece(piece, state, read_state(fsdp, state, piece.unit, piece.in_unit()));
  }
  return hex(fsdp.comm.host().sum(mine));
}
