// The values of all flags. src/setup decides them, once, and nothing changes them afterwards.
#pragma once

#include "src/config/config.h"

// The machines that --plan is for.
struct PlanConfig {
  i64 ranks = unset, hosts = unset;
  std::string card;
  double network = 400e9;  // Bits a second, for each host.
};

struct Settings : TrainingConfig {
  std::string model_name = "tiny";
  std::string adapter, moved_base, base_name;
  SamplingConfig sampling;
  OutputConfig output;
  std::string resume_from;
  PlanConfig planned;
  i64 stop_after = unset;
  double timeout = 600;
  bool resume = false, plan = false, json = false, trust_data = false, pause_to_save = false;

  i64 last_step() const { return stop_after == unset ? optimizer.steps : std::min(stop_after, optimizer.steps); }
  // A job's last save is never in the background, so a job that starts at `step` may have no background save.
  bool saves_in_background(i64 step) const {
    const auto comes_due = [&](i64 every) { return every > 0 && (last_step() - 1) / every > step / every; };
    return !pause_to_save && std::ranges::any_of(output.save_intervals(), comes_due);
  }
  Type export_type() const { return output.export_type == ExportType::bf16 ? Type::bf16 : Type::f32; }
};
