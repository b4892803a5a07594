// The part of a run's origin that only LoRA has. The frozen base is what --model names, and the adapters are new or
// come from --adapter. A checkpoint of such a run holds only the adapters, and says where its base was.
#include "src/model/lora.h"
#include "src/start/origin.h"
#include "src/store/same_files.h"

namespace {

// Puts --lora-modules into the one form that the settings keep, so that another order or spacing is no change.
void settle_modules(Settings& settings) {
  std::string& given = settings.lora.modules;
  if (given.empty()) return;
  std::string words = given;
  std::ranges::replace(words, ',', ' ');
  std::istringstream entries(words);
  const std::vector<std::string> modules = module_names(settings.model);
  std::string list;
  for (std::string entry; entries >> entry; list += entry + ",") {
    if (std::ranges::any_of(modules, [&](const std::string& module) { return is_adapted(module, entry); })) continue;
    const Json all = exported_adapter_config(settings.model, {}, "")["target_modules"];
    throw Error("--lora-modules: the model's blocks have no module named ", entry, ". They have ", to_text(all),
                ". Leave the flag out to adapt them all.");
  }
  if (list.empty()) throw Error("--lora-modules names no module. Leave it out to adapt them all.");
  given = list_modules(settings.model, [&](const std::string& module) { return is_adapted(module, list); });
}

// Adapters that exist already bring their own rank, alpha and modules.
void adopt_lora(Settings& settings, const LoraConfig& own, const Arguments& arguments, const std::string& folder) {
  Settings given = settings;
  settings.lora = own;
  const std::vector<Flag> wanted = flags_of(given), actual = flags_of(settings);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (!arguments.contains(wanted[i].name) || wanted[i].text() == actual[i].text()) continue;
    throw Error("--", wanted[i].name, " ", arguments.at(wanted[i].name), " cannot apply to the adapters in ", folder,
                ", which have ", actual[i].text().empty() ? "all" : actual[i].text(), ". Leave it out.");
  }
}

void refuse_lone_flags(const Settings& settings) {
  const auto refuse_if = [](bool is_given, const char* flag) {
    if (is_given) throw Error(flag, " is for a run with LoRA. Add --lora-rank 16, or leave it out.");
  };
  refuse_if(settings.lora.alpha != LoraConfig{}.alpha, "--lora-alpha");
  refuse_if(!settings.lora.modules.empty(), "--lora-modules");
  refuse_if(!settings.output.export_adapter_to.empty(), "--export-adapter");
}

// What a config says about the arithmetic, without the keys that only travel along.
Json arithmetic_of(ModelConfig model) {
  model.source.clear();
  return write_config(model);
}

// It is of the values, so it does not depend on how they are stored, nor on the number of ranks that share the reading.
std::string fingerprint_of(Group& world, const ModelConfig& model, const Source& weights) {
  const Layout layout = make_layout(model, world.size());
  u64 mine = 0, sum = 0;
  world.agree([&] {
    for (const Piece& piece : layout.pieces(world.rank())) {
      std::vector<float> values(piece.count);
      weights(piece, values);
      mine += hash_piece(piece, State::master, values);
    }
  });
  for (const u64 part : world.collect(mine)) sum += part;
  return hex(sum);
}

}  // namespace

