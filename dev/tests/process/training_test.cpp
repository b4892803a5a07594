// What a run computes, prints and writes.
#include "dev/tests/process/process.h"
#include "src/data/text.h"
#include "src/hf/safetensors.h"

namespace {

using Training = ProcessTest;
using Readme = ProcessTest;

TEST_F(Readme, TheFirstCommand) {
  const Outcome outcome = shell(cat(variable("LAUNCH"), " -np 8 ", shell_word(variable("BUILT_TRAIN_GPT"))));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  for (const char* part : {"stage 3 on 8 ranks", "842,496 parameters", "unsharded", "tokens/s", "validation loss",
                           "sample at step 200", "A loss of 2.0"}) {
    EXPECT_TRUE(has(outcome.out, part));
  }
  const std::string out = "runs/" + listing("runs").at(0);
  const std::vector<Json> steps = events(out, "step");
  ASSERT_EQ(steps.size(), 200U);
  EXPECT_NEAR(steps.front()["loss"], 5.5, 0.1);
  EXPECT_LT(steps.back()["loss"], 3);
  EXPECT_EQ(events(out, "val").size(), 5U);
  EXPECT_EQ(events(out, "sample").at(0)["tokens"].size(), 64U);
  EXPECT_EQ(listing(out + "/checkpoints"), (std::vector<std::string>{"step_00000100", "step_00000200"}));
  EXPECT_EQ(listing(out + "/checkpoints/step_00000200").size(), 1U + 8U);

  const std::string arithmetic = events(out, "start").at(0)["computed_on"];
  if (!has(arithmetic, "CPU arithmetic") || has(arithmetic, "unfused")) return;
  const std::string hash = events(out, "end").at(0)["weights_hash"];
  EXPECT_TRUE(has(get("dev/tests/bits/table.txt"), hash + "  README.md: --steps 200\n"));
  EXPECT_TRUE(has(get("README.md"), hash));
}

TEST_F(Training, MatchesThePyTorchTwin) {
  const Json twin = Json::parse(get("dev/tests/data/twin.json"));
  std::string flags = "-o run --export model --device cpu";
  for (const Json& word : twin["flags"]) flags += " " + shell_word(word);
  succeed(2, flags);
  const std::vector<Json> steps = events("run", "step");
  ASSERT_EQ(steps.size(), twin["losses"].size());
  for (size_t i = 0; i < steps.size(); ++i) {
    EXPECT_NEAR(steps[i]["loss"], twin["losses"][i], 5e-6);
    EXPECT_NEAR(steps[i]["grad_norm"].get<double>() / twin["grad_norms"][i].get<double>(), 1, 1e-5);
  }
  const SafetensorsReader model(folder / "model/model.safetensors");
  ASSERT_EQ(model.entries().size(), twin["weight_norms"].size());
  for (const auto& [name, entry] : model.entries()) {
    std::vector<float> values(entry.size);
    model.read(name, 0, values);
    double squares = 0;
    for (const double value : values) squares += value * value;
    EXPECT_NEAR(std::sqrt(squares) / twin["weight_norms"][name].get<double>(), 1, 1e-5) << name;
  }
}

// Wide enough for several tiles of every product, which is where threads could change a bit.
TEST_F(Training, RanksStagesAndThreadsChangeNoBit) {
  const std::string model =
      "--layers 3 --heads 3 --width 87 --context 67 -b 5 -d 1005 -x 3 -g 4 -s 2 --val-batches 2 -n 0 --device cpu ";
  for (const std::string precision : {"fp32", "bf16-lean"}) {
    const std::string common = model + "--precision " + precision;
    succeed(1, common + " -z 0 --threads 1 -o base --export base");
    for (const auto& [ranks, flags] :
         {std::pair{1, "-z 3 --threads 5"}, {2, "-z 1 --threads 2"}, {3, "-z 2 --recompute block"}, {4, "-z 3"}}) {
      succeed(ranks, cat(common, " -o other --export other ", flags));
      EXPECT_EQ(results("other"), results("base")) << flags;
      EXPECT_TRUE(get(folder / "other/model.safetensors") == get(folder / "base/model.safetensors")) << flags;
    }
  }
}

TEST_F(Training, ThePlanIsWhatARunAllocatesAndSends) {
  for (const char* flags :
       {"-z 0 --precision bf16", "-z 1 --reduce native", "-z 2 --precision bf16-lean", "-z 3 --recompute block"}) {
    const Json plan = Json::parse(succeed(1, small + flags + " --plan --json --ranks 3"));
    succeed(3, small + flags + " -x 2 -n 0 -o run");
    EXPECT_EQ(plan["parameters"], events("run", "start").at(0)["parameters"]);
    EXPECT_EQ(plan["bytes_per_rank"], events("run", "end").at(0)["bytes_per_rank"]);
    EXPECT_EQ(plan["wire_bytes_per_step"], events("run", "end").at(0)["wire_bytes_per_step"]);
  }
  EXPECT_TRUE(has(succeed(1, "--plan -e gpt3:c12288 --ranks 1024 --device cuda --memory-limit 16GB -o untouched"),
                  "tensor parallelism"));
  EXPECT_FALSE(fs::exists(folder / "untouched"));
}

class Memory : public ProcessTest {
 protected:
  const std::string deep = "--layers 24 --heads 4 --width 256 --context 8 -b 1 -d 32 -v 0 -g 0 -n 0 --device cpu ";
};

TEST_F(Memory, ResidentMemoryFallsAsPlanned) {
  const auto measure = [&](int stage) {
    const std::string out = cat("stage", stage);
    start(4, cat(deep, "-x 9999 -z ", stage, " -o ", out));
    EXPECT_TRUE(wait_for_step(out, 1));
    const std::string status = get(cat("/proc/", pid_of(1), "/status"));
    send_signal(pid_of(0), SIGTERM);
    EXPECT_EQ(finish().status, 0);
    return std::pair{1024 * std::stod(status.substr(status.find("VmHWM:") + 6)),
                     events(out, "end").at(0)["bytes_per_rank"]["total"].get<double>()};
  };
  const auto [resident_0, planned_0] = measure(0);
  const auto [resident_3, planned_3] = measure(3);
  EXPECT_NEAR((resident_0 - resident_3) / (planned_0 - planned_3), 1, 0.1);
}

// The cap is the kernel's, not just ours.
TEST_F(Memory, ShardingTrainsWhatDoesNotFitUnsharded) {
  const std::string cap = "ulimit -d 300000";
  EXPECT_TRUE(has(refusal(4, deep + "-x 1 -z 0", 2, cap), "refused"));
  EXPECT_TRUE(has(refusal(4, deep + "-x 1 -z 0 --memory-limit 120MB", 2, cap), "It fits with --stage 3."));
  succeed(4, deep + "-x 1 -z 3 --memory-limit 120MB", cap);
}

TEST_F(Training, ExportThenImportIsExact) {
  succeed(2, small + "-x 3 -o first --export model");
  EXPECT_EQ(listing("model"),
            (std::vector<std::string>{"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}));
  succeed(3, "-e model -i text.txt -b 2 -g 4 --val-batches 3 -x 0 -o second --export again");
  EXPECT_EQ(events("second", "end").at(0)["weights_hash"], events("first", "end").at(0)["weights_hash"]);
  EXPECT_EQ(events("second", "val").at(0)["loss"], events("first", "val").back()["loss"]);
  EXPECT_EQ(events("second", "sample").at(0)["text"], events("first", "sample").at(0)["text"]);
  EXPECT_TRUE(get(folder / "again/model.safetensors") == get(folder / "model/model.safetensors"));
  EXPECT_TRUE(has(refusal(2, "-e model --export model -i text.txt"), "would be overwritten"));
  EXPECT_TRUE(has(refusal(2, "-e model --width 12"), "would have --width 12"));
}

TEST_F(Training, TokenFilesTrainLikeTheSameBytes) {
  const std::string text = get(folder / "text.txt");
  put(folder / "train_1.bin", token_file({text.begin(), text.begin() + 1001}));
  put(folder / "train_2.bin", token_file({text.begin() + 1001, text.begin() + 3150}));
  put(folder / "val.bin", token_file({text.begin() + 3150, text.end()}));
  succeed(2, small + "-x -1 -g 0 -o text");
  succeed(2, small + "-x -1 -g 0 -o tokens -i 'train_*.bin' -j val.bin");
  EXPECT_EQ(results("tokens"), results("text"));
  EXPECT_EQ(events("text", "step").size(), 44U);
}

TEST_F(Training, OverfitRepeatsTheFirstBatch) {
  succeed(2, small + "-x 3 -l 0 --overfit -o same");
  succeed(1, small + "-x 3 -l 0 --no-shuffle -o onward");
  EXPECT_EQ(events("same", "step").at(2)["loss"], events("onward", "step").at(0)["loss"]);
  EXPECT_NE(events("onward", "step").at(2)["loss"], events("onward", "step").at(0)["loss"]);
}

TEST_F(Training, GreedyTextContinuesThePrompt) {
  std::string text;
  while (text.size() < 2000) text += "abcde";
  put(folder / "text.txt", text);
  EXPECT_TRUE(
      has(succeed(2, small + "-x 100 -l 0.02 --temperature 0 --prompt deabcdeabc -g 12"), "deabcdeabcdeabcdeabcde\n"));
}

TEST_F(Training, SaysWhatTheUserMayNotExpect) {
  put(folder / "short.txt", "too short");
  const std::string out = succeed(3, small + "-x 1 -j short.txt");
  EXPECT_TRUE(has(out, "--batch-tokens 84 would fill them"));
  EXPECT_TRUE(has(out, "There will be no validation"));
}

TEST_F(Training, WarnsOfSlipsThatAreNoErrors) {
  const Outcome plain = run(1, small + "-x 20");
  EXPECT_EQ(plain.err, "");
  EXPECT_FALSE(has(plain.out, "communication"));
  fs::copy_file(folder / "text.txt", folder / "other.txt");
  const Outcome twice = run(1, small + "-x 1 -i other.txt");
  EXPECT_EQ(twice.status, 0);
  EXPECT_TRUE(has(twice.err, "only the last, other.txt, is used"));
}

TEST_F(Training, TraceHasBothLanesOfEveryRank) {
  succeed(2, small + "-x 6 --trace trace.json -o traced");
  succeed(2, small + "-x 6 -o plain");
  EXPECT_EQ(results("traced"), results("plain"));
  std::map<std::string, int> counts;
  const Json trace = Json::parse(get(folder / "trace.json"));
  for (const Json& event : trace["traceEvents"]) {
    if (event["ph"] != "X") continue;
    EXPECT_GE(event["dur"], 0);
    EXPECT_GE(event["ts"], 0);
    ++counts[cat(event["pid"], " ", event["tid"], " ", event["name"].get<std::string>())];
  }
  EXPECT_EQ(counts["1 0 attention"], 3 * 3 * 3);  // Steps, rounds and layers.
  EXPECT_EQ(counts["0 1 all-gather"], 3 * (4 + 5));
}

TEST_F(Training, SixtyFourRanks) {
  succeed(1, small + "-x 2 -g 0 -z 0 -o one");
  succeed(64, small + "-x 2 -g 0 -o many");
  EXPECT_EQ(results("many"), results("one"));
}

}  // namespace
