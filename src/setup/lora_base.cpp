#include "src/setup/lora_base.h"

#include "src/hf/hugging_face.h"

namespace {

fs::path held_base_of(const fs::path& run_folder, const BaseReference& base) {
  return run_folder / ("base_" + base.fingerprint);
}

// What a config says about the arithmetic, without the keys that only travel along.
Json arithmetic_of(ModelConfig model) {
  model.source.clear();
  return write_config(model);
}

Weights reopen_base(Group& world, const Weights& adapters, const std::string& path, Messages& messages) {
  try {
    Weights base = open_weights(world, path, {.flag = "the folder"}, messages);
    if (base.settings.lora.is_on()) throw agreed(Error("it holds only adapters too."));
    if (arithmetic_of(base.settings.model) != arithmetic_of(adapters.settings.model))
      throw agreed(Error("its config has changed, or is another model's."));
    if (fingerprint_of(world, base) != adapters.found.base.fingerprint)
      throw agreed(Error("its weights have changed, or are another model's."));
    base.found.base = {base.name, adapters.found.base.fingerprint};
    return base;
  } catch (const Error& error) {
    if (!error.agreed) throw;
    throw agreed(Error(adapters.name, " holds only adapters, and ", path, " is not their base: ", error.what(),
                       " Nothing was changed. Put the base back, or name its new place with --base FOLDER."));
  }
}

// The folder gets its name only once it is whole.
void link_or_copy(const Weights& base, const fs::path& folder) {
  const fs::path partial = cat(folder.string(), ".tmp"), tokenizer = base.checkpoint ? "tokenizer" : ".";
  std::vector<fs::path> names;
  for (const char* name : tokenizer_file_names) {
    if (is_there(base.name / tokenizer / name)) names.push_back(tokenizer / name);
  }
  for (const fs::path& file : base.files) names.push_back(file.filename());

  remove_folder(partial);
  for (const fs::path& name : names) {
    const fs::path from = base.name / name, to = partial / name;
    make_folder(to.parent_path());
    std::error_code failed;
    fs::create_hard_link(from, to, failed);
    if (failed && fs::copy_file(from, to, failed)) File(to, File::Mode::read).sync();
    if (!failed) continue;
    remove_folder(partial);
    throw Error("cannot copy the base's ", from.string(), " into ", folder.string(), ": ", failed.message(), ".");
  }
  sync_folder(partial);
  remove_folder(folder);
  rename_durably(partial, folder);
}

}  // namespace

Weights open_base(Group& world, const Run& run, Messages& messages) {
  Weights base;
  if (run.model.settings.lora.is_on()) {
    BaseReference& place = base.found.base = run.model.found.base;
    if (place.folder.empty()) return base;
    place.folder = world.ask_leader([&] {
      const std::string held = held_base_of(run.model.checkpoint->run_folder(), place),
                        &named = run.settings.moved_base;
      return !named.empty() ? named : is_there(held) ? held : place.folder;
    });
    return run.settings.plan ? base : reopen_base(world, run.model, place.folder, messages);
  }
  if (!run.model.is_folder()) {
    base.found.base.seed = run.settings.seed;
    messages.push_back(
        "The frozen base has random weights. To adapt a pretrained model, name its folder with --model.");
    return base;
  }

  base = run.model;
  if (!run.settings.plan) base.found.base = {base.name, fingerprint_of(world, base)};
  if (!base.is_ours)
    messages.push_back(cat("Checkpoints will hold only the adapters, so keep their base, ", base.name, "."));
  // An adapter can be of use on a relative of its base, so this is no error.
  if (const std::string& its = run.initial.found.base.fingerprint; !its.empty() && its != base.found.base.fingerprint) {
    messages.push_back(cat("WARNING: the adapter in ", run.initial.name,
                           " was trained over other weights than those in ", base.name,
                           ". Its adapter_config.json names its own base."));
  }
  return base;
}

Weights hold_base(const Run& run, Messages& messages) {
  const OutputConfig& output = run.settings.output;
  const bool is_needed_later = run.settings.optimizer.steps > 0 || output.saves() || !output.export_adapter_to.empty();
  const fs::path folder = held_base_of(fs::canonical(output.folder), run.found.base);
  if (!run.base.is_ours || !is_needed_later || is_same_place(run.base.name, folder)) return run.base;
  try {
    link_or_copy(run.base, folder);
  } catch (const Error& error) {
    if (!run.past.continues()) throw;
    messages.push_back(cat("WARNING: ", error.what(), " The run still depends on ", run.base.name, "."));
    return run.base;
  }

  Weights held = run.base;
  held.name = folder;
  if (held.checkpoint) {
    held.read = Checkpoint{folder, held.checkpoint->manifest}.source(State::master);
    return held;
  }
  const auto model = std::make_shared<Pretrained>(folder);
  // An export's config has the checksums of its files, and was linked last.
  if (model->config.source != held.settings.model.source)
    throw Error(run.base.name, " was replaced while it was read.");
  held.read = [model](const Piece& piece, std::span<float> values) { model->read(piece, values); };
  return held;
}
