#include "src/state.h"

#include "src/floats.h"
#include "src/store/hash.h"

namespace {

Tensor pick(const UnitState& held, State state) {
  if (state == State::master) return held.master ? held.master : held.weights;
  return state == State::mean ? held.mean : held.variance;
}

}  // namespace

Source random_weights(i64 seed, [[maybe_unused]] int threads) {
  return [=](const Piece& piece, std::span<float> values) {
    const Init init = piece.parameter->init;
    const Random random = Random::of(seed, Purpose::initial_weights).at(piece.parameter->id);
#pragma omp parallel for num_threads(threads)
    for (i64 i = 0; i < piece.count; ++i) values[i] = init.mean + init.deviation * random.at(piece.first + i).normal();
  };
}

void load_state(Trainer& trainer, State state, const Source& source) {
  for (i64 unit = 0; unit < trainer.layout.unit_count(); ++unit) {
    for (const Piece& piece : trainer.layout.units[unit].pieces(trainer.fsdp.updated(unit))) {
      std::vector<float> values(piece.count);
      source(piece, values);
      const UnitState held = trainer.fsdp.state(unit, piece.in_unit());
      upload_floats(trainer.device, pick(held, state), values);
      if (state == State::master && held.master) upload_floats(trainer.device, held.weights, values);
    }
  }
  trainer.fsdp.forget_gathered();
}

std::vector<float> read_state(Trainer& trainer, State state, i64 unit, Range range) {
  return download_floats(trainer.device, pick(trainer.fsdp.state(unit, range), state));
}

std::string weights_hash(Trainer& trainer) {
  u64 mine = 0;
  for (i64 unit = 0; unit < trainer.layout.unit_count(); ++unit) {
    for (const Piece& piece : trainer.layout.units[unit].pieces(trainer.fsdp.owned(unit))) {
      const std::vector<float> values = read_state(trainer, State::master, unit, piece.in_unit());
      const Random keys = Random::of(0, Purpose::weights_hash).at(piece.parameter->id);
      for (i64 i = 0; i < piece.count; i += chunk_size) {
        mine += XXH3_64bits_withSeed(&values[i], std::min(chunk_size, piece.count - i) * sizeof(float),
                                     keys.at(piece.first + i).bits);
      }
    }
  }
  u64 sum = 0;
  for (const u64 part : trainer.comm.host().collect(mine)) sum += part;
  return hex(sum);
}

void require_finite(std::span<const float> values, const std::string& what) {
  if (std::all_of(values.begin(), values.end(), [](float value) { return std::isfinite(value); })) return;
  throw Error(what, " holds values that are not finite.");
}
