// test_gpt checks this build on this machine: run it under mpirun, on the ranks that you will train on.
//   1. The loss and every parameter's gradient, against a float64 model and its finite differences.
//   2. That cuDNN's attention runs, if this build has it, and agrees with float64 and with our own.
//   3. Every stage and precision on all ranks, against stage 0 on one rank, bit for bit.
#include <iostream>

#include "dev/tests/reference/trial.h"
#include "src/comm/job.h"
#include "src/setup/command_line.h"

namespace {

struct Report {
  Group& world;
  int passed = 0, failed = 0;

  void say(const std::string& text) const { std::cout << (world.is_leader() ? text + "\n" : "") << std::flush; }

  void check(const std::string& what, bool good_here, const std::string& detail) {
    const std::vector<int> good = world.collect(int{good_here});
    const bool ok = std::count(good.begin(), good.end(), 0) == 0;
    ++(ok ? passed : failed);
    say(cat(ok ? "ok      " : "FAILED  ", std::left, std::setw(76), what,
            ok || !good_here ? detail : "on another rank"));
  }

  void check_error(const std::string& what, double mine, double limit) {
    const std::vector<double> all = world.collect(mine);
    const double worst = *std::max_element(all.begin(), all.end());
    check(what, worst <= limit, cat("error ", std::setprecision(2), worst, ", limit ", limit));
  }
};

// The length of the difference over the length of what was expected, in the worst tensor.
double worst_tensor(const reference::Weights& actual, const reference::Weights& expected) {
  double worst = 0;
  for (const auto& [name, values] : expected) {
    double difference = 0, length = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      difference += std::pow(actual.at(name)[i] - values[i], 2);
      length += values[i] * values[i];
    }
    worst = std::isnan(difference) ? INFINITY : std::max(worst, std::sqrt(difference / length));
  }
  return worst;
}

std::string family_of(const Settings& settings) {
  return cat(settings.model.family == FamilyKind::llama ? "Llama " : "GPT-2 ", settings.lora.is_on() ? "LoRA " : "");
}

struct Truth {
  double loss;
  reference::Weights gradients;
};

// The first step's loss and gradient in float64. The ranks share out the finite differences.
Truth first_step_in_float64(Group& world, const Settings& s) {
  const Corpus corpus = made_up_corpus(s.model.vocab);
  std::vector<int> tokens, targets;
  for (i64 j = 0; j < s.data.micro_batches(); ++j) {
    const Sequences read = Loader(corpus, s.data, s.model.vocab, s.seed).read(j);
    tokens.insert(tokens.end(), read.tokens.begin(), read.tokens.end());
    targets.insert(targets.end(), read.targets.begin(), read.targets.end());
  }
  reference::Weights weights;
  std::map<std::string, std::vector<i64>> adapted;
  const Layout layout = make_layout(s, 1);
  for (const Unit& unit : layout.units) {
    for (const Parameter& parameter : unit.parameters) {
      std::vector<float> values(parameter.size());
      lively_weights(s.model.width)({&parameter, 0, parameter.size()}, values);
      weights[parameter.name].assign(values.begin(), values.end());
      if (!unit.frozen || unit.resident || !parameter.is_matrix) continue;
      std::vector<i64>& rows = adapted[parameter.name.substr(0, parameter.name.rfind('.'))];
      for (const auto& [word, count] : parameter.stored.parts) rows.push_back(count);
      if (rows.empty()) rows.push_back(parameter.rows);
    }
  }

  const auto loss = [&] {
    return reference::loss(reference::merged(weights, s.lora, adapted), s.model, s.data.seq_len, tokens, targets);
  };
  Truth truth{loss(), {}};
  for (const Piece& trained : layout.pieces()) {
    const std::string& name = trained.parameter->name;
    reference::Values& values = weights.at(name);
    for (size_t first = 0; first < values.size(); first += world.size()) {
      const size_t mine = first + world.rank();
      for (const double slope : world.collect(mine < values.size() ? reference::slope(values[mine], loss) : 0)) {
        truth.gradients[name].push_back(slope);
      }
    }
    truth.gradients[name].resize(values.size());
  }
  return truth;
}