void Origin::settle_lora(Group& world, Settings& settings, Notices& notices) {
  const bool has_adapters = checkpoint && saved.lora.is_on();
  world.agree([&] {
    settle_modules(settings);
    if (resumed || has_adapters) {
      // A resume may repeat the run's whole command, even after the first adapter has gone.
      const bool is_repeated = resumed && !saved.adapter.empty() &&
                               (!is_there(settings.adapter) || is_same_place(settings.adapter, saved.adapter));
      if (!settings.adapter.empty() && !is_repeated)
        throw Error("--adapter cannot apply: the run's weights come from ", checkpoint->folder.string(),
                    ". Leave it out.");
      if (!resumed) adopt_lora(settings, saved.lora, arguments, checkpoint->folder);
      if (resumed) settings.adapter = saved.adapter;
    } else if (!settings.adapter.empty()) {
      adopt_lora(settings, adapter.emplace(settings.adapter, settings.model).config, arguments, settings.adapter);
      settings.adapter = fs::canonical(settings.adapter);
    }
    if (!settings.lora.is_on()) refuse_lone_flags(settings);
    const bool starts_afresh = settings.resume && !resumed;  // The same command will serve once there is a checkpoint.
    if (!settings.moved_base.empty() && saved.base.folder.empty() && !starts_afresh)
      throw Error("--base names the frozen model of a LoRA checkpoint, once that has moved. Here, use --model.");
  });
  if (adapter) require_same_files(world, settings.adapter, adapter->files);

  if (has_adapters) {
    settings.base = saved.base;
    if (settings.base_name.empty()) settings.base_name = saved.base_name;
    if (!settings.base.folder.empty() && !settings.plan) reopen_base(world, settings, notices);
  } else if (settings.lora.is_on() && !resumed && !settings.plan) {
    begin_with_base(world, settings, notices);
  }
  base_seed_ = settings.base.seed;
}

void Origin::begin_with_base(Group& world, Settings& settings, Notices& notices) {
  if (!has_weights) {
    settings.base.seed = settings.seed;
    notices.push_back("The frozen base has random weights. To adapt a pretrained model, name its folder with --model.");
    return;
  }
  base_checkpoint_ = checkpoint;
  settings.base.folder = checkpoint ? fs::canonical(checkpoint->folder).string() : settings.model_name;
  settings.base.fingerprint = fingerprint_of(world, settings.model, base_weights(1));
  notices.push_back(cat("Checkpoints will hold only the adapters, so keep their base, ", settings.base.folder, "."));
}

// This comes before anything is written, so a refusal leaves the run as it was.
void Origin::reopen_base(Group& world, Settings& settings, Notices& notices) {
  const fs::path path = settings.moved_base.empty() ? settings.base.folder : settings.moved_base;
  const auto refuse = [&](const std::string& reason) {
    throw agreed(Error(checkpoint->folder.string(), " holds only adapters, and ", path.string(), " is not their base: ",
                       reason, " Nothing was changed. Put the base back, or name its new place with --base FOLDER."));
  };
  ModelConfig model;
  std::string fingerprint;
  try {
    if (!world.ask_leader([&] { return is_there(path / "config.json") ? "model" : ""; }).empty()) {
      world.agree([&] { model = pretrained.emplace(path).config; });
      require_same_files(world, path, pretrained->files);
    } else {
      base_checkpoint_ = open_checkpoint_or_run(world, path, notices);
      world.agree([&] {
        if (!base_checkpoint_) throw Error(is_there(path) ? "it holds no model." : "it is missing.");
        model = restore_settings(path / "manifest.json", base_checkpoint_->manifest.settings).model;
        base_checkpoint_->require_cover(make_layout(model, 1));
      });
    }
    fingerprint = fingerprint_of(world, model, base_weights(1));
  } catch (const Error& error) {
    if (!error.agreed) throw;
    refuse(error.what());
  }
  if (arithmetic_of(model) != arithmetic_of(saved.model)) refuse("its config has changed, or is another model's.");
  if (fingerprint != settings.base.fingerprint) refuse("its weights have changed, or are another model's.");
  world.agree([&] { settings.base.folder = fs::canonical(base_checkpoint_ ? base_checkpoint_->folder : path); });
}

Source Origin::base_weights(int threads) const {
  if (base_checkpoint_) return base_checkpoint_->source(State::master);
  if (pretrained) return [this](const Piece& piece, std::span<float> values) { pretrained->read(piece, values); };
  return random_weights(base_seed_, threads);
}

void Origin::load_with_lora(Fsdp& fsdp, int threads) const {
  load_state(fsdp, State::master, base_weights(threads), true);
  if (saved.lora.is_on()) {
    load_checkpoint(fsdp);
  } else if (adapter) {
    load_state(fsdp, State::master, [&](const Piece& piece, auto values) { adapter->read(piece, values); });
  } else {
    load_state(fsdp, State::master, random_weights(fsdp.seed, threads));
  }
}
