// Where a run starts. With --resume that is its own newest checkpoint, and with --resume-from another run's. Otherwise
// it is what --model names: a size, a Hugging Face folder, a checkpoint, or another run, of which the newest checkpoint
// counts.
#include "src/start/origin.h"

#include "src/data/vocabulary.h"
#include "src/model/lora.h"
#include "src/store/export_folder.h"
#include "src/store/same_files.h"
#include "src/store/shelf.h"

namespace {

// Gives the settings a model's own sizes. Flags such as --width override those of a new model, but not of one that has
// weights.
void adopt_model(Settings& settings, const ModelConfig& own, bool has_weights) {
  Settings given = settings;
  settings.model = own;
  const std::vector<Flag> wanted = flags_of(given), actual = flags_of(settings);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i].role != Role::shape || wanted[i].text().empty() || wanted[i].text() == actual[i].text()) continue;
    if (has_weights && !actual[i].text().empty()) {
      throw Error("--", wanted[i].name, " ", wanted[i].text(), " cannot apply to the weights in ", settings.model_name,
                  ", which have ", actual[i].text(), ". Leave it out.");
    }
    actual[i].field.set(wanted[i].text());
  }
}

// A plan needs only a model's config.json, so it can be made before the weights are fetched.
void adopt_config(Settings& settings, const fs::path& folder) {
  const fs::path path = folder / "config.json";
  use_json(path, read_file(path, most_json_bytes), [&](const Json& json) {
    adopt_model(settings, read_config(path, json), true);
    if (holds_vocabulary(folder)) settings.tokenizer = fs::canonical(folder);
    if (json.value(byte_level_key, false)) settings.tokenizer = byte_tokenizer;
  });
}

// A run may export into its own folder, and then train on.
void refuse_if_ambiguous(const fs::path& folder) {
  const std::vector<i64> steps = list_checkpoints(folder);
  if (steps.empty()) return;
  const std::optional<Checkpoint> newest = glance_at(folder, steps[0]);
  if (newest && is_export_of(folder, newest->source(State::master))) return;
  throw Error("--model ", folder.string(), " is ambiguous: it holds both an export and a run whose newest checkpoint ",
              "has other weights. For that checkpoint, use --model ", shell_word(checkpoint_folder(folder, steps[0])),
              ". For the export, copy its files to a folder of their own, and name that.");
}

[[noreturn]] void refuse_model(const std::string& model) {
  const std::string convert = cat("run: scripts/convert.py ", shell_word(model), " FOLDER");
  if (is_there(model + "/.")) throw Error("--model ", model, " has neither a config.json nor a checkpoint in it.");
  if (is_there(model)) {
    throw Error("--model ", model, " is a file. Name the folder of a Hugging Face model or a checkpoint. For an llm.c ",
                "model file, first ", convert);
  }
  throw Error("--model ", model, " is neither a folder nor a size (tiny, d6, d12, d24 ... d84, gpt3:c384 ... ",
              "gpt3:c12288, llama:tiny, llama:135m, llama:1b, llama:8b, llama:13b, llama:70b). To fetch a model ",
              "of that name, ", convert);
}

}  // namespace

std::optional<Checkpoint> open_checkpoint_or_run(Group& world, const fs::path& path, Notices& notices) {
  const std::string kind = world.ask_leader([&] {
    if (is_there(path / "manifest.json") || is_there(path / "rank_00000.safetensors")) return "checkpoint";
    return is_there(checkpoints_of(path)) ? "run" : "";
  });
  std::vector<fs::path> damaged;
  if (kind == "run") return find_checkpoint(world, path, damaged, notices);
  return kind.empty() ? std::nullopt : std::optional(open_checkpoint(world, path));
}

Origin::Origin(Group& world, const CommandLine& line, Settings& settings, Notices& notices)
    : arguments(line.arguments) {
  const fs::path out = settings.output.folder;
  record = parse_run_record(out, world.ask_leader([&] {
    RunRecord found = settings.resume ? read_run_record(out) : RunRecord{};
    if (found.name.empty()) found.name = draw_run_name();
    return to_text(found);
  }));
  if (!resume(world, settings, notices)) {
    if (const std::optional<ModelConfig> named = named_model(settings.model_name)) {
      adopt_model(settings, *named, false);
    } else {
      open_model(world, settings, notices);
    }
  }
  settle_lora(world, settings, notices);
  if (!resumed)
    settings.holds_out = record.holds_out.value_or(settings.data.val.empty() && settings.output.val_every > 0);
  if (standing.health == Health::diverged && (!resumed || branched))
    notices.push_back("The weights that this run starts from had diverged.");
}

