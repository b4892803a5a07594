#include "src/run/plan_report.h"

#include <iostream>

#include "kernels/cpu/device.h"
#include "src/checkpoint/state_copy.h"
#include "src/log/plan_json.h"
#include "src/model/lora.h"
#include "src/plan/advice.h"
#include "src/plan/fastest.h"
#include "src/plan/shard_ranks.h"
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
            << settings.data.seq_len << ", " << settings.accumulation_rounds(ranks) << " a rank in a step\n";
  if (const i64 R = settings.sharding.replicas, S = settings.sharding.shard_ranks; R > 1)
    std::cout << R << " replicas, on " << counted(ranks / S, "shard group") << " of " << counted(S, "rank") << "\n";
  std::cout << "\n";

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
  if (settings.device.is_gpu())
    row("libraries' allowance", [&](i64) { return in_bytes(library_allowance(settings, ranks)); });
  if (copy_bytes > 0) row("host's copy for saves", [&](i64) { return in_bytes(copy_bytes); });
  row("state, bytes/parameter",
      [&](i64 stage) { return fixed(static_cast<double>(plans[stage].bytes.state()) / plans[stage].parameters, 2); });
  row("sent in a step", [&](i64 stage) { return in_bytes(plans[stage].wire_bytes()); });
}

// The fastest layout, as flags to add to the given ones.
struct Recommendation {
  Arguments flags;
  std::vector<std::string> change_bits;
  double seconds;  // Of a step that has this many tokens.
  i64 tokens;
};

std::optional<Recommendation> recommend(const Run& run, const CommandLine& line, const Machines& machines) {
  const Settings& given = run.settings;
  const auto best = fastest_layout(given, machines, line.arguments.contains("replicas") || run.past.resumed);
  if (!best) return {};
  Settings changed = given;
  static_cast<TrainingConfig&>(changed) = *best;
  Recommendation result{.flags = {},
                        .change_bits = {},
                        .seconds = step_time(*best, machines).seconds(),
                        .tokens = best->data.batch_tokens};
  for (const Role role : {Role::training, Role::launch}) {
    for (const Difference& difference : differences(given, changed, role)) {
      result.flags[difference.flag] = difference.after;
      if (role == Role::training) result.change_bits.push_back("--" + difference.flag);
    }
  }
  // Other defaults follow from these two, and a real run must not settle on other values than were planned.
  if (result.flags.contains("micro-batch")) result.flags["batch-tokens"] = cat(best->data.batch_tokens);
  if (best->sharding.replicas > 1) result.flags["shard-ranks"] = cat(best->sharding.shard_ranks);
  return result;
}

// The tools read this, and so need no knowledge of their own about flags, defaults or memory.
void print_json(const Run& run, const CommandLine& line, const Machines& machines, i64 copy_bytes) {
  const Settings& settings = run.settings;
  const Plan plan = make_plan(settings, machines.ranks);
  OrderedJson json{{"parameters", plan.parameters}, {"trained_parameters", plan.trained_parameters}};
  add_costs(json, plan.bytes, plan.wire_bytes());
  json["host_bytes_per_step"] = std::round(host_bytes(settings, machines.ranks, machines.spread()));
  json["seconds_per_step"] = step_time(settings, machines).seconds();
  json["save_copy_bytes"] = copy_bytes;
  json["device"] = settings.device.is_gpu() ? "cuda" : "cpu";
  json["cpu_has_fast_bf16"] = !settings.device.is_gpu() && !cpu_bf16_offer().empty();
  const std::string problem = diagnose(settings, machines.ranks, machines.budget(settings));
  json["fits"] = problem.empty();
  json["problem"] = problem.empty() ? OrderedJson() : OrderedJson(problem);
  json["ranks"] = machines.ranks;
  json["fastest"] = nullptr;
  if (const auto best = recommend(run, line, machines))
    json["fastest"] = {{"flags", best->flags}, {"change_bits", best->change_bits}, {"seconds_per_step", best->seconds}};
  json["settings"] = to_json(run);
  json["roles"] = roles_as_json();
  std::cout << to_text(json) << "\n";
}

