#include "src/cli/setup.h"

#include "src/cli/defaults.h"
#include "src/cli/same_start.h"
#include "src/data/text.h"
#include "src/data/vocabulary.h"
#include "src/store/hugging_face.h"

namespace {

// Saved paths are absolute, so that a run can be resumed from any folder.
std::string anchored(const std::string& pattern) {
  if (pattern.empty() || fs::path(pattern).is_absolute()) return pattern;
  if (is_there(pattern)) return fs::canonical(fs::absolute(pattern).parent_path()) / fs::path(pattern).filename();
  std::string here;  // Goes in front of a glob, so it must not be one.
  for (const char c : fs::current_path().string())
    here += std::string_view("*?[\\").find(c) == std::string::npos ? cat(c) : cat('\\', c);
  return here + "/" + pattern;
}

// A new model takes overrides. One that has weights cannot.
void adopt_shape(Settings& settings, const ModelShape& own, bool has_weights) {
  Settings model;
  model.shape = own;
  const std::vector<Flag> given = flags_of(settings), actual = flags_of(model);
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].role != Role::shape || actual[i].text() == cat(unset)) continue;
    if (given[i].text() == cat(unset)) given[i].field.set(actual[i].text());
    if (has_weights && given[i].text() != actual[i].text()) {
      throw Error("--", given[i].name, " ", given[i].text(), " cannot apply to the weights in ", settings.model,
                  ", which have ", actual[i].text(), ". Leave it out.");
    }
  }
}

[[noreturn]] void refuse_model(const std::string& model) {
  std::error_code unknown;
  if (fs::is_directory(model, unknown))
    throw Error("--model ", model, " has neither a config.json nor a checkpoint in it.");
  if (is_there(model)) {
    throw Error("--model ", model,
                " is a file. Name the folder of a Hugging Face model or a checkpoint. For an llm.c model file, first "
                "run: scripts/convert.py ",
                shell_word(model), " FOLDER");
  }
  throw Error("--model ", model,
              " is neither a folder nor a size (tiny, d6, d12, d24 ... d84, gpt3:c384 ... gpt3:c12288). To fetch a "
              "model of that name, run: scripts/convert.py ",
              shell_word(model), " FOLDER");
}

}  // namespace

Setup::Setup(Group& group, const CommandLine& line) : settings(line.settings) {
  if (settings.resume) resume(group, line);
  if (model_is_new_) open_model(group);
  placement = place_ranks(group, settings);
  group.agree([&] {
    open_data();
    settle_tokenizer();
    if (settings.shape.vocab == unset) settings.shape.vocab = train_data.is_text() ? 256 : 50257;
    check_shape(settings.shape, "");
    complete_batch(settings);
    complete_schedule(settings, Loader(train_data, settings, false).windows());
    if (resumed) compare_with_saved();
    if (!settings.plan) check_data(group.size());
  });
  require_same_settings(group, settings, data_fingerprint + val_data.fingerprint());
}

// The saved settings take the place of the defaults, and the command line goes on top.
void Setup::resume(Group& group, const CommandLine& line) {
  Search search = find_checkpoint(group, settings.out);
  if (!search.newest) {
    notices.push_back(cat(settings.out, " has no checkpoint yet, so the run starts afresh."));
    return;
  }
  resumed = true;
  checkpoint_ = std::move(search.newest);
  damaged = search.damaged;
  notices = search.notices;
  notices.push_back(cat("Resuming from ", checkpoint_->folder.string(), "."));

  settings = checkpoint_->manifest.settings;
  const std::string& model = line.settings.model;
  model_is_new_ = line.arguments.contains("model") && named_shape(model) && model != settings.model;
  if (model_is_new_) settings.shape = {};  // Another size is worked out anew, and then compared.
  const std::string saved_model = settings.model;
  apply_arguments(line.arguments, settings);
  if (!model_is_new_ && line.arguments.contains("model") && !named_shape(model)) {
    if (is_there(model) && fs::canonical(model) != saved_model)
      notices.push_back(cat("--model ", model, " is not read: the weights come from the checkpoint."));
    settings.model = saved_model;
  }
}

void Setup::open_model(Group& group) {
  const fs::path path = settings.model;
  if (const std::optional<ModelShape> shape = named_shape(settings.model)) return adopt_shape(settings, *shape, false);

  const std::string kind = group.ask_leader([&]() -> std::string {
    if (is_there(path / "config.json")) return "pretrained";
    if (is_there(path / "manifest.json") || is_there(path / "rank_00000.safetensors")) return "checkpoint";
    if (is_there(checkpoints_of(path)) && !list_checkpoints(path).empty()) return "run";
    refuse_model(settings.model);
  });
  pretrained_ = kind == "pretrained";
  if (kind == "checkpoint") checkpoint_ = open_checkpoint(group, path);
  if (kind == "run") {
    Search search = find_checkpoint(group, path);
    checkpoint_ = std::move(search.newest);
    notices.insert(notices.end(), search.notices.begin(), search.notices.end());
  }

  group.agree([&] {
    if (pretrained_) {
      const PretrainedModel model = inspect_pretrained(path);
      adopt_shape(settings, model.shape, true);
      settings.tokenizer = model.byte_level         ? byte_tokenizer
                           : holds_vocabulary(path) ? fs::canonical(path).string()
                                                    : "";
    } else {
      adopt_shape(settings, checkpoint_.value().manifest.settings.shape, true);
      settings.tokenizer = checkpoint_->manifest.settings.tokenizer;
    }
    settings.model = fs::canonical(path);
  });
}

