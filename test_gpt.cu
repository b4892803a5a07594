// test_gpt checks this build on this machine: run it under mpirun, on the ranks that you will train on.
//   1. The loss and every parameter's gradient, against a float64 model and its finite differences.
//   2. cuDNN's attention against our own, where cuDNN runs.
//   3. Every stage and precision on all ranks, against stage 0 on one rank, bit for bit.
#include <iostream>

#include "dev/reference/trial.h"
#include "src/cli/command_line.h"
#include "src/comm/job.h"

namespace {

struct Report {
  Group& world;
  int passed = 0, failed = 0;

  void say(const std::string& text) const { std::cout << (world.is_leader() ? text + "\n" : "") << std::flush; }

  void check(const std::string& what, bool good_here, const std::string& detail) {
    const std::vector<int> good = world.collect(int{good_here});
    const bool ok = std::count(good.begin(), good.end(), 0) == 0;
    ++(ok ? passed : failed);
    say(cat(ok ? "ok      " : "FAILED  ", std::left, std::setw(50), what,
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

struct Truth {
  double loss;
  reference::Weights gradients;
};

// The first step's loss and gradient in float64. The ranks share out the finite differences.
Truth first_step_in_float64(Group& world, const Settings& s) {
  const Corpus corpus = made_up_corpus(s.shape.vocab);
  const i64 M = s.micro_batch * s.seq_len;
  std::vector<int> tokens, targets, batch(Batch::arrays * M);
  for (i64 j = 0; j < s.micro_batches(); ++j) {
    Loader(corpus, s, true).fill(batch.data(), j);
    tokens.insert(tokens.end(), &batch[0], &batch[M]);
    targets.insert(targets.end(), &batch[M], &batch[2 * M]);
  }
  reference::Weights weights;
  for (const Unit& unit : gpt2_layout(s.shape, 1).units) {
    for (const Parameter& parameter : unit.parameters) {
      std::vector<float> values(parameter.size());
      lively_weights(s.shape.width)({&parameter, 0, parameter.size()}, values);
      weights[parameter.name].assign(values.begin(), values.end());
    }
  }

  const auto loss = [&] { return reference::loss(weights, s.shape, s.seq_len, tokens, targets); };
  Truth truth{loss(), {}};
  for (auto& [name, values] : weights) {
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

void check_model(Report& report, Backend& backend, Settings settings) {
  settings.batch_tokens = 3 * settings.micro_batch * settings.seq_len;
  const Truth truth = first_step_in_float64(backend.comm().host(), settings);
  for (const Precision precision : {Precision::fp32, Precision::bf16}) {
    settings.precision = precision;
    Trial trial(backend, settings);
    const double loss = trial.trainer.step(1, trial.data).loss;
    const reference::Weights gradients = trial.gradients();
    const bool exact = precision == Precision::fp32;
    const std::string name = exact ? "fp32" : "bf16";
    report.check_error(name + " loss against float64", reference::error(std::vector{loss}, {truth.loss}),
                       exact ? 1e-6 : 4e-3);
    report.check_error(name + " gradients against finite differences", worst_tensor(gradients, truth.gradients),
                       exact ? 1e-5 : 6e-2);
  }
}

void check_cudnn(Report& report, Backend& backend, const Settings& settings, const Placement& placement) {
  Trial fused(backend, settings);
  Settings own_settings = settings;
  own_settings.attention = AttentionKind::own;
  Backend own_backend(backend.comm().host(), own_settings, placement);
  Trial own(own_backend, own_settings);
  const double fused_loss = fused.trainer.step(1, fused.data).loss;
  const reference::Weights fused_gradients = fused.gradients();
  const double own_loss = own.trainer.step(1, own.data).loss;
  report.check_error("cuDNN's loss against our attention", reference::error(std::vector{fused_loss}, {own_loss}), 4e-3);
  report.check_error("cuDNN's gradients against our attention", worst_tensor(fused_gradients, own.gradients()), 6e-2);
}

void check_sharding(Report& report, Backend& backend, Settings settings, const std::string& name) {
  constexpr i64 steps = 4;
  const History baseline = train_alone(backend.device(), settings, steps);
  bool same = true;
  std::string detail = "identical, weights hash " + baseline.weights_hash;
  for (settings.stage = 3; settings.stage >= 0; --settings.stage) {
    if (Trial(backend, settings).train(steps) == baseline) continue;
    same = false;
    detail = cat("stage ", settings.stage, " differs");
  }
  report.check(name + ", stages 0 to 3 against unsharded", same, detail);
}

void run_checks(Job& job, int argc, char** argv) {
  Report report{job.world};
  CommandLine line;
  job.world.agree([&] {
    line = parse_command_line(argc, argv);
    if (line.arguments.size() > line.arguments.count("device")) throw Error("the only flag is --device.");
  });
  if (!line.reply.empty()) return report.say("Usage: mpirun -np N ./test_gpt [--device auto|cuda|cpu]");

  Settings small = awkward_settings(line.settings.device);
  const Placement placement = place_ranks(job.world, small);
  // A shape that cuDNN takes. At stage 0 it also sizes the transport for everything else here.
  Settings usual = small;
  usual.shape = {.layers = 1, .heads = 2, .width = 128, .context = 160, .vocab = 11};
  usual.seq_len = 160;
  usual.batch_tokens = 3 * usual.micro_batch * usual.seq_len;
  usual.precision = Precision::bf16;
  usual.stage = 0;
  Backend backend(job.world, usual, placement);
  job.error_status = 1;

  abort_on_lone_error(job.world, [&] {
    const bool has_cudnn = [&] {
      const Trial trial(backend, usual);  // Gives the device its workspace.
      const std::string device = backend.describe(usual);
      report.say(cat(job.world.size(), job.world.size() == 1 ? " rank on " : " ranks on ", device, "\n"));
      return device.find("cuDNN") != std::string::npos;
    }();
    check_model(report, backend, small);
    if (has_cudnn) {
      check_cudnn(report, backend, usual, placement);
      check_sharding(report, backend, usual, "bf16 with cuDNN");
    } else {
      report.say("skipped cuDNN against our attention: cuDNN does not run here");
    }
    for (const auto& [precision, name] :
         {std::pair{Precision::fp32, "fp32"}, {Precision::bf16, "bf16"}, {Precision::bf16_lean, "bf16-lean"}}) {
      small.precision = precision;
      check_sharding(report, backend, small, name);
    }
  });

  report.say(cat("\n", report.passed, " passed, ", report.failed, " failed"));
  if (report.failed > 0) throw agreed(Error("train_gpt does NOT compute correctly on this machine."));
  report.say("train_gpt computes correctly on this machine.");
}

}  // namespace

int main(int argc, char** argv) {
  return run_job("test_gpt", [&](Job& job) { run_checks(job, argc, argv); });
}
