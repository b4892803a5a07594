// Settings come in layers, each on top of the one before:
//
//   the defaults
//   what the weights record: their shape, or on a resume all of the run's settings
//   the flags that were given
//   for whatever is still unset, a default that follows from the device, the data or the model
#include "src/setup/run.h"

#include "src/plan/budget.h"
#include "src/plan/plan.h"
#include "src/plan/shard_ranks.h"
#include "src/setup/data_checks.h"
#include "src/setup/defaults.h"
#include "src/setup/lora_base.h"
#include "src/setup/lora_flags.h"
#include "src/setup/mixture_file.h"
#include "src/setup/tokenizer.h"
#include "src/setup/tokenizer_source.h"

namespace {

// The flags, on top of what the model and an adapter record.
Settings merge_settings(const Past& past, const Weights& model, const Weights& adapter, Messages& messages) {
  Settings recorded = past.resumed ? model.settings : Settings{};
  recorded.model = model.settings.model;
  recorded.lora = (adapter.is_folder() ? adapter : model).settings.lora;
  if (model.settings.lora.is_on()) recorded.base_name = model.settings.base_name;

  Settings settings = with_arguments(recorded, past.asked);
  if (past.resumed) settings.model_name = recorded.model_name;
  if (!past.resumed && !model.is_size()) settings.model_name = fs::canonical(settings.model_name);
  settings.adapter = past.resumed ? recorded.adapter : adapter.name;
  settings.lora = normalized_lora(settings);

  // A size can be overridden, and a model without adapters can be given any. Everything else about a shape is fixed.
  if (model.is_size()) recorded.model = settings.model;
  if (!past.resumed && !recorded.lora.is_on()) recorded.lora = settings.lora;
  if (past.resumed) check_model_flag_on_resume(model, past.asked, messages);
  check_lora_flags(settings, model, past);
  require_same_shape(recorded, settings, model.name + (adapter.is_folder() ? " and " + adapter.name : ""));
  return settings;
}

// A constant schedule warms up only if --warmup was typed, for this job or an earlier one. Older releases ignored that
// flag, so repeating the command of a run that they began must not turn it on.
bool has_warmup(const OptimizerConfig& optimizer, const Findings& found, const Past& past) {
  if (optimizer.schedule != Schedule::constant) return true;
  if (past.asked.contains("warmup")) return !found.began_in_older_release || optimizer.warmup != found.unused_warmup;
  return past.resumed && past.resumed->settings.optimizer.schedule == Schedule::constant && optimizer.warmup > 0;
}

// Adapters are no better than their base, unless they were trained over just that one.
Status status_of_adapters(const Weights& adapter, const Weights& model, const BaseReference& base) {
  if (!adapter.is_folder()) return model.status;
  Status status = adapter.status;
  if (!base.fingerprint.empty() && adapter.found.base.fingerprint == base.fingerprint) return status;
  status.finished = status.finished && model.status.finished;
  status.health = std::max(status.health, model.status.health);
  return status;
}

// Settles how much of each set is scored.
void plan_validation(Run& run, bool is_leader) {
  const Settings& settings = run.settings;
  if (settings.output.val_every == 0 || !run.data.is_open) return;
  const bool is_unseen = check_val_is_unseen(run, is_leader, run.messages);
  if (run.data.train.is_text() && settings.data.val.empty() && !run.found.holds_out)
    run.messages.push_back("There will be no validation: this run trains on all of its text. Give it --val-data.");
  for (ScoredSet& set : run.data.val) {
    if (is_unseen || set.is_watched()) set.batches = count_batches(set, run, run.messages);
  }
  const std::string& val = settings.data.val;
  note_unscored_sources(val.empty() ? run.data.sources : read_mixture(val), run.data.val, run.messages);
}

// All ranks must choose alike, so the one with the least memory decides what fits.
void settle_shard_ranks(Group& world, Settings& settings, const Placement& placement) {
  const i64 ranks = world.size();
  const auto budget = [&](const TrainingConfig& config) {
    return std::ranges::min(world.collect(expected_budget(placement, config, ranks)));
  };
  world.agree([&] { check_replicas(settings, ranks); });
  if (settings.sharding.shard_ranks == unset)
    settings.sharding.shard_ranks = choose_shard_ranks(settings, ranks, placement.ranks_on_every_host, budget);
}

// Ranks that scored other data would disagree on a loss, or on how many passes there are.
std::string fingerprint_of_data(const Run& run) {
  std::string all = run.data.fingerprint.main + run.data.fingerprint.samples + run.scored_on;
  for (const ScoredSet& set : run.data.val) all += set.is_watched() ? set.corpus.fingerprint() : "";
  return all;
}

}  // namespace

