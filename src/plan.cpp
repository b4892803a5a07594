#include "src/plan.h"

#include "kernels/error.h"
#include "src/comm/communicator.h"
#include "src/parameters.h"

namespace {

// Counts the collectives that fsdp.cpp and model.cpp make. A test holds the two equal.
double wire_bytes(const Settings& settings, const Layout& layout) {
  const i64 L = settings.shape.layers, rounds = settings.rounds(layout.ranks);
  const auto once = [&](i64 unit, Type type) {
    return static_cast<double>(sent_by_each(layout.units[unit].size * size_of(type), layout.ranks));
  };
  const auto model = [&](Type type) { return once(root_unit, type) + L * once(block_unit(0), type); };
  const double whole = model(settings.weight_type());

  // Stages 1 and 2 gather everything once. Stage 3 then gathers for every further pass too, except for
  // the two blocks that each pass finds in the buffers.
  double weights = settings.slices_optimizer() ? whole : 0;
  if (settings.slices_weights())
    weights += (2 * rounds - 1) * std::max<i64>(L - 2, 0) * once(block_unit(0), settings.weight_type());

  const bool ordered = settings.reduce == Reduce::ordered;
  double gradients = whole * (ordered || settings.slices_gradients() ? rounds : 1);
  if (!settings.slices_optimizer()) gradients += ordered ? model(settings.gradient_type()) : whole;

  return weights + gradients + 2 * sent_by_each(sizeof(Totals), layout.ranks);
}

constexpr i64 most_ranks = 1 << 16;

struct Trial {
  Settings settings;
  i64 ranks, budget;

  bool fits() const { return make_plan(settings, ranks).bytes.total() <= budget; }

  template <class Value>
  Trial with(Value Settings::*field, std::type_identity_t<Value> value) const {
    Trial changed = *this;
    changed.settings.*field = value;
    return changed;
  }

  // 0 if no number is enough.
  i64 fewest_ranks() const {
    if (!Trial{settings, most_ranks, budget}.fits()) return 0;
    i64 too_few = 0, enough = most_ranks;
    while (enough - too_few > 1) {
      const i64 middle = (too_few + enough) / 2;
      (Trial{settings, middle, budget}.fits() ? enough : too_few) = middle;
    }
    return enough;
  }

  // The largest that divides the batch; 0 if none fits.
  i64 largest_micro_batch() const {
    for (i64 B = settings.micro_batch - 1; B >= 1; --B) {
      if (settings.batch_tokens % (B * settings.seq_len) == 0 && with(&Settings::micro_batch, B).fits()) return B;
    }
    return 0;
  }
};

std::string advice(const Trial& trial, const Bytes& bytes) {
  for (i64 stage = trial.settings.stage + 1; stage <= 3; ++stage) {
    if (trial.with(&Settings::stage, stage).fits()) {
      return cat("Too much state is replicated on every rank: --stage ", stage, " is the lowest stage that fits.");
    }
  }
  const Trial sharded = trial.with(&Settings::stage, 3);
  const i64 buffers = make_plan(sharded.settings, 1).bytes.buffers;
  if (buffers > trial.budget) {
    return cat("One layer is too large for this device: the buffers for the layers in flight take ", in_bytes(buffers),
               ". No stage and no number of ranks helps; that needs tensor parallelism.");
  }
  if (const i64 ranks = sharded.fewest_ranks(); ranks > 0 && bytes.lasting() >= bytes.activations) {
    return cat("The model's state is too large for ", trial.ranks, trial.ranks == 1 ? " rank" : " ranks",
               ": it fits with --stage 3 on ", ranks, " ranks that each have this much memory.");
  }

  const std::string cause = "The activations are too large, and sharding will not help with those: ";
  const Trial recomputed = trial.with(&Settings::recompute, Recompute::block);
  const i64 smaller = trial.largest_micro_batch();
  if (smaller > 0)
    return cat(cause, "--micro-batch ", smaller, " fits", recomputed.fits() ? ", and so does --recompute block." : ".");
  if (recomputed.fits()) return cause + "--recompute block fits.";
  if (const i64 B = recomputed.largest_micro_batch(); B > 0)
    return cat(cause, "--recompute block with --micro-batch ", B, " fits.");
  if (const i64 ranks = recomputed.with(&Settings::stage, 3).with(&Settings::micro_batch, 1).fewest_ranks();
      ranks > 0) {
    return cat(
        "Both the state and the activations are too large: it fits with --stage 3 --recompute block --micro-batch 1 "
        "on ",
        ranks, " ranks that each have this much memory.");
  }
  return cause + "even --micro-batch 1 with --recompute block is too much. Shorten --seq-len.";
}

}  // namespace

Plan make_plan(const Settings& settings, i64 ranks) {
  const Layout layout = gpt2_layout(settings.shape, ranks);
  return {layout.parameter_count, lay_out(settings, layout).bytes, wire_bytes(settings, layout)};
}

std::string diagnose(const Settings& settings, i64 ranks, const Budget& budget) {
  const Bytes bytes = make_plan(settings, ranks).bytes;
  if (bytes.total() <= budget.bytes) return "";
  return cat("each rank needs ", in_bytes(bytes.total()), " of memory (state ", in_bytes(bytes.lasting()), ", buffers ",
             in_bytes(bytes.buffers), ", activations ", in_bytes(bytes.activations), ") but has ",
             in_bytes(budget.bytes), " (", budget.source, "). ", advice({settings, ranks, budget.bytes}, bytes));
}

std::string in_bytes(double bytes) {
  if (bytes < 1000) return fixed(bytes, 0) + " B";
  const int power = std::min(6, static_cast<int>(std::log10(bytes / 0.9995)) / 3);
  bytes /= std::pow(1000, power);
  return cat(fixed(bytes, bytes < 9.995 ? 2 : bytes < 99.95 ? 1 : 0), " ", " kMGTPE"[power], "B");
}