void Origin::use(Group& world, Checkpoint found) {
  const Manifest& manifest = found.manifest;
  world.agree([&] {
    saved = restore_settings(found.folder / "manifest.json", manifest.settings);
    found.require_cover(make_layout(saved, 1));
    // The checkpoint's own copy takes the place of the folder that the tokenizer first came from.
    if (manifest.standing && saved.tokenizer != byte_tokenizer)
      saved.tokenizer = holds_vocabulary(found.tokenizer_folder()) ? fs::canonical(found.tokenizer_folder()) : "";
  });
  standing = manifest.standing.value_or(
      Standing{.run = "", .step = manifest.step, .finished = manifest.step >= saved.optimizer.steps});
  checkpoint = std::move(found);
  has_weights = true;
}

// A run that ended before its first save starts again, with the flags that it had. Those given now go on top of them.
void Origin::recall(Group& world, Settings& settings, Notices& notices) {
  std::string recalled;
  for (const Flag& flag : flags_of(settings)) {
    const auto earlier = record.arguments.find(flag.name);
    if (earlier == record.arguments.end() || !arguments.insert(*earlier).second || earlier->second == "false") continue;
    recalled += cat(" --", flag.name, flag.field.hint.empty() ? "" : " " + shell_word(earlier->second));
  }
  const std::string out = settings.output.folder;
  world.agree([&] { apply_arguments(arguments, settings); });
  settings.output.folder = out;
  notices.push_back(cat(out, " has no checkpoint yet, so the run starts afresh",
                        recalled.empty() ? "." : ", with these of its earlier flags:", recalled));
}

// The saved settings take the place of the defaults, and the command line goes on top of them.
// Returns true if that has settled the model too.
bool Origin::resume(Group& world, Settings& settings, Notices& notices) {
  const std::string out = settings.output.folder;
  std::optional<Checkpoint> found = settings.resume ? find_checkpoint(world, out, damaged, notices) : std::nullopt;
  if (!found && settings.resume) recall(world, settings, notices);
  const std::string model = settings.model_name, source = settings.resume_from;
  if (!found && !source.empty()) {
    found = open_checkpoint_or_run(world, source, notices);
    if (!found)
      throw agreed(
          Error("--resume-from ", source, " is no checkpoint. Name one such as RUN/checkpoints/step_00000100."));
    branched = true;
  }
  if (!found) return false;
  notices.push_back(cat("Resuming from ", found->folder.string(), "."));
  use(world, *found);
  resumed = true;
  if (!branched && !found->manifest.standing) standing.run = record.name;

  settings = saved;
  const bool names_model = arguments.contains("model") && model != saved.model_name;
  const bool names_size = names_model && named_model(model);
  if (names_size) settings.model = {};  // Another size is worked out anew, and compared with the saved one later.
  apply_arguments(arguments, settings);
  settings.output.folder = out;
  if (names_model && !names_size) {
    if (is_there(model) && fs::canonical(model) != saved.model_name)
      notices.push_back(cat("--model ", model, " is not read: the weights come from the checkpoint."));
    settings.model_name = saved.model_name;
  }
  return !names_size;
}

void Origin::open_model(Group& world, Settings& settings, Notices& notices) {
  const fs::path path = settings.model_name;
  const std::string kind = world.ask_leader([&] {
    if (is_there(path / "config.json")) return "model";
    return is_there(path / "adapter_config.json") ? "adapter" : "";  // Pretrained says why that is not enough.
  });
  if (kind.empty()) {
    const std::optional<Checkpoint> found = open_checkpoint_or_run(world, path, notices);
    if (!found) world.on_leader([&] { refuse_model(settings.model_name); });
    use(world, *found);
  } else if (!settings.plan) {
    world.on_leader([&] { refuse_if_ambiguous(path); });
  }

  has_weights = true;
  world.agree([&] {
    if (checkpoint) {
      adopt_model(settings, saved.model, true);
      settings.tokenizer = saved.tokenizer;
    } else if (settings.plan && kind == "model") {
      adopt_config(settings, path);
    } else {
      pretrained.emplace(path);
      adopt_model(settings, pretrained->config, true);
      settings.tokenizer = pretrained->tokenizer;
      if (const auto exported = read_export_record(try_json(settings.model.source))) standing = exported->standing;
    }
    settings.chat_folder = saved.chat_folder;
    settings.model_name = fs::canonical(path);
  });
  if (pretrained) require_same_files(world, path, pretrained->files);
}

void Origin::load_checkpoint(Fsdp& fsdp) const {
  for (const auto& [state, suffix] : saved_states) {
    if (resumed || state == State::master) load_state(fsdp, state, checkpoint->source(state));
  }
}

void Origin::load(Fsdp& fsdp, int threads) const {
  fsdp.comm.host().agree([&] {
    if (fsdp.layout.units[root_unit].frozen) {
      load_with_lora(fsdp, threads);
    } else if (checkpoint) {
      load_checkpoint(fsdp);
    } else if (pretrained) {
      load_state(fsdp, State::master, [&](const Piece& piece, auto values) { pretrained->read(piece, values); });
    } else {
      load_state(fsdp, State::master, random_weights(fsdp.seed, threads));
    }
  });
}