void Setup::open_data() {
  train_data = Corpus("--train-data", settings.train_data);
  if (!settings.val_data.empty()) {
    val_data = Corpus("--val-data", settings.val_data);
    if (val_data.is_text() != train_data.is_text() && !(settings.train_data.empty() && settings.steps == 0)) {
      throw Error("--val-data and --train-data must be of one kind, but ", val_data.name(), " is ",
                  val_data.is_text() ? "text" : "tokens", " and ", train_data.name(), " is not.");
    }
  } else if (train_data.is_text()) {
    val_data = train_data.split_off(train_data.size() / 10);
  }
  data_fingerprint = train_data.fingerprint();
  settings.train_data = anchored(settings.train_data);
  settings.val_data = anchored(settings.val_data);
}

// A model that has weights already knows what its tokens mean. A new one learns it from the data.
void Setup::settle_tokenizer() {
  const bool has_weights = pretrained_ || checkpoint_;
  const bool is_bpe = has_weights && settings.tokenizer != byte_tokenizer &&
                      (!settings.tokenizer.empty() || settings.shape.vocab >= 50257);
  const bool trains_nothing = settings.train_data.empty() && (settings.steps == 0 || settings.plan);
  const Corpus& data = trains_nothing && !settings.val_data.empty() ? val_data : train_data;

  if (is_bpe && data.is_text()) {
    if (!trains_nothing || !settings.val_data.empty()) {
      const bool built_in = settings.train_data.empty() && !trains_nothing;
      throw Error(settings.model, " reads BPE tokens, not the bytes of ", data.name(), ". ",
                  prepare_advice(built_in ? "YOUR_TEXT" : data.name()), ", and give those to --train-data.");
    }
    val_data = {};
  } else if (data.is_text()) {
    settings.tokenizer = byte_tokenizer;
  } else if (!holds_vocabulary(settings.tokenizer) || !fs::path(settings.tokenizer).is_absolute()) {
    const fs::path beside = fs::absolute(data.folder() / ".");
    if (holds_vocabulary(beside)) settings.tokenizer = fs::canonical(beside);
  }
  if (fs::path(settings.tokenizer).is_absolute() && !holds_vocabulary(settings.tokenizer)) {
    notices.push_back(cat("The tokenizer files are gone from ", settings.tokenizer,
                          ": samples will be numbers, and an export will have none."));
  }
}

void Setup::check_data(int ranks) {
  const i64 T = settings.seq_len, G = settings.micro_batches();
  if (settings.steps > 0) {
    if (train_data.size() <= T) {
      throw Error("--train-data ", train_data.name(), " has ", train_data.size(),
                  " tokens to train on, and one sequence takes --seq-len ", T,
                  " + 1. Use more data, or a shorter --seq-len.");
    }
    train_data.check(settings.shape.vocab);
    if (G % ranks != 0) {
      notices.push_back(cat("A step has ", G, " micro-batches, so ", ranks - G % ranks, " of ", ranks,
                            " ranks idle in its last round. --batch-tokens ",
                            round_up(G, ranks) * settings.micro_batch * T, " would fill them."));
    }
  }
  if (settings.val_every == 0 || val_data.name().empty()) return;
  val_batches = std::min(settings.val_batches, Loader(val_data, settings, false).windows() / settings.micro_batch);
  if (val_batches > 0) return val_data.check(settings.shape.vocab);
  notices.push_back(cat("There will be no validation: ", val_data.name(), " has ", val_data.size(),
                        " tokens, too short for one micro-batch of ", settings.micro_batch * T,
                        " + 1. Give more --val-data, or a smaller --micro-batch."));
}

void Setup::compare_with_saved() {
  Settings saved = checkpoint_->manifest.settings;
  const std::vector<Flag> before = flags_of(saved), now = flags_of(settings);
  for (size_t i = 0; i < now.size(); ++i) {
    if (before[i].field.get() == now[i].field.get()) continue;
    if (now[i].role == Role::shape) {
      throw Error("--resume cannot change the model's shape: the checkpoint has --", now[i].name, " ", before[i].text(),
                  ", not ", now[i].text(), ". Leave the model's flags out, or use another --out.");
    }
    if (now[i].role == Role::training)
      notices.push_back(cat("--", now[i].name, " changed from \"", before[i].text(), "\" to \"", now[i].text(), "\"."));
  }
  if (data_fingerprint != checkpoint_->manifest.data_fingerprint) {
    notices.push_back(cat("The training data has changed since the checkpoint was saved: ", train_data.name(), "."));
  }
}

void Setup::load_start(Trainer& trainer) const {
  trainer.comm.host().agree([&] {
    if (!checkpoint_) {
      return load_state(
          trainer, State::master,
          pretrained_ ? pretrained_source(settings.model) : random_weights(settings.seed, placement.threads));
    }
    for (const auto& [state, suffix] : saved_states) {
      if (resumed || state == State::master) load_state(trainer, state, checkpoint_source(*checkpoint_, state));
    }
  });
}
