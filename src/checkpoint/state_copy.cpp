#include "src/checkpoint/state_copy.h"

#include <cstring>

#include "src/checkpoint/manifest.h"

i64 state_copy_bytes(const Layout& layout, int rank) {
  i64 elements = 0;
  for (const Piece& piece : layout.pieces(rank)) elements += piece.count;
  return elements * std::ssize(saved_states) * size_of(Type::f32);
}

StateCopy::StateCopy(const Fsdp& fsdp, i64 spare_bytes) : fsdp_(fsdp) {
  const i64 wanted = std::max<i64>(state_copy_bytes(fsdp_.layout, fsdp_.comm.rank()), 1);  // It may own only padding.
  Group& group = fsdp_.comm.host();
  if (std::ranges::min(group.collect(spare_bytes - wanted)) < 0) return;
  if (agreed_error_of([&] { group.agree([&] { memory_ = fsdp_.device.allocate_host(wanted); }); })) release();
  // The system finds each page when it is first written, which would make the first pause several times as long.
  if (is_reserved()) std::memset(memory_.get(), 0, wanted);
}

void StateCopy::take() {
  auto* next = static_cast<float*>(memory_.get());
  for (const Piece& piece : fsdp_.layout.pieces(fsdp_.comm.rank())) {
    for (const auto& [state, suffix] : saved_states) {
      const Tensor live = pick(fsdp_.state(piece.unit, piece.in_unit()), state);
      // The updates run on the compute stream too, so the copy comes after this step's and before the next one's.
      fsdp_.device.copy(next, live.data, live.bytes(), Stream::compute);
      parts_[{piece.parameter, state}] = {piece.first, {next, live.type, 1, piece.count}};
      next += piece.count;
    }
  }
  // Without this wait, the writer could read the copy before the device has filled it.
  fsdp_.device.synchronize(Stream::compute);
}

std::vector<float> StateCopy::read(State state, const Piece& piece) const {
  const Part& part = parts_.at({piece.parameter, state});
  const Tensor stored = part.values.slice(piece.first - part.first, piece.count);
  std::vector<float> values(piece.count);
  with_type(stored, [&]<class T>(T) {
    std::transform(stored.as<T>(), stored.as<T>() + piece.count, values.begin(), [](T value) { return widen(value); });
  });
  return values;
}