void print_time(const Settings& settings, const Machines& machines) {
  const StepTime time = step_time(settings, machines);
  const i64 steps = settings.optimizer.steps;  // One epoch of data that is not there yet comes out as one step.
  const std::string total = cat(", and ", duration(std::min(time.seconds() * steps, 1e15)), " for ", steps, " steps");
  std::cout << "Time, calculated: " << fixed(time.seconds(), 2) << " s a step" << (steps > 1 ? total : "")
            << ". That assumes " << std::setprecision(3) << machines.flops / 1e12 << " TFLOP/s a rank, "
            << machines.processor << ".\n";
  if (machines.ranks == 1) return;
  std::cout << "Of that, " << fixed(time.waiting, 2) << " s is communication that cannot hide, with links of "
            << in_bytes(machines.link) << "/s within a host";
  if (machines.hosts > 1) {
    std::cout << " and " << cat(machines.network * 8 / 1e9) << " Gb/s between hosts.\nEach of the " << machines.hosts
              << " hosts sends " << in_bytes(host_bytes(settings, machines.ranks, machines.spread())) << " in a step";
  }
  std::cout << ".\n";
}

// What one would want to know before renting machines, for the chosen stage.
void print_outlook(const Settings& settings, const Machines& machines, bool batch_is_fixed) {
  const i64 ranks = machines.ranks;
  const Plan plan = make_plan(settings, ranks);
  std::cout << "\nA checkpoint takes " << in_bytes(12.0 * plan.trained_parameters) << ".\n";
  if (plan.bytes.attention_scratch > 0) {
    std::cout << "cuDNN's scratch is "
              << (settings.device.card.capability == 0 ? "the most that any kind of card" : "what this card")
              << " takes.\n";
  }
  print_time(settings, machines);
  if (const std::string idle = idle_ranks(settings, ranks); !idle.empty()) std::cout << "Warning: " << idle << "\n";

  const Budget budget = machines.budget(settings);
  if (const i64 B = largest_micro_batch(settings, ranks, budget.bytes, batch_is_fixed); B > 0) {
    std::cout << "The largest micro-batch that fits in " << in_bytes(machines.memory) << " a rank"
              << (batch_is_fixed ? " and divides the batch" : "") << " is --micro-batch " << B << ".\n";
  }
  const std::string problem = diagnose(settings, ranks, budget);
  std::cout << "\nStage " << settings.sharding.stage
            << (problem.empty() ? cat(" fits in ", machines.memory_source, ".") : " does not fit: " + problem) << "\n";
}

void print_command(const CommandLine& line, const Recommendation& best, const Settings& settings, i64 ranks) {
  Arguments arguments = line.arguments;
  arguments.erase("shard-ranks");
  if (settings.device.is_gpu()) arguments.erase("memory-limit");  // In a plan it describes the card.
  for (const auto& [name, value] : best.flags) arguments[name] = value;
  std::string bits;
  for (const std::string& flag : best.change_bits)
    bits += (bits.empty() ? "" : flag == best.change_bits.back() ? " and " : ", ") + flag;
  std::string verdict =
      bits.empty() ? "It has the bits of the flags that you gave" : "Of its flags, " + bits + " will change the bits";
  if (settings.sharding.reduce == Reduce::native)
    verdict = "With --reduce native, any change of layout changes the bits";
  std::cout << "\nThe fastest layout that fits is calculated at " << fixed(best.seconds, 2) << " s for a step of "
            << with_commas(best.tokens) << " tokens. " << verdict << ":\n  " << whole_command(line, arguments, ranks)
            << "\n";
}

void make_and_print(Group& world, const CommandLine& line) {
  Run run = resolve(world, line, line.settings.output.folder);
  Settings& settings = run.settings;
  world.on_leader([&] {
    const Machines machines(settings, run.placement, world.size());
    const i64 ranks = machines.ranks;
    check_replicas(settings, ranks);
    if (i64& S = settings.sharding.shard_ranks; S == unset) {
      const auto budget = [&](const TrainingConfig& config) { return machines.budget(config).bytes; };
      S = choose_shard_ranks(settings, ranks, machines.spread().in_common, budget);
    }
    // Rank 0 has as much to save as any.
    const i64 copy_bytes =
        settings.saves_in_background(run.past.step()) ? state_copy_bytes(make_layout(settings, ranks), 0) : 0;
    if (settings.json) return print_json(run, line, machines, copy_bytes);
    print_table(settings, ranks, copy_bytes);
    print_outlook(settings, machines, line.arguments.contains("batch-tokens") || run.past.resumed);
    if (const auto best = recommend(run, line, machines)) print_command(line, *best, settings, ranks);
  });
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
