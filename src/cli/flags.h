// The flags, described once. The command line, --help, the settings in checkpoints and metrics, and the
// check that all ranks were started alike all come from this table.
#pragma once

#include "src/store/hugging_face.h"

constexpr const char* train_gpt_version = "0.1.0";

// Where the frozen model of a LoRA run comes from: a folder, whose weights have a fingerprint, or else a seed.
struct Base {
  std::string folder, fingerprint;
  i64 seed = 0;
};

// All that a run is told. The folders below src/cli see only parts of it.
struct Settings : TrainingConfig {
  std::string model_name = "tiny";
  // This is no flag. It is "bytes", a folder that holds a vocabulary, or empty if none is known.
  std::string tokenizer;
  std::string chat_folder;  // Nor is this. It is where data/prepare.py left the conversations' template.
  // Nor are these two. They say whether the last tenth of a text is kept from training, which is fixed when a run
  // starts, and what the loader adds to the number of each sequence.
  bool holds_out = false;
  i64 sequence_shift = 0;
  std::string adapter, moved_base, base_name;
  Base base;  // This is no flag either.
  SamplingConfig sampling;
  OutputConfig output;
  std::string resume_from;
  i64 stop_after = unset, plan_ranks = unset;
  double timeout = 600;
  bool resume = false, plan = false, json = false, trust_data = false, pause_to_save = false;

  i64 last_step() const { return stop_after == unset ? optimizer.steps : std::min(stop_after, optimizer.steps); }
  // The last save of a job is never in the background, so a job that starts at `step` may have none that is.
  bool saves_in_background(i64 step) const {
    const auto comes_due = [&](i64 every) { return every > 0 && (last_step() - 1) / every > step / every; };
    return !pause_to_save && (comes_due(output.checkpoint_every) || comes_due(output.keep_every));
  }
  Type export_type() const { return output.export_type == ExportType::bf16 ? Type::bf16 : Type::f32; }
};

// What --resume does with a flag's saved value.
enum class Role {
  shape,     // Restores it, and refuses a change.
  training,  // Restores it, and announces a change.
  output,    // Restores it.
  launch,    // Nothing: it is not saved.
};

struct Field {
  std::string hint;  // For --help. Empty for a switch.
  std::function<Json()> get;
  std::function<void(const std::string&)> set;  // Throws with the end of a sentence, such as "must be ...".
};

struct Flag {
  std::string name, letter;
  Role role;
  Field field;
  std::string help;
  std::string group = {};

  // The value as JSON and as it would be typed. One that is unset or empty is null, and "".
  Json value() const;
  std::string text() const;
};

// The flags read and write `settings`.
std::vector<Flag> flags_of(Settings& settings);

// Values as typed, by flag name.
using Arguments = std::map<std::string, std::string>;
void apply_arguments(const Arguments& arguments, Settings& settings);

// Settings as JSON, keyed by the flags' names with _ for -. Checkpoints leave out the flags of Role::launch.
Json to_json(Settings settings, bool with_launch = true);
// Each flag's role, under the same keys.
Json roles_as_json();

// The other way. Every value passes the same checks as on the command line. One that is absent keeps its default, so
// that a later version can add flags. `file` is for messages.
Settings restore_settings(const fs::path& file, const Json& saved);

// Two parts of that: the flags that a resume restores, and Settings::holds_out.
Arguments arguments_in(const Json& saved);
bool holds_out_in(const Json& saved);
