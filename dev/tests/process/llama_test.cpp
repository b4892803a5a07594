// The Llama family and conversations, as whole runs. dev/tests/python holds both against transformers.
#include "dev/tests/process/process.h"

namespace {

class Llama : public ProcessTest {
 protected:
  const std::string model = "-e llama:tiny --layers 3 --heads 6 --kv-heads 2 --width 12 --mlp-width 19 --context 7 ";
  const std::string on_text = model + "-b 2 -d 70 -i text.txt -g 4 --val-batches 3 ";

  // Rows of 7 + 1 tokens. In row r, the last r % `most` tokens count.
  void put_rows(const std::string& name, int rows, int most) {
    std::vector<std::uint32_t> tokens(8 * rows);
    for (int i = 0; i < 8 * rows; ++i) tokens[i] = i * i % 23 | (i % 8 >= 8 - i / 8 % most ? counts : 0);
    put(folder / name, wide_file(tokens, 7));
  }
};

TEST_F(Llama, ResumesOnOtherRanksAndExportsExactly) {
  succeed(1, on_text + "-x 8 -z 0 -o straight --export model");
  succeed(3, on_text + "-x 8 -o run --stop-after 3");
  succeed(2, "-o run --resume -z 1 --recompute block --export same");
  EXPECT_EQ(results("run"), results("straight"));
  EXPECT_TRUE(get(folder / "same/model.safetensors") == get(folder / "model/model.safetensors"));
  EXPECT_EQ(get(folder / "same/config.json"), get(folder / "model/config.json"));
  EXPECT_TRUE(has(refusal(1, "-o run --resume --kv-heads 3"), "shape cannot change"));

  succeed(3, "-e model -i text.txt -b 2 --val-batches 3 -x 0 -o again --export half --export-type bf16");
  EXPECT_EQ(events("again", "end").at(0)["weights_hash"], events("run", "end").at(0)["weights_hash"]);
  EXPECT_EQ(events("again", "val").at(0)["loss"], events("run", "val").back()["loss"]);
  succeed(1, "-e half -i text.txt -b 2 --val-batches 3 -x 0 -o rounded");
  EXPECT_NEAR(events("rounded", "val").at(0)["loss"], events("run", "val").back()["loss"], 0.01);
}

TEST_F(Llama, ALossIsTheMeanOverAllOfAStepsCountedTokens) {
  put_rows("rows.bin", 6, 7);
  put_rows("same.bin", 6, 7);
  const std::string flags = model + "--vocab 23 -i rows.bin -j same.bin --trust-data -x 3 -d 42 --no-shuffle -n 0 ";
  succeed(1, flags + "-b 6 -z 0 -o at_once");
  succeed(1, flags + "-b 1 -z 0 -o by_rows");
  succeed(4, flags + "-b 1 -o on_ranks");
  EXPECT_EQ(results("on_ranks"), results("by_rows"));
  for (size_t step = 0; step < 3; ++step) {
    const Json one = events("at_once", "step").at(step), other = events("by_rows", "step").at(step);
    EXPECT_EQ(other["counted_tokens"], 0 + 1 + 2 + 3 + 4 + 5);
    EXPECT_NEAR(one["loss"], other["loss"], 1e-5);
    EXPECT_NEAR(one["grad_norm"], other["grad_norm"], 1e-4);
  }

  // Validation has the same rows as step 1, whether or not its last micro-batch is full.
  succeed(2, flags + "-b 4 -d 28 -o ragged");
  EXPECT_NEAR(events("ragged", "val").at(0)["loss"], events("at_once", "step").at(0)["loss"], 1e-5);
}

// Rows that count nothing only make the step's batch larger, which must change neither its gradient nor its update.
TEST_F(Llama, RowsThatCountNothingChangeNothing) {
  put_rows("a.bin", 4, 7);
  put_rows("b.bin", 4, 1);
  const std::string flags = model + "--vocab 23 -b 2 --no-shuffle -x 5 -n 0 ";
  succeed(1, flags + "-i a.bin -d 28 -o plain");
  succeed(2, flags + "-i '[ab].bin' -d 56 -o diluted");
  for (const char* field : {"loss", "grad_norm"}) {
    EXPECT_NEAR(events("diluted", "step").back()[field], events("plain", "step").back()[field], 1e-5);
  }

  const Outcome outcome = run(2, flags + "-i b.bin -d 28 -o empty");
  succeed(1, flags + "-i b.bin -x 0 -o untrained");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.err, "");
  EXPECT_EQ(events("empty", "step").back()["loss"], 0);
  EXPECT_EQ(events("empty", "end").at(0)["state_hash"], events("untrained", "end").at(0)["state_hash"]);
}

TEST_F(Llama, AnExportStopsWhereItsConversationsDo) {
  put_rows("base/rows.bin", 6, 7);
  put(folder / "base/vocab.json", R"({"a": 0})");
  put(folder / "base/tokenizer_config.json", R"({"eos_token": "a"})");
  succeed(1, model + "--vocab 23 -i base/rows.bin -x 0 -n 0 --export model");
  EXPECT_EQ(Json::parse(get(folder / "model/config.json"))["eos_token_id"], 0);

  put_rows("chat/rows.bin", 6, 7);
  const std::pair<const char*, const char*> files[] = {{"vocab.json", R"({"a": 0})"},
                                                       {"tokenizer_config.json", R"({"eos_token": "end"})"},
                                                       {"special_tokens_map.json", R"({"eos_token": "end"})"},
                                                       {"generation_config.json", R"({"eos_token_id": [22, 0]})"}};
  for (const auto& [name, text] : files) put(folder / "chat" / name, text);
  succeed(2, "-e model -i chat/rows.bin -x 1 -n 0 --export tuned");
  for (const auto& [name, text] : files) EXPECT_EQ(get(folder / "tuned" / name), text);
  EXPECT_EQ(Json::parse(get(folder / "tuned/config.json"))["eos_token_id"], 22);
}

TEST_F(Llama, ANewModelTakesItsVocabularyFromTheData) {
  put(folder / "data/vocab.json", R"({"a": 0, "b": 1, "c": 2})");
  put(folder / "data/old.bin", wide_file(std::vector<std::uint32_t>(99, 1)));
  succeed(1, model + "-i data/old.bin -x 1 -o first --export model");
  EXPECT_EQ(events("first", "start").at(0)["settings"]["vocab"], 3);
  EXPECT_EQ(run(1, "-e model -i data/old.bin -x 1").err, "");
  EXPECT_TRUE(has(refusal(1, "-e model -i text.txt"), "--tokenizer " + (folder / "model").string()));
}

}  // namespace