void check_model(Report& report, Backend& backend, Settings settings, bool through_cudnn = false) {
  settings.data.batch_tokens = 3 * settings.data.micro_batch * settings.data.seq_len;
  const Truth truth = first_step_in_float64(backend.comm().host(), settings);
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    const bool exact = precision == Precision::fp32;
    if (exact && through_cudnn) continue;  // cuDNN has no fp32.
    settings.sharding.precision = precision;
    Trial trial(backend, settings);
    const double loss = trial.trainer.step(1, trial.data).loss;
    const reference::Weights gradients = trial.gradients();
    const std::string name = cat(family_of(settings), through_cudnn ? "cuDNN " : "", exact ? "fp32" : "bf16");
    report.check_error(name + " loss against float64", reference::error(std::vector{loss}, {truth.loss}),
                       exact ? 1e-6 : 4e-3);
    report.check_error(name + " gradients against finite differences", worst_tensor(gradients, truth.gradients),
                       exact ? 1e-5 : 6e-2);
  }
}

void check_cudnn(Report& report, Backend& backend, const Settings& settings, const Placement& placement,
                 const std::string& name) {
  Trial fused(backend, settings);
  Settings own_settings = settings;
  own_settings.device.attention = AttentionKind::own;
  Backend own_backend(backend.comm().host(), own_settings, placement);
  Trial own(own_backend, own_settings);
  const double fused_loss = fused.trainer.step(1, fused.data).loss;
  const reference::Weights fused_gradients = fused.gradients();
  const double own_loss = own.trainer.step(1, own.data).loss;
  report.check_error(name + ": loss against ours", reference::error(std::vector{fused_loss}, {own_loss}), 4e-3);
  report.check_error(name + ": gradients against ours", worst_tensor(fused_gradients, own.gradients()), 6e-2);
}

void check_sharding(Report& report, Backend& backend, Settings settings, const std::string& name) {
  constexpr i64 steps = 4;
  const History baseline = train_alone(backend.device(), settings, steps);
  bool same = true;
  std::string detail = "identical, weights hash " + baseline.weights_hash;
  for (settings.sharding.stage = 3; settings.sharding.stage >= 0; --settings.sharding.stage) {
    if (Trial(backend, settings).train(steps) == baseline) continue;
    same = false;
    detail = cat("stage ", settings.sharding.stage, " differs");
  }
  report.check(family_of(settings) + name + ", stages 0 to 3 against unsharded", same, detail);
}

// One block in bf16, with heads that cuDNN takes. At stage 0 the ranks exchange the most.
Settings cudnn_settings(Settings settings, i64 T, i64 D, bool grouped = false) {
  settings.model = {.layers = 1, .heads = 2, .width = 2 * D, .context = T, .vocab = 11};
  if (grouped) settings.model = {1, 6, 2 * D, T, 11, FamilyKind::llama, 2, 4 * D, true, {}, 1e-5, D};
  settings.data.seq_len = T;
  settings.data.batch_tokens = 3 * settings.data.micro_batch_tokens();
  settings.sharding = {.stage = 0, .precision = Precision::bf16};
  return settings;
}

// If cuDNN is in the build, then training on our own, slower attention would be a fault of this machine.
bool check_cudnn_runs(Report& report, Backend& backend, const Settings& settings, const std::string& name) {
  backend.settle_kernels(settings);
  AttentionShape usual = settings.attention_shape();
  usual.T = 1024;
  if (gpu::known_problem(settings.attention_shape(), settings.device.card) !=
      gpu::known_problem(usual, settings.device.card)) {
    report.say(cat("skipped ", name, ": ", backend.why_not_cudnn));  // An older cuDNN still serves the usual lengths.
    return false;
  }
  report.check(name + ": runs, and repeats its bits", backend.why_not_cudnn.empty(), backend.why_not_cudnn);
  return backend.why_not_cudnn.empty();
}

// Finite differences take long, so these models are as small as cuDNN allows.
void check_cudnn_against_float64(Report& report, Backend& backend, const Settings& small) {
  for (Settings settings : {small, as_llama(small)}) {
    settings.model.layers = 1;
    settings.model.heads = 2;
    settings.model.width = 16;
    settings.model.head_size = settings.model.family == FamilyKind::llama ? 8 : unset;
    settings.sharding.precision = Precision::bf16;
    if (check_cudnn_runs(report, backend, settings, cat(family_of(settings), "cuDNN at T ", settings.data.seq_len)))
      check_model(report, backend, settings, true);
  }
}

