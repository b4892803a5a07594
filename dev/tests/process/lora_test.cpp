// LoRA, as whole runs. dev/tests/python holds it against PEFT.
#include <csignal>

#include "dev/tests/process/process.h"

namespace {

class Lora : public ProcessTest {
 protected:
  const std::string llama = "-e llama:tiny --layers 3 --heads 6 --kv-heads 2 --width 12 --mlp-width 19 --context 7 ";
  const std::string data = "-b 2 -d 70 -i text.txt -g 4 --val-batches 3 ";
  const std::string adapt = data + "-e base --lora-rank 3 -l 1e-2 -x 6 ";

  void make_base(const std::string& model, const std::string& more = "") {
    succeed(1, model + data + "-x 5 -n 0 --export base " + more);
  }
  void edit_json(const std::string& path, const Json& changes) {
    Json json = Json::parse(get(folder / path));
    json.update(changes);
    put(folder / path, json.dump());
  }
  double last_loss(const std::string& out) const { return events(out, "val").back()["loss"]; }
};

TEST_F(Lora, ResumesBranchesAndExportsOnOtherRanks) {
  for (const std::string& model : {llama, small}) {
    ASSERT_EQ(shell("rm -rf base straight run branch model adapter again_*").status, 0);
    make_base(model);
    succeed(1, adapt + "-z 0 -o straight --export model --export-adapter adapter");
    succeed(3, adapt + "-o run --stop-after 3");
    succeed(2, "--resume-from run -o branch -z 2 --export again_model");
    succeed(2, adapt + "-o run --resume -z 1 --recompute block --export-adapter again_adapter");
    EXPECT_EQ(results("run"), results("straight"));
    EXPECT_EQ(results("branch").back(), results("straight").back());
    EXPECT_TRUE(contents("again_model") == contents("model"));
    EXPECT_TRUE(get(folder / "again_adapter/adapter_model.safetensors") ==
                get(folder / "adapter/adapter_model.safetensors"));

    // Training starts from the base as it is, and all three ways to name the result are the same model.
    EXPECT_EQ(events("run", "val").at(0)["loss"], loss_of("base", data));
    EXPECT_LT(last_loss("run"), loss_of("base", data) - 1e-3);
    EXPECT_EQ(loss_of("run", data), last_loss("run"));
    EXPECT_EQ(loss_of("base", data + "--adapter adapter"), last_loss("run"));
    EXPECT_NEAR(loss_of("model", data), last_loss("run"), 1e-5);
  }
}

TEST_F(Lora, ACheckpointHoldsOnlyTheAdapters) {
  make_base(llama);
  succeed(1, adapt + "-o run --lora-modules 'v_proj, q_proj'");
  const Json manifest = Json::parse(get(folder / "run/checkpoints/step_00000006/manifest.json"));
  i64 elements = 0;
  for (const Json& range : manifest["files"][0]["ranges"]) elements += range[1].get<i64>();
  EXPECT_EQ(elements, 3 * 3 * (12 + 12 + 12 + 4));
  EXPECT_EQ(events("run", "start").at(0)["trained_parameters"], elements);
  EXPECT_EQ(manifest["format_version"], 2);
  EXPECT_EQ(manifest["settings"]["lora_modules"], "q_proj,v_proj");
  const Json plan = Json::parse(succeed(1, adapt + "--lora-modules q_proj,v_proj --plan --json"));
  EXPECT_EQ(Json::parse(succeed(1, data + "-e base --lora-rank 3 --plan --json"))["settings"]["lr"], 3e-4);
  EXPECT_EQ(plan["bytes_per_rank"], events("run", "end").at(0)["bytes_per_rank"]);
}

TEST_F(Lora, NeedsAnotherProgramsBaseUnchangedButNotInItsPlace) {
  make_base(llama);
  edit_json("base/config.json", {{"transformers_version", "5.0.0"}});
  succeed(1, adapt + "-o straight");
  succeed(2, adapt + "-o run --stop-after 3");
  const std::string metrics = get(folder / "run/metrics.jsonl");
  const auto checkpoint = contents("run/checkpoints/step_00000003");
  fs::rename(folder / "base", folder / "moved");
  EXPECT_TRUE(has(refusal(2, "-o run --resume"), "base is missing. Nothing was changed"));
  make_base(llama, "--seed 1");
  EXPECT_TRUE(has(refusal(2, "-o run --resume"), "its weights have changed"));
  EXPECT_TRUE(has(refusal(1, "-e run -x 0 --export model"), "its weights have changed"));
  EXPECT_TRUE(has(refusal(1, "-o run --resume --base straight"), "is not their base"));
  fs::copy(folder / "moved", folder / "edited");
  edit_json("edited/config.json", {{"rope_theta", 7}});
  EXPECT_TRUE(has(refusal(1, "-o run --resume --base edited"), "its config has changed"));
  EXPECT_EQ(get(folder / "run/metrics.jsonl"), metrics);
  EXPECT_TRUE(contents("run/checkpoints/step_00000003") == checkpoint);
  EXPECT_EQ(saved_steps("run"), std::vector<i64>{3});
  EXPECT_FALSE(fs::exists(folder / "model"));

  // Once it has been named, the next checkpoint knows the new place.
  succeed(3, "-o run --resume --base moved --stop-after 4");
  EXPECT_TRUE(has(refusal(1, "-o run --resume --export moved"), "would be overwritten"));
  succeed(1, "-o run --resume");
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Lora, TheBaseMayBeACheckpointOrASeed) {
  make_base(llama, "-n 5 -o full");
  succeed(1, adapt + "-o from_export");
  succeed(2, adapt + "-e full -o run --stop-after 2");
  succeed(1, "-o run --resume --stop-after 4");
  ASSERT_EQ(shell("rm -r full run/base_*").status, 0);
  succeed(1, "-o run --resume --base base");
  EXPECT_EQ(results("run"), results("from_export"));

  // A later run has its own seed, which must not draw another base.
  succeed(2, llama + data + "--lora-rank 2 --seed 5 -x 3 -o drawn --export model");
  EXPECT_EQ(loss_of("drawn", data), last_loss("drawn"));
  EXPECT_NEAR(loss_of("model", data), last_loss("drawn"), 1e-5);
}

TEST_F(Lora, HoldsABaseThatItsOwnRunPrunes) {
  succeed(1, small + "-x 40 -n 5 --keep 1 -v 0 -o pre --stop-after 5");
  succeed(1, adapt + "-e pre -o straight --export wanted");
  succeed(2, adapt + "-e pre -o run --stop-after 2");
  succeed(1, "--resume-from run -o branch --stop-after 3");
  succeed(1, "-o pre --resume");
  ASSERT_EQ(saved_steps("pre"), std::vector<i64>{40});

  fs::copy(folder / "run/checkpoints/step_00000002", folder / "alone");
  EXPECT_EQ(loss_of("alone", data), loss_of("run", data));
  fs::rename(folder / "run", folder / "moved");
  succeed(2, "-o moved --resume --export model");
  EXPECT_EQ(results("moved"), results("straight"));
  EXPECT_TRUE(contents("model") == contents("wanted"));
  fs::remove_all(folder / "moved");
  succeed(1, "-o branch --resume");
  EXPECT_EQ(results("branch").back(), results("straight").back());
}

TEST_F(Lora, HoldsItThroughTheRunEvenOnADiskWithoutLinks) {
  make_base(llama);
  start(1, adapt + "-x 99999999 -n 0 -v 0 -o run --export model", fault("FAULT_NO_LINKS=1"));
  ASSERT_TRUE(wait_for_step("run", 1));
  EXPECT_EQ(fs::hard_link_count(folder / "base/model.safetensors"), 1U);
  fs::remove_all(folder / "base");
  send_signal(pid_of(0), SIGTERM);
  EXPECT_EQ(finish().status, 0);
  EXPECT_TRUE(std::isfinite(loss_of("model", data)));
}

TEST_F(Lora, AnAdapterNamesTheHeldBaseAndKnowsAnother) {
  make_base(llama);
  succeed(1, adapt + "-o run --export wanted --export-adapter adapter");
  EXPECT_EQ(fs::hard_link_count(folder / "base/model.safetensors"), 2U);
  make_base(llama, "--seed 1");

  const std::string merge = "--adapter adapter -x 0 -n 0 -g 0 --export merged -e ";
  EXPECT_TRUE(has(run(1, merge + "base").err, "was trained over other weights"));
  const Json config = Json::parse(get(folder / "adapter/adapter_config.json"));
  EXPECT_EQ(run(1, merge + shell_word(config["base_model_name_or_path"])).err, "");
  EXPECT_TRUE(get(folder / "merged/model.safetensors") == get(folder / "wanted/model.safetensors"));
}

TEST_F(Lora, TheMergedModelMayReplaceTheExportThatIsHeld) {
  make_base(llama);
  succeed(1, adapt + "-o run");
  const std::string before = get(folder / "base/model.safetensors");
  const double loss = loss_of("run", data);
  EXPECT_TRUE(has(refusal(1, "-e run -x 0 " + data + " --trace base/config.json"), "--trace"));
  succeed(1, "-e run -x 0 -n 0 -g 0 --export base");
  EXPECT_FALSE(get(folder / "base/model.safetensors") == before);
  EXPECT_EQ(loss_of("run", data), loss);
}

TEST_F(Lora, AnUnfinishedAdapterReplacesNoFinishedExport) {
  make_base(llama);
  succeed(1, adapt + "--export model");
  const auto finished = contents("model");
  succeed(1, adapt + "--stop-after 2 --export-adapter adapter");
  EXPECT_TRUE(has(refusal(1, "-e base --adapter adapter -x 0 -n 0 --export model"), "this run is unfinished"));
  EXPECT_TRUE(contents("model") == finished);
}

TEST_F(Lora, NorDoesAFinishedAdapterOverADivergedBase) {
  make_base(small, "-n 5 -o pre");
  succeed(1, adapt + "--export model --export-adapter adapter");
  const auto finished = contents("model");
  ASSERT_TRUE(has(run(1, "-o pre --resume -x 40 -k constant -l 1000").err, "the run has diverged"));
  EXPECT_TRUE(has(refusal(1, "-e pre --adapter adapter -x 0 -n 0 --export model"), "have diverged"));
  EXPECT_TRUE(contents("model") == finished);
}

TEST_F(Lora, StartsAgainFromTheHeldBaseIfItNeverSaved) {
  make_base(llama);
  succeed(1, adapt + "-n 0 -o straight");
  succeed(1, adapt + "-n 0 -o run --stop-after 1");
  make_base(llama, "--seed 1");
  succeed(1, "-o run --resume");
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(Lora, NamingEveryModuleSurvivesAResumeBeforeTheFirstSave) {
  const std::string flags = llama + data + "--lora-rank 2 -x 4 -n 0 ";
  succeed(1, flags + "-o straight");
  succeed(1, flags + "--lora-modules q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj -o run --stop-after 1");
  succeed(1, "-o run --resume");
  EXPECT_EQ(results("run"), results("straight"));
}

// dev/tests/data/third_release has a LoRA run too. Its flags were -k constant -u 5, and that release had no such
// warm-up.
TEST_F(Lora, OfTheThirdReleaseOpensWholeAndKeepsItsSchedule) {
  fs::copy("dev/tests/data/third_release", folder, fs::copy_options::recursive);
  const Json hash = events("lora", "end").at(0)["weights_hash"];
  for (const char* weights : {"-e lora --base model", "-e model --adapter adapter"}) {
    succeed(3, cat(weights, " -x 0 -n 0 -o opened"));
    EXPECT_EQ(events("opened", "end").at(0)["weights_hash"], hash);
  }
  succeed(2, "-o lora --resume --base model --stop-after 4 -k constant -u 5");
  fs::remove_all(folder / "model");
  succeed(1, "-o lora --resume --export-adapter adapter -k constant -u 5");
  for (const Json& step : events("lora", "step")) EXPECT_EQ(step["lr"], 0.01);
  EXPECT_NEAR(events("lora", "step").back()["loss"], 4.430191, 1e-5);  // The release itself went on to this.
}

// The engine's own copy of the base is rounded to bf16. The export must not be.
TEST_F(Lora, MergesIntoTheBaseAsItsFilesHaveIt) {
  make_base(llama);
  succeed(2, adapt + "--precision bf16 -x 0 --export model");
  EXPECT_TRUE(get(folder / "model/model.safetensors") == get(folder / "base/model.safetensors"));
}

TEST_F(Lora, RefusesFlagsThatCannotApply) {
  make_base(llama);
  succeed(1, data + "-e base -x 2 -o full");
  succeed(1, adapt + "-o run --stop-after 2 --export-adapter adapter");
  const std::pair<std::string, const char*> cases[] = {
      {data + "-e base --lora-alpha 8", "--lora-alpha is for a run with LoRA"},
      {data + "-e base --export-adapter a", "--export-adapter is for a run with LoRA"},
      {adapt + "--lora-modules q_proj,lm_head", "no module named lm_head"},
      {adapt + "--lora-modules ,", "no module"},
      {adapt + "--base base", "Here, use --model"},
      {adapt + "--adapter adapter --lora-rank 4", "have --lora-rank 3,"},
      {adapt + "--adapter base", "has no adapter_config.json"},
      {adapt + "--adapter adapter --export-adapter adapter", "would be overwritten"},
      {adapt + "--export a --export-adapter a", "would be overwritten"},
      {adapt + "--export adapter", "both a model and an adapter"},
      {adapt + "--export-adapter base", "would be overwritten"},
      {data + "-e adapter", "Name it with --adapter"},
      {data + "-e run --lora-alpha 7", "have --lora-alpha 32"},
      {data + "-e run --adapter adapter", "--adapter cannot apply"},
      {small + "--adapter adapter", "adapts none of the model's modules"},
      {llama + data + "--mlp-width 20 --adapter adapter", "of shape [19,3]"},
      {llama + data + "--layers 2 --adapter adapter", "has the tensor base_model.model.model.layers.2."},
      {llama + data + "--layers 4 --adapter adapter", "has no adapter for model.layers.3."},
      {"-o run --resume --lora-rank 0", "shape cannot change"},
      {"-o full --resume --lora-rank 3", "shape cannot change"},
      {"-o full --resume --adapter adapter", "--adapter cannot apply"},
  };
  for (const auto& [flags, message] : cases) EXPECT_TRUE(has(refusal(1, flags), message)) << flags;

  edit_json("adapter/adapter_config.json", {{"use_dora", true}});
  EXPECT_TRUE(has(refusal(2, adapt + "--adapter adapter"), "that is DoRA"));
  EXPECT_TRUE(has(refusal(1, adapt + "--export-adapter adapter"), "has been changed since"));
}

}  // namespace
