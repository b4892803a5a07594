// A run holds what it needs, and does not start on data that is known to be wrong.
#include <csignal>

#include "dev/tests/process/process.h"
#include "src/base/hash.h"

namespace {

class RunData : public ProcessTest {
 protected:
  RunData() { prepare("data", "first"); }

  // Takes out of a run's folder all that the earlier releases did not write.
  void make_old(const std::string& out, const Json& changed_settings = Json::object()) const {
    fs::remove(folder / out / "train_gpt_run.json");
    for (const std::string& name : listing(out + "/checkpoints")) {
      const fs::path checkpoint = folder / out / "checkpoints" / name;
      fs::remove_all(checkpoint / "tokenizer");
      Json manifest = Json::parse(get(checkpoint / "manifest.json"));
      for (const char* key : {"data_samples", "standing", "calm", "losses", "tokenizer_files", "checksum"})
        manifest.erase(key);
      manifest["settings"].erase("holds_out");
      manifest["settings"].update(changed_settings);
      manifest["checksum"] = checksum(manifest.dump());
      put(checkpoint / "manifest.json", manifest.dump());
    }
  }
};

TEST_F(RunData, AnExportHasTheRunsTokenizerWhateverBecameOfTheData) {
  put(folder / "data/rows.bin", wide_file(std::vector<std::uint32_t>(80, 1 | counts), 7));
  put(folder / "data/chat_template.jinja", "The template.");
  succeed(2, "--layers 1 --width 8 --context 7 --vocab 131 -i data/rows.bin -x 2 -o run --export direct");
  const auto right = contents("direct");
  ASSERT_EQ(right.at("chat_template.jinja"), "The template.");

  prepare("data", "second");
  put(folder / "data/rows.bin", wide_file(std::vector<std::uint32_t>(80, 2 | counts), 7));
  put(folder / "data/chat_template.jinja", "Another.");
  for (const bool is_deleted : {false, true}) {
    if (is_deleted) fs::remove_all(folder / "data");
    fs::rename(folder / (is_deleted ? "moved" : "run"), folder / (is_deleted ? "run" : "moved"));
    for (const std::string how : {"-x 0 -n 0 -e ", "--resume -o "}) {
      fs::remove_all(folder / "later");
      succeed(2, how + (is_deleted ? "run" : "moved") + " --export later");
      EXPECT_TRUE(contents("later") == right) << how << is_deleted;
    }
  }
}

TEST_F(RunData, TheTokenizerIsReadAtTheStart) {
  const std::string right = get(folder / "data/vocab.json");
  start(1, small_on_tokens + "-x 99999999 -n 0 -v 0 -o run --export model");
  ASSERT_TRUE(wait_for_step("run", 1));
  put(folder / "data/vocab.json", R"({"other": 0})");
  send_signal(pid_of(0), SIGTERM);
  EXPECT_EQ(finish().status, 0);
  EXPECT_EQ(get(folder / "model/vocab.json"), right);
}

TEST_F(RunData, TheCopyOfTheTokenizerIsVerifiedLikeTheShards) {
  succeed(1, small_on_tokens + "-x 4 -n 2 --pause-to-save -o run");
  put(folder / "run/checkpoints/step_00000004/tokenizer/vocab.json", "{}");
  EXPECT_TRUE(has(succeed(2, "-o run --resume"), "tokenizer/vocab.json does not match its checksum"));
}

TEST_F(RunData, AnOlderCheckpointDoesNotTakeTheTokenizerOfOtherData) {
  succeed(1, small_on_tokens + "-x 2 -o run");
  make_old("run");
  succeed(1, "-e run -x 0 -n 0 --export model");
  EXPECT_EQ(get(folder / "model/vocab.json"), get(folder / "data/vocab.json"));
  prepare("data", "second");
  EXPECT_TRUE(has(refusal(1, "-e run -x 0 -n 0 --export model"), "no copy of its tokenizer"));
  succeed(1, "-e run -x 0 -n 0 --export other --trust-data");
}

TEST_F(RunData, AModelWithoutTokenizerFilesIsNotExportedWithThoseOfBytes) {
  put(folder / "bare.bin", token_file(std::vector<std::uint16_t>(500, 7)));
  succeed(1, small + "-i bare.bin -x 1 -o run");
  succeed(1, "-e run -x 0 -n 0 --export model");
  EXPECT_EQ(listing("model"), (std::vector<std::string>{"config.json", "model.safetensors"}));
}

TEST_F(RunData, AResumeBeforeTheFirstSaveHasTheRunsOwnSettings) {
  const std::string flags = small_on_tokens + "-x 1000000 -n 1000000 -l 0.01 --no-shuffle ";
  succeed(1, flags + "-o straight --stop-after 5");
  start(2, flags + "-o run");
  ASSERT_TRUE(wait_for_step("run", 1));
  send_signal(pid_of(0), SIGKILL);
  finish();
  EXPECT_TRUE(has(succeed(1, "-o . --resume --stop-after 5", "cd run"), "--lr 0.01"));
  EXPECT_EQ(results("run"), results("straight"));

  // This job is killed before it can write anything down.
  EXPECT_NE(run(1, flags + "-o early", "export LD_PRELOAD=$FAULTS FAULT_KILL=1").status, 0);
  EXPECT_TRUE(has(refusal(1, "-o early --resume"), "nothing to resume"));
  succeed(1, flags + "-o early --resume --stop-after 1");
}

TEST_F(RunData, TokensOfAnotherTokenizerAreRefused) {
  succeed(1, small_on_tokens + "-x 1 -n 0 --export base");
  prepare("other", "second");
  for (const char* data :
       {"-i other/train.bin -x 1", "-i data/train.bin -j other/val.bin -x 1", "-j other/val.bin -x 0"}) {
    const std::string error = refusal(2, cat("-e base ", data));
    EXPECT_TRUE(has(error, "was made with another tokenizer"));
    EXPECT_TRUE(has(error, "--tokenizer " + (folder / "base").string()));
  }
  succeed(2, "-e base -i other/train.bin -x 4 --stop-after 2 -o run --trust-data");
  succeed(1, "-o run --resume --export trusted");
  EXPECT_EQ(get(folder / "trusted/vocab.json"), get(folder / "data/vocab.json"));

  // A fine-tune has other settings for chatting, and added tokens, but the same tokenizer.
  const Json whole = {{"model", {{"vocab", Json::parse(get(folder / "data/vocab.json"))}}},
                      {"added_tokens", {{{"id", 131}, {"content", "<|end|>"}}}}};
  put(folder / "base/tokenizer.json", whole.dump());
  put(folder / "base/chat_template.jinja", "A template.");
  put(folder / "base/generation_config.json", R"({"eos_token_id": 5})");
  EXPECT_EQ(run(1, "-e base -i data/train.bin -j data/val.bin -x 1").err, "");
}

TEST_F(RunData, FilesThatChangedUnderAResumeAreRefused) {
  const std::string text = get(folder / "text.txt");
  succeed(1, small + "-x 9 -o straight");
  succeed(1, small + "-x 9 -o run --stop-after 2");
  const std::string log = get(folder / "run/metrics.jsonl");
  put(folder / "text.txt", "New" + text);
  for (const std::string& flags : {std::string("-o run --resume"), small + "-x 9 -o run --resume",
                                   std::string("-o run --resume -i './te*.txt'"), std::string("--resume-from run")}) {
    EXPECT_TRUE(has(refusal(2, flags), "add --trust-data"));
  }
  EXPECT_EQ(get(folder / "run/metrics.jsonl"), log);
  succeed(1, "--resume-from run --trust-data");

  fs::rename(folder / "text.txt", folder / "other.txt");
  EXPECT_TRUE(has(succeed(1, "--resume-from run -i other.txt"), "training data has changed"));
  put(folder / "text.txt", text);
  succeed(1, "-o run --resume --stop-after 4");
  fs::rename(folder / "text.txt", folder / "moved.txt");
  EXPECT_FALSE(has(succeed(1, "-o run --resume -i moved.txt"), "training data has changed"));
  EXPECT_EQ(results("run"), results("straight"));
}

TEST_F(RunData, AChangeDeepInALargeFileIsNoticed) {
  std::string bytes = token_file(std::vector<std::uint16_t>(17'000'000, 7));
  put(folder / "large.bin", bytes);
  succeed(1, small + "-i large.bin -x 9 -o run --stop-after 1");
  fs::copy(folder / "run", folder / "old", fs::copy_options::recursive);
  make_old("old");
  succeed(1, "-o old --resume --stop-after 2");
  // This is a little over a thousandth of it, which is the least that is certain to be seen.
  for (size_t at = 20'000'000; at < 20'036'000; at += 2) bytes[at] = 8;
  put(folder / "large.bin", bytes);
  for (const char* out : {"run", "old"}) EXPECT_TRUE(has(refusal(2, cat("--resume -o ", out)), "has changed"));
}

TEST_F(RunData, ValidationOnTheTrainingFilesIsRefused) {
  const std::string flags = small + "-x 4 -i 'data/*.bin' -j data/val.bin ";
  EXPECT_TRUE(has(refusal(2, flags), "data/val.bin is in both"));
  fs::create_symlink("text.txt", folder / "link.txt");
  EXPECT_TRUE(has(refusal(1, small + "-j link.txt --trust-data"), "link.txt is in both"));
  for (const char* harmless : {"--overfit", "-x 0", "-v 0 --stop-after 2 -o run"}) succeed(1, flags + harmless);
  refusal(1, "-o run --resume -v 1");

  make_old("run", {{"val_every", 1}});
  EXPECT_TRUE(has(succeed(1, "-o run --resume --stop-after 3"), "There will be no validation"));
  succeed(1, flags + "-o run --resume");
  EXPECT_TRUE(events("run", "val").empty());
}

TEST_F(RunData, SoIsValidationOnACopyUnlessItIsTrusted) {
  fs::copy_file(folder / "text.txt", folder / "copy.txt");
  fs::copy_file(folder / "data/train.bin", folder / "data/copy.bin");
  EXPECT_TRUE(has(refusal(2, small + "-j copy.txt"), "copy.txt is a copy of"));
  EXPECT_TRUE(has(refusal(1, small_on_tokens + "-j data/copy.bin"), "--trust-data"));
  succeed(1, small + "-j copy.txt -x 2 --stop-after 1 -o run --trust-data");
  succeed(1, "-o run --resume");
  EXPECT_EQ(events("run", "val").back()["step"], 2);

  std::string almost = get(folder / "text.txt");
  almost.back() ^= 1;
  put(folder / "copy.txt", almost);
  succeed(1, small + "-j copy.txt -x 1");
}

// The model learns the text's letters. The validation data goes on in digits, which it has never seen.
TEST_F(RunData, ValidationSeesAllOfItsData) {
  const std::string letters = get(folder / "text.txt").substr(0, 701);
  put(folder / "val.txt", letters + std::string(700, '7'));
  const std::string flags = small + "-j val.txt -x 40 -l 0.02 -v 20 -g 0 ";
  EXPECT_TRUE(has(succeed(3, flags + "-o spread"), "42 of 1,401 tokens, evenly spread"));
  EXPECT_TRUE(has(succeed(1, flags + "-o start --val-from-start"), "42 of 1,401 tokens, from the start"));
  EXPECT_TRUE(has(succeed(1, flags + "-o whole --val-batches 999"), "1,400 of 1,401 tokens\n"));
  const auto loss = [&](const char* out) { return events(out, "val").back()["loss"].get<double>(); };
  EXPECT_GT(loss("whole") - loss("start"), 1);
  EXPECT_NEAR(loss("spread"), loss("whole"), 0.3);
  EXPECT_NE(events("spread", "start")[0]["scored_on"], events("start", "start")[0]["scored_on"]);
  EXPECT_EQ(events("spread", "end")[0]["weights_hash"], events("start", "end")[0]["weights_hash"]);

  // A resume, on any number of ranks, scores the windows that the run began with.
  for (const auto& [out, flag] : {std::pair{"spread", ""}, {"start", "--val-from-start"}}) {
    succeed(2, cat(flags, flag, " --stop-after 25 -o again_", out));
    succeed(1, cat("--resume -o again_", out));
    EXPECT_EQ(events(cat("again_", out), "val"), events(out, "val"));
  }
}

TEST_F(RunData, ATextsSplitIsFixedWhenItsRunStarts) {
  put(folder / "val.txt", get(folder / "text.txt").substr(1));
  for (const auto& [first, tokens] : {std::pair{"-v 0", "3,500 tokens"}, {"-v 5", "3,150 tokens"}}) {
    for (const char* out : {"straight", "run", "branch"}) fs::remove_all(folder / out);
    EXPECT_TRUE(has(succeed(1, small + first + " -x 8 -o straight"), tokens));
    succeed(1, small + first + " -x 8 -o run --stop-after 2");
    for (const char* flags : {"-o run --resume -v 0 --stop-after 3", "-o run --resume -v 2 --stop-after 4",
                              "-o branch --resume-from run -j val.txt"}) {
      EXPECT_TRUE(has(succeed(2, flags), tokens));
    }
    EXPECT_EQ(results("branch").back(), results("straight").back());
  }
}

// At a rate of 0, a step's loss says only which sequences it had.
TEST_F(RunData, AnotherBatchSizeGoesOnFromTheSamePlace) {
  const std::string flags = small + "-l 0 -v 0 ";
  succeed(1, flags + "-d 28 -x 12 -o straight");
  succeed(1, flags + "-d 56 -x 4 -o run");
  succeed(2, "-o run --resume -d 28 -x 6");
  succeed(1, "-o run --resume -x 8");
  for (int step = 4; step < 8; ++step)
    EXPECT_EQ(events("run", "step").at(step)["loss"], events("straight", "step").at(step + 4)["loss"]);
}

TEST_F(RunData, AnyNameIsStoredWholeAndShownAsText) {
  const std::string odd = "caf\xe9 \x1b[31m'\n";
  prepare(odd, "first");
  const std::string quoted = shell_word(odd), flags = "--layers 1 --width 8 --context 7 --vocab 131 -x 4 ";
  const std::string out = succeed(2, cat(flags, "-i ", quoted, "/train.bin -o ", quoted, "/run --stop-after 2"));
  const Outcome resumed = follow(out, "--export model");
  EXPECT_EQ(resumed.status, 0) << resumed.err;
  EXPECT_EQ(events(odd + "/run", "step").size(), 4U);
  EXPECT_TRUE(fs::exists(folder / "model/vocab.json"));
  fs::remove_all(folder / odd / "run/checkpoints");
  const std::string afresh = succeed(1, cat("--resume -o ", quoted, "/run"));
  for (const std::string& shown : {out, resumed.out, afresh, refusal(1, "-i " + quoted)})
    EXPECT_EQ(shown.find_first_of("\x1b\xe9"), std::string::npos) << shown;
}

}  // namespace
