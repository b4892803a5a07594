// What would happen if each rank clipped its slice of the gradient by that slice's own norm.
// It takes one real step, with train_gpt's flags: make local-clipping RANKS=4
#include <iostream>

#include "dev/bench/prepared_run.h"
#include "kernels/floats.h"

static void compare(PreparedRun& run) {
  Trainer& trainer = run.trainer;
  const double norm = trainer.step(1, run.loader).grad_norm;

  double my_squares = 0;
  for (i64 unit = 0; unit < trainer.layout.unit_count(); ++unit) {
    const Tensor mine = trainer.fsdp.state(unit, trainer.fsdp.owned(unit)).gradients;
    for (const double value : download_floats(trainer.device, mine)) my_squares += value * value;
  }
  const std::vector<double> squares = trainer.comm.host().collect(my_squares);
  if (!trainer.comm.host().is_leader()) return;

  const auto scale_for = [&](double length) { return std::min(1.0, run.settings.optimizer.clip / length); };
  double clipped_squares = 0, dot = 0;
  std::cout << "The gradient's norm is " << fixed(norm, 3) << ", so every element should be scaled by "
            << fixed(scale_for(norm), 3) << ".\n";
  for (size_t rank = 0; rank < squares.size(); ++rank) {
    const double scale = scale_for(std::sqrt(squares[rank]));
    clipped_squares += scale * scale * squares[rank];
    dot += scale * squares[rank];
    std::cout << "  rank " << rank << " sees " << fixed(std::sqrt(squares[rank]), 3) << " and would scale by "
              << fixed(scale, 3) << "\n";
  }
  const double cosine = std::min(1.0, dot / norm / std::sqrt(clipped_squares));
  std::cout << "The result would have norm " << fixed(std::sqrt(clipped_squares), 3) << " instead of "
            << fixed(norm * scale_for(norm), 3) << ", and point " << fixed(std::acos(cosine) * 180 / M_PI, 1)
            << " degrees away from the gradient.\n";
}

int main(int argc, char** argv) { return run_tool(CommandLine(argc, argv), compare); }