Run resolve(Group& world, const CommandLine& line, const fs::path& out) {
  Run run;
  Settings& settings = run.settings;
  Findings& found = run.found;
  Messages& messages = run.messages = line.messages;
  const Past& past = run.past = find_past(world, line, out, messages);

  // The weights, and the flags on top of what those record.
  Settings asked;
  world.agree([&] { asked = with_arguments({}, past.asked); });
  run.model =
      past.resumed ? *past.resumed : open_weights(world, asked.model_name, {.config_is_enough = asked.plan}, messages);
  Weights adapter;
  if (!asked.adapter.empty() && !past.resumed && !run.model.settings.lora.is_on()) {
    const Settings& own = run.model.settings;
    const ModelConfig adapted = run.model.is_folder() ? own.model : with_arguments(own, past.asked).model;
    adapter = open_weights(world, asked.adapter, {.flag = "--adapter", .adapted = &adapted}, messages);
  }
  world.agree([&] { settings = merge_settings(past, run.model, adapter, messages); });
  settings.output.folder = out;
  found = past.resumed ? run.model.found : Findings{};
  found.tokenizer = run.model.found.tokenizer;
  found.chat_folder = run.model.found.chat_folder;

  const bool adds_adapters = settings.lora.is_on() && !run.model.settings.lora.is_on();
  run.initial = adds_adapters ? adapter : run.model;
  if (settings.lora.is_on()) run.base = open_base(world, run, messages);
  found.base = run.base.found.base;
  if (adds_adapters) run.initial.status = status_of_adapters(adapter, run.model, found.base);
  if (run.initial.status.health == Health::diverged && !past.continues())
    messages.push_back("The weights that this run starts from had diverged.");

  // The device: a GPU for each rank, or a share of the cores.
  const bool names_card = !settings.planned.card.empty();
  if (names_card) settings.device.kind = DeviceKind::cuda;
  run.placement = place_ranks(world, settings.device, settings.plan);
  if (names_card) settings.device.card = {};  // A card that is here says nothing about the one that is planned for.
  if (settings.sharding.precision == Precision::by_device)
    settings.sharding.precision = settings.device.is_gpu() ? Precision::bf16 : Precision::fp32;

  // The data, and the defaults that follow from it.
  world.agree([&] {
    if (!past.resumed)
      found.holds_out = past.record.holds_out.value_or(settings.data.val.empty() && settings.output.val_every > 0);
    // Training does not need what is only watched, so a resume goes on without it.
    if (std::string& watched = settings.data.watched;
        !past.asked.contains("watch-data") && !watched.empty() && files_matching(watched).empty()) {
      messages.push_back(cat("--watch-data ", std::exchange(watched, ""), " is gone, and is no longer scored."));
    }
    const Data& data = run.data = open_data(settings, found.holds_out, past, messages);
    if (data.is_open) found.tokenizer = choose_tokenizer(run.model, data, settings, messages);
    if (data.train.row_length() > 0) found.chat_folder = fs::canonical(fs::absolute(data.train.folder() / "."));
    if (settings.model.vocab == unset) settings.model.vocab = vocab_of(data.train, found.tokenizer);
    if (settings.sampling.generate == unset) settings.sampling.generate = found.tokenizer.empty() ? 0 : 64;
    check_model(settings.model, "");
    check_quantize(settings);

    settings.data = data_config_for(data, settings.data);
    if (!data.is_open) settings.data.val = run.model.settings.data.val;
    settings.data = completed_batch(settings);
    settings.optimizer = completed_schedule(settings, run.training_order().windows());
    settings.data.row_kinds = find_row_kinds(data, settings);
    const i64 warmup = settings.optimizer.warmup + (past.asked.contains("warmup") ? 0 : found.unused_warmup);
    settings.optimizer.warmup = has_warmup(settings.optimizer, found, past) ? warmup : 0;
    found.unused_warmup = warmup - settings.optimizer.warmup;
    if (!past.resumed) return;
    found.sequence_shift = sequence_shift(run.model, settings.data, past.step());
    run.data.sources = with_saved_places(data.sources, run.model, settings.data, messages);
    announce_changes(run.model.settings, settings, past.step(), messages);
  });
  if (settings.plan) return run;
  settle_shard_ranks(world, settings, run.placement);
  if (!run.data.sources.empty()) run.mixture.emplace(run.data.sources, run.sequence_after(past.step()));

  // What only a real run needs: the validation, the tokenizer's files, and checks of the tokens.
  bool data_suits_model = true;
  world.agree([&] {
    plan_validation(run, world.is_leader());
    run.scored_on = name_validation(run.data.val, settings);
    run.vocabulary.emplace(found.tokenizer, settings.model.vocab, settings.sampling.prompt);
    data_suits_model = check_tokenizers(run);
    check_tokens(run);
    const std::string idle = idle_ranks(settings, world.size());
    if (!idle.empty() && settings.optimizer.steps > 0) messages.push_back(idle);
  });
  require_same_settings(world, settings,
                        {{"the fingerprint of --train-data and --val-data", fingerprint_of_data(run)}});
  try_json(world.ask_leader([&] {
    run.tokenizer_files = choose_tokenizer_files(run, data_suits_model);
    return to_text(Json(past.continues() ? logged_validations(run, run.scored_on, past.step()) : Validations{}));
  })).get_to(run.validations);
  if (run.has_validation_loss() && !run.validations.empty() &&
      run.validations.rbegin()->second.scored_on != run.scored_on)
    messages.push_back(
        "What is validated on has changed, so the next losses cannot be compared with the earlier ones.");
  return run;
}

void load_weights(Fsdp& fsdp, const Run& run) {
  const auto values_of = [&](const Weights& weights, i64 seed) {
    return weights.read ? weights.read : random_weights(seed, run.placement.threads);
  };
  fsdp.comm.host().agree([&] {
    if (run.settings.lora.is_on()) load_state(fsdp, State::master, values_of(run.base, run.found.base.seed), true);
    load_state(fsdp, State::master, values_of(run.initial, run.settings.seed));
    if (!run.past.resumed) return;
    for (const State moment : {State::mean, State::variance})
      load_state(fsdp, moment, run.model.checkpoint->source(moment));
  });
}