void check_attention(Report& report, Backend& backend, const Settings& small, Placement placement, i64 longest) {
  if (!small.device.is_gpu() || backend.libraries.ends_with("no cuDNN")) {
    return report.say(cat("skipped cuDNN against our attention: ",
                          small.device.is_gpu() ? backend.why_not_cudnn : "this is the CPU"));
  }
  check_cudnn_against_float64(report, backend, small);

  const auto check = [&](Backend& its_backend, const Settings& settings, const char* form) {
    const std::string what = cat("cuDNN", form, " at T ", settings.data.seq_len, ", D ", settings.attention_shape().D);
    if (!check_cudnn_runs(report, its_backend, settings, family_of(settings) + what)) return;
    check_cudnn(report, its_backend, settings, placement, family_of(settings) + what);
    check_sharding(report, its_backend, settings, what);
  };
  // The first length is no multiple of cuDNN's tiles. The others are the sizes that real runs have.
  const i64 D = std::min<i64>(128, round_up(longest / 2, 16));
  check(backend, cudnn_settings(small, std::min<i64>(160, longest - 1), D / 2), "");
  check(backend, cudnn_settings(small, longest, D / 2), "");
  check(backend, cudnn_settings(small, longest, D), "");
  Settings grouped = cudnn_settings(small, longest, D, true);
  check(backend, grouped, "");

  // With no room to store anything, this shape gets the form that long sequences have on this card.
  grouped.device.card.most_stored_bytes = placement.gpu.kind.most_stored_bytes = 0;
  Backend as_if_long(backend.comm().host(), grouped, placement);
  check(as_if_long, grouped, "'s long form");
}

void run_checks(Job& job, const CommandLine& line) {
  Report report{job.world};
  if (const std::optional<Error> error = job.world.first_error(line.error)) throw Error(*error);
  if (!line.reply.empty()) return report.say("Usage: mpirun -np N ./test_gpt [--device auto|cuda|cpu] [--seq-len T]");
  if (line.arguments.size() > line.arguments.count("device") + line.arguments.count("seq-len"))
    throw agreed(Error("the only flags are --device, and --seq-len for the checks of cuDNN."));
  const i64 longest = line.settings.data.seq_len == unset ? 1024 : std::max<i64>(8, line.settings.data.seq_len);

  Settings small = awkward_settings(line.settings.device.kind);
  const Placement placement = place_ranks(job.world, small.device);
  Backend backend(job.world, cudnn_settings(small, longest, 128, true), placement);  // The largest model here.
  job.error_status = 1;
  try {
    backend.settle_kernels(cudnn_settings(small, std::min<i64>(160, longest), 64));
    report.say(cat(counted(job.world.size(), "rank"), " on ", backend.description));
    if (small.device.is_gpu()) report.say(backend.libraries);
    for (const std::string& message : backend.messages) report.say(message);
    report.say("");

    for (const Settings& settings : {small, as_llama(small), with_lora(small), with_lora(as_llama(small))})
      check_model(report, backend, settings);
    check_attention(report, backend, small, placement, longest);
    for (const auto& [precision, name] :
         {std::pair{Precision::fp32, "fp32"}, {Precision::bf16, "bf16"}, {Precision::bf16_lean, "bf16-lean"}}) {
      small.sharding.precision = precision;
      check_sharding(report, backend, small, name);
      check_sharding(report, backend, as_llama(small), name);
    }
    check_sharding(report, backend, with_lora(as_llama(small)), "bf16-lean");
  } catch (const std::exception& error) {
    job.abort_if_alone(error);
    throw;
  }

  report.say(cat("\n", report.passed, " passed, ", report.failed, " failed"));
  if (report.failed > 0) throw agreed(Error("train_gpt does NOT run as it should on this machine. See FAILED above."));
  report.say("train_gpt computes correctly on this machine.");
}

}  // namespace

int main(int argc, char** argv) {
  Job job;
  try {
    run_checks(job, CommandLine(argc, argv));
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
