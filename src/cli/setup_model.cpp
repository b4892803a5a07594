// What --model names: a size, a Hugging Face folder, a checkpoint, or a run, of which the newest checkpoint counts.
#include "src/cli/defaults.h"
#include "src/cli/setup.h"
#include "src/data/text.h"
#include "src/data/vocabulary.h"
#include "src/store/hugging_face.h"

namespace {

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
