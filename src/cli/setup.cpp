#include "src/cli/setup.h"

#include "src/cli/defaults.h"
#include "src/cli/same_start.h"
#include "src/store/hugging_face.h"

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
