#include "src/setup/path_checks.h"

#include "src/hf/export_record.h"

namespace {

// The model that a run first started from counts as an input of all its jobs.
std::vector<fs::path> inputs_of(const Run& run) {
  std::vector<fs::path> inputs;
  for (const Weights* weights : {&run.initial, &run.base})
    std::ranges::copy(weights->files, std::back_inserter(inputs));
  std::ranges::copy(run.data.train.paths(), std::back_inserter(inputs));
  for (const ScoredSet& set : run.data.val) std::ranges::copy(set.corpus.paths(), std::back_inserter(inputs));
  for (const std::string& perhaps_a_mixture : {run.settings.data.train, run.settings.data.val}) {
    if (!perhaps_a_mixture.empty()) inputs.emplace_back(perhaps_a_mixture);
  }
  if (const fs::path model = run.settings.model_name; model.is_absolute())
    inputs.push_back(is_there(model / ".") ? model / "config.json" : model);
  return inputs;
}

// Every file that the job may write, by the flag that names it.
std::map<std::string, std::vector<fs::path>> outputs_of(const OutputConfig& output) {
  std::map<std::string, std::vector<fs::path>> outputs;
  for (const char* name : {"metrics.jsonl", lock_name, run_record_name})
    outputs["--out"].push_back(fs::path(output.folder) / name);
  for (const auto& [flag, folder] :
       {std::pair{"--export", output.export_to}, {"--export-adapter", output.export_adapter_to}}) {
    for (const std::string& name : export_names()) {
      if (!folder.empty()) outputs[flag].push_back(fs::path(folder) / name);
    }
  }
  if (!output.trace.empty()) outputs["--trace"] = {output.trace};
  return outputs;
}

void refuse_if_used(const std::string& flag, const fs::path& output, const std::vector<fs::path>& others) {
  const auto folder_of = [](const fs::path& file) { return fs::weakly_canonical(fs::absolute(file)).parent_path(); };
  for (const fs::path& other : others) {
    if (!is_same_place(output, other)) continue;
    // An export replaces files by renaming, which leaves their hard links in other folders as they are.
    if (flag.starts_with("--export") && !is_same_place(folder_of(output), folder_of(other))) continue;
    throw Error(output.string(), " is the same as ", other.string(),
                ", which this run uses, and would be overwritten. Name another place.");
  }
}

}  // namespace

void check_paths(Group& world, const Run& run) {
  world.on_leader([&] {
    const OutputConfig& output = run.settings.output;
    const std::vector<fs::path> inputs = inputs_of(run);
    std::vector<fs::path> taken;
    const auto check = [&](const std::string& flag, const fs::path& path) {
      prefix_errors(flag, [&] {
        refuse_inside_checkpoint(path);
        refuse_if_used(flag, path, taken);
        if (is_there(path)) refuse_if_used(flag, path, inputs);
      });
    };
    for (const auto& [flag, paths] : outputs_of(output)) {
      for (const fs::path& path : paths) check(flag, path);
      taken.insert(taken.end(), paths.begin(), paths.end());
    }
  });
}

void refuse_inside_checkpoint(const fs::path& output) {
  for (fs::path path = fs::weakly_canonical(fs::absolute(output)); path.has_relative_path();
       path = path.parent_path()) {
    if (!path.filename().string().starts_with("step_0") || path.parent_path().filename() != "checkpoints") continue;
    const fs::path run = path.parent_path().parent_path();
    throw Error(output.string(), " is inside a checkpoint of the run in ", run.string(), ". To continue that run, use ",
                "--out ", shell_word(run), " --resume. Otherwise name another place.");
  }
}

void prefix_errors(const std::string& flag, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    throw Error(flag, ": ", error.what());
  }
}
