#include "src/run/plan_report.h"

#include <iostream>

#include "src/base/host.h"
#include "src/checkpoint/state_copy.h"
#include "src/log/plan_json.h"
#include "src/model/lora.h"
#include "src/plan/advice.h"
#include "src/setup/run.h"

namespace {

void print_table(const Settings& settings, i64 ranks, i64 copy_bytes) {
  std::vector<Plan> plans;
  for (i64 stage = 0; stage <= 3; ++stage) {
    Settings staged = settings;
    staged.sharding.stage = stage;
    plans.push_back(make_plan(staged, ranks));
  }
  std::cout << plans[0].parameters << " parameters on " << counted(ranks, "rank") << ": "
            << text_of_flag(settings, "device") << ", " << text_of_flag(settings, "precision") << ", "
            << text_of_flag(settings, "reduce") << " reduction, micro-batches of " << settings.data.micro_batch << " x "
            << settings.data.seq_len << ", " << settings.data.accumulation_rounds(ranks) << " a rank in a step\n\n";

  const auto row = [&](const char* name, const std::function<std::string(i64)>& cell) {
    std::cout << std::left << std::setw(24) << name << std::right;
    for (i64 stage = 0; stage <= 3; ++stage) std::cout << std::setw(12) << cell(stage);
    std::cout << "\n";
  };
  row("for each rank", [&](i64 stage) { return cat(stage == settings.sharding.stage ? "> " : "", "stage ", stage); });
  for (const auto& heading : memory_headings)
    row(heading.first, [&](i64 stage) { return in_bytes(plans[stage].bytes.*heading.second); });
  if (settings.device.is_gpu())
    row("cuDNN's scratch", [&](i64 stage) { return in_bytes(plans[stage].bytes.attention_scratch); });
  row("total", [&](i64 stage) { return in_bytes(plans[stage].bytes.total()); });
  if (settings.device.is_gpu()) row("libraries' allowance", [&](i64) { return in_bytes(library_allowance(ranks)); });
  if (copy_bytes > 0) row("host's copy for saves", [&](i64) { return in_bytes(copy_bytes); });
  row("state, bytes/parameter",
      [&](i64 stage) { return fixed(static_cast<double>(plans[stage].bytes.state()) / plans[stage].parameters, 2); });
  row("sent in a step", [&](i64 stage) { return in_bytes(plans[stage].wire_bytes); });
}

// What a rank has: --memory-limit, or else what is free on the card that is here, or an 80 GB one, or its share of the
// host's memory.
i64 memory_for_each(const Settings& settings, const Placement& placement, i64 ranks) {
  if (settings.device.memory_limit != unset) return settings.device.memory_limit;
  if (!settings.device.is_gpu()) return free_host_bytes() / ranks;
  if (placement.gpu.index < 0) return 80'000'000'000;
  // The allowance counts what CUDA takes when it starts, and by now it has taken that.
  const i64 free_bytes = make_cuda_device(placement.gpu, true)->free_bytes() + library_allowance(1) - gpu_reserve;
  return std::min(free_bytes, placement.gpu.bytes);
}

Budget planned_budget(const Settings& settings, i64 memory, i64 ranks) {
  const bool on_gpu = settings.device.is_gpu();
  std::string source = on_gpu ? "what the GPU has free" : "its share of what is free on the host";
  if (settings.device.memory_limit != unset) source = "--memory-limit";
  if (!on_gpu) return {memory, source};
  return {std::max<i64>(0, memory - library_allowance(ranks)), source + ", less the libraries' allowance"};
}

// The tools read this, and so need no knowledge of their own about flags, defaults or memory.
void print_json(const Run& run, i64 ranks, i64 memory, i64 copy_bytes) {
  const Settings& settings = run.settings;
  const Plan plan = make_plan(settings, ranks);
  OrderedJson json{{"parameters", plan.parameters}, {"trained_parameters", plan.trained_parameters}};
  add_costs(json, plan.bytes, plan.wire_bytes);
  json["save_copy_bytes"] = copy_bytes;
  json["device"] = settings.device.is_gpu() ? "cuda" : "cpu";
  const std::string problem = diagnose(settings, ranks, planned_budget(settings, memory, ranks));
  json["fits"] = problem.empty();
  json["problem"] = problem.empty() ? OrderedJson() : OrderedJson(problem);
  json["settings"] = to_json(run);
  json["roles"] = roles_as_json();
  std::cout << to_text(json) << "\n";
}

// What one would want to know before renting machines, for the chosen stage.
void print_outlook(const Settings& settings, i64 ranks, i64 limit, bool batch_is_fixed) {
  const Plan plan = make_plan(settings, ranks);
  const DataConfig& data = settings.data;
  const bool on_gpu = settings.device.is_gpu();
  std::cout << "\nA checkpoint takes " << in_bytes(12.0 * plan.trained_parameters) << ".\n";
  if (plan.bytes.attention_scratch > 0) {
    std::cout << "cuDNN's scratch is "
              << (settings.device.card.capability == 0 ? "the most that any kind of card" : "what this card")
              << " takes.\n";
  }

  const double rate = !on_gpu ? 50e9 : settings.sharding.weight_type() == Type::bf16 ? 400e12 : 40e12;
  const double passes = settings.sharding.recompute == Recompute::none ? 1 : settings.lora.is_on() ? 1.5 : 4.0 / 3;
  const double seconds =
      passes * flops_per_token(settings) * data.accumulation_rounds(ranks) * data.micro_batch_tokens() / rate;
  const i64 steps = settings.optimizer.steps;  // One epoch of data that is not there yet comes out as one step.
  const std::string total = cat(", ", duration(std::min(seconds * steps, 1e15)), " for ", steps, " steps");
  std::cout << "Time, estimated: " << fixed(seconds, 2) << " s a step" << (steps > 1 ? total : "") << ". That assumes "
            << (on_gpu ? cat(rate / 1e12, " TFLOP/s a rank, as an H100 may reach")
                       : "50 GFLOP/s a rank, as one core may reach")
            << ", and no waiting.\n";

  // A ring crosses each host's link once. In an all-to-all, each of a host's ranks sends most of its bytes across it.
  constexpr i64 on_host = 8;
  const double direct = plan.all_to_all_bytes * on_host * (ranks - on_host) / std::max<i64>(ranks - 1, 1);
  std::cout << "Between hosts of 8 ranks, "
            << (ranks <= on_host
                    ? "nothing travels: one host is enough"
                    : cat("each host sends ", in_bytes(plan.wire_bytes - plan.all_to_all_bytes + direct), " in a step"))
            << ".\n";
  if (const std::string idle = idle_ranks(data, ranks); !idle.empty()) std::cout << "Warning: " << idle << "\n";

  const Budget budget = planned_budget(settings, limit, ranks);
  if (const i64 B = largest_micro_batch(settings, ranks, budget.bytes, batch_is_fixed); B > 0) {
    std::cout << "The largest micro-batch that fits in " << in_bytes(limit) << " a rank"
              << (batch_is_fixed ? " and divides the batch" : "") << " is --micro-batch " << B << ".\n";
  }
  if (settings.device.memory_limit == unset) return;
  const std::string problem = diagnose(settings, ranks, budget);
  std::cout << "\nStage " << settings.sharding.stage
            << (problem.empty() ? " fits in --memory-limit." : " does not fit: " + problem) << "\n";
}

void make_and_print(Group& world, const CommandLine& line) {
  const Run run = resolve(world, line, line.settings.output.folder);
  const Settings& settings = run.settings;
  const i64 ranks = settings.plan_ranks == unset ? world.size() : settings.plan_ranks;
  if (!world.is_leader()) return;
  const i64 memory = memory_for_each(settings, run.placement, ranks);
  // Rank 0 has as much to save as any.
  const i64 copy_bytes =
      settings.saves_in_background(run.past.step()) ? state_copy_bytes(make_layout(settings, ranks), 0) : 0;
  if (settings.json) {
    print_json(run, ranks, memory, copy_bytes);
  } else {
    print_table(settings, ranks, copy_bytes);
    print_outlook(settings, ranks, memory, line.arguments.contains("batch-tokens") || run.past.resumed);
  }
}

}  // namespace

void print_plan(Group& world, const CommandLine& line) {
  try {
    make_and_print(world, line);
  } catch (const Error& error) {
    // A program that asks for JSON gets a refusal as JSON too.
    if (line.settings.json && world.is_leader())
      std::cout << to_text(OrderedJson{{"error", error.what()}, {"damaged", error.is_damage}}) << "\n";
    throw;
  }
}
