#include "src/cli/plan_report.h"

#include "src/cli/saved_settings.h"

namespace {

constexpr std::pair<const char*, i64 Bytes::*> headings[] = {{"weights", &Bytes::weights},
                                                             {"gradients", &Bytes::gradients},
                                                             {"optimizer", &Bytes::optimizer},
                                                             {"buffers", &Bytes::buffers},
                                                             {"activations", &Bytes::activations}};

}  // namespace

OrderedJson to_json(const Bytes& bytes) {
  OrderedJson json;
  for (const auto& [name, field] : headings) json[name] = bytes.*field;
  json["total"] = bytes.total();
  return json;
}

OrderedJson to_json(const Plan& plan) {
  return {{"parameters", plan.parameters},
          {"bytes_per_rank", to_json(plan.bytes)},
          {"wire_bytes_per_step",
           plan.wire_bytes < 0x1p63 ? OrderedJson(static_cast<i64>(plan.wire_bytes)) : OrderedJson(plan.wire_bytes)}};
}

std::string describe_plan(const Settings& settings, i64 ranks) {
  if (settings.json) return to_text(to_json(make_plan(settings, ranks))) + "\n";

  std::vector<Plan> plans;
  for (Settings other = settings; (other.stage = std::ssize(plans)) <= 3;) plans.push_back(make_plan(other, ranks));
  const Json named = all_settings(settings);
  std::ostringstream text;
  text << plans[0].parameters << " parameters on " << ranks << (ranks == 1 ? " rank: " : " ranks: ")
       << named["device"].get<std::string>() << ", " << named["precision"].get<std::string>() << ", "
       << named["reduce"].get<std::string>() << " reduction, micro-batches of " << settings.micro_batch << " x "
       << settings.seq_len << ", " << settings.rounds(ranks) << " a rank in a step\n\n";

  const auto row = [&](const char* name, const auto& cell) {
    text << std::left << std::setw(24) << name << std::right;
    for (i64 stage = 0; stage <= 3; ++stage) text << std::setw(12) << cell(stage);
    text << "\n";
  };
  row("for each rank", [&](i64 stage) { return cat(stage == settings.stage ? "> " : "", "stage ", stage); });
  for (const auto& heading : headings)
    row(heading.first, [&](i64 stage) { return in_bytes(plans[stage].bytes.*heading.second); });
  row("total", [&](i64 stage) { return in_bytes(plans[stage].bytes.total()); });
  row("state, bytes/parameter",
      [&](i64 stage) { return fixed(static_cast<double>(plans[stage].bytes.lasting()) / plans[stage].parameters, 2); });
  row("sent in a step", [&](i64 stage) { return in_bytes(plans[stage].wire_bytes); });

  if (settings.memory_limit != unset) {
    const std::string problem = diagnose(settings, ranks, {settings.memory_limit, "--memory-limit"});
    text << "\nStage " << settings.stage << (problem.empty() ? " fits in --memory-limit." : " does not fit: " + problem)
         << "\n";
  }
  return text.str();
}
