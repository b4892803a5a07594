// A bad flag or file gets one message that names it, and status 2, on any number of ranks.
#include "dev/tests/process/process.h"
#include "src/data/text.h"
#include "src/setup/flags.h"

namespace {

using BadInput = ProcessTest;

TEST_F(BadInput, FlagsAndFiles) {
  put(folder / "empty.txt", "");
  put(folder / "wide.bin", token_file(std::vector<std::uint16_t>(500, 60000)));
  put(folder / "other/file", "");
  put(folder / "bare.bin", token_file({300, 7, 0}).substr(1024));
  put(folder / "shard.npy", "\x93NUMPY");
  put(folder / "records.JSONL", get(folder / "text.txt"));
  put(folder / "rows.bin", wide_file({1, 2, 3}, 2));
  const std::pair<const char*, const char*> cases[] = {
      {"--stpes 5", "no flag --stpes"},
      {"--steps", "--steps needs a value"},
      {"--out --resume", "--out needs a value"},
      {"--steps=5x", "--steps must be a whole number"},
      {"--steps -2", "--steps must be"},
      {"--lr nan", "--lr must be a finite number"},
      {"--beta2 1", "--beta2"},
      {"-z 4", "--stage must be a whole number from 0 to 3"},
      {"--precision fp16", "fp32|bf16|bf16-lean"},
      {"--memory-limit 80G0", "80GB"},
      {"--batch-tokens 5000", "Use 4608 or 5120"},
      {"--width 130", "Use --width 128 or 132"},
      {"--seq-len 129", "context of 128"},
      {"--ranks 4", "--plan"},
      {"--card a100", "--card goes with --plan"},
      {"--plan --card v100", "must be one of b200"},
      {"--plan --card a100 --device cpu", "--card names a GPU"},
      {"--plan --network 50GB", "with a small b"},
      {"--plan --network 100", "such as 100Gb"},
      {"--plan --ranks 2 --hosts 3", "--hosts 3 is more than the 2 ranks"},
      {"--resume", "--resume needs --out"},
      {"-nk 3", "docs/llmc.md"},
      {"-i text.txt empty.txt", "put the glob in quotes"},
      {"-i missing.txt", "--train-data missing.txt matches no file"},
      {"-i other", "is a folder"},
      {"-i empty.txt", "has 0 tokens"},
      {"-i wide.bin", "wide.bin has token 60000"},
      {"-j wide.bin", "of one kind"},
      {"-i text.txt --vocab 100", "vocabulary has only 100"},
      {"-i wide.bin --vocab 60001 --prompt hello", "--prompt needs a byte-level model"},
      {"--quantize nf4", "--quantize is for a run with LoRA"},
      {"--quantize nf4 --lora-rank 2 --width 96", "c_attn.weight has rows of 96"},
      {"--kv-heads 2", "for the Llama family"},
      {"-e llama:tiny --kv-heads 3", "Use --kv-heads 1"},
      {"-e llama:tiny --width 132", "even number"},
      {"-e gpt3:c5140", "Use --width 5120"},
      {"--resume-from other", "is no checkpoint"},
      {"-i bare.bin", "--format uint16"},
      {"-i records.JSONL", "run: data/prepare.py records.JSONL"},
      {"-i shard.npy", "a NumPy array"},
      {"-i rows.bin -t 4", "Use --seq-len 2"},
      {"-e d13", "neither a folder nor a size"},
      {"-e llama:7b", "llama:70b"},
      {"-e other", "neither a config.json nor a checkpoint"},
      {"-o text.txt/run", "--out: cannot create"},
      {"--export text.txt", "--export: cannot create"},
      {"--trace missing/trace.json", "--trace: cannot write"},
      {"-e gpt3:c12288", "each rank needs"},
      {"--memory-limit 1MB", "each rank needs"},
  };
  for (const auto& [flags, message] : cases) EXPECT_TRUE(has(refusal(2, flags), message));
  EXPECT_TRUE(listing("runs").empty());
}

TEST_F(BadInput, CudaWithoutAGpu) {
  const Outcome outcome = shell(cat("CUDA_VISIBLE_DEVICES= ", variable("LAUNCH"), " -np 3 ",
                                    shell_word(variable("BUILT_TRAIN_GPT")), " --device cuda"));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(occurrences(outcome.err, "--device cuda needs a GPU"), 1) << outcome.err;
}

TEST_F(BadInput, AnotherMpisLauncher) {
  // What that launcher would tell its first process. Slurm's variables mean the same to every MPI.
  const Outcome outcome = shell(cat("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 ", shell_word(variable("TRAIN_GPT"))));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_TRUE(has(outcome.err, "started 4 processes, but they cannot see each other"));
}

TEST_F(BadInput, AShellInsideSlurmAnswersQuestionsButDoesNotTrain) {
  const std::string step = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 PMI_SIZE=4 PMI_RANK=0 ";
  const std::string program = shell_word(variable("TRAIN_GPT"));
  // The second shell also has a channel to the launcher, on which nobody answers.
  for (const std::string& shell_has : {step, step + "SLURM_PTY_PORT=1 PMI_FD=0 "}) {
    for (const auto& [flag, answer] :
         {std::pair{" --help", "Usage:"}, {" --version", train_gpt_version}, {" --plan", "parameters on 1 rank"}}) {
      const Outcome outcome = shell(shell_has + program + flag);
      EXPECT_EQ(outcome.status, 0) << outcome.err;
      EXPECT_TRUE(has(outcome.out, answer));
    }
  }
  EXPECT_EQ(shell(step + "SLURM_PTY_PORT=1 " + program).status, 2);
  EXPECT_EQ(occurrences(succeed(2, "--help", "export SLURM_PTY_PORT=1"), "Usage:"), 1);
}

TEST_F(BadInput, AConfigAloneIsEnoughForAPlanButNotForARun) {
  succeed(1, small + "-x 0 -n 0 --export model");
  put(folder / "bare/config.json", get(folder / "model/config.json"));
  EXPECT_EQ(Json::parse(succeed(2, "-e bare --plan --json"))["bytes_per_rank"],
            Json::parse(succeed(2, "-e model --plan --json"))["bytes_per_rank"]);
  EXPECT_TRUE(has(refusal(2, "-e bare"), "bare has no model.safetensors"));
  put(folder / "llama/config.json", R"({"model_type": "llama"})");  // transformers' defaults are Llama 2 7B.
  EXPECT_EQ(Json::parse(succeed(1, "-e llama --plan --json"))["parameters"], 6'738'415'616);
}

TEST_F(BadInput, Torchrun) {
  for (const int rank : {0, 1}) {
    const Outcome outcome = shell(cat("WORLD_SIZE=2 RANK=", rank, " ", shell_word(variable("TRAIN_GPT"))));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_EQ(occurrences(outcome.err, "torchrun started 2 processes"), rank == 0) << outcome.err;
    EXPECT_EQ(occurrences(outcome.err, "mpirun -np 2"), rank == 0);
  }
  EXPECT_FALSE(fs::exists(folder / "runs"));
}

// As on Ubuntu 24.04, the right launcher starts the processes, but its channel to them does not work.
TEST_F(BadInput, ABrokenMpiIsNotBlamedOnTheLaunchLine) {
  const std::string error = refusal(2, small, 2, "unset PMI_FD PMI_PORT ${!PMIX_@} ${!OMPI_MCA_@}");
  EXPECT_TRUE(has(error, "That installation is broken"));
  EXPECT_TRUE(has(error, "scripts/setup.sh installs Open MPI"));
}

TEST_F(BadInput, RanksThatDifferAreNamed) {
  put(folder / "elsewhere/text.txt", get(folder / "text.txt") + "more");
  fs::copy_file(variable("TRAIN_GPT"), folder / "rebuilt");
  std::ofstream(folder / "rebuilt", std::ios::app) << "more";
  const std::pair<std::string, const char*> cases[] = {
      {"EXTRA='--seed 1'", "--seed differs from rank 0's"},
      {"EXTRA='--steps many'", "--steps must be"},
      {"cd elsewhere", "fingerprint of --train-data"},
      {"EXTRA='-i ../text.txt'; cd elsewhere", "is not the folder that rank 0 sees"},
      {"exec ./rebuilt " + small + "-o run", "the build of train_gpt differs"},
  };
  for (const auto& [on_rank_2, message] : cases) {
    const std::string error = refusal(3, small + "-o run $EXTRA", 2, "if [ $RANK = 2 ]; then " + on_rank_2 + "; fi");
    EXPECT_TRUE(has(error, message));
    EXPECT_TRUE(has(error, "on rank 2"));
  }
}

TEST_F(BadInput, HelpAndVersionArePrintedOnce) {
  EXPECT_EQ(succeed(3, "--version"), cat("train_gpt ", train_gpt_version, "\n"));
  const std::string help = succeed(3, "--help");
  EXPECT_EQ(occurrences(help, "Usage:"), 1);
  // Scripts depend on these. The list may only grow.
  std::istringstream released(
      "-e,--model --layers --heads --width --context --vocab --seed -i,--train-data -j,--val-data -t,--seq-len "
      "-b,--micro-batch -d,--batch-tokens --no-shuffle --overfit -x,--steps -l,--lr -u,--warmup -k,--schedule "
      "-q,--final-lr-fraction -c,--weight-decay --beta1 --beta2 --clip -z,--stage --reduce --recompute --device "
      "--precision --attention --threads --timeout --memory-limit --plan --ranks --json -o,--out -n,--checkpoint-every "
      "--keep --resume --stop-after --export -v,--val-every --val-batches -g,--generate -s,--sample-every "
      "--temperature --prompt --trace --kv-heads --mlp-width --export-type --keep-every --resume-from --trust-data "
      "--val-from-start --watch-data");
  Settings settings;
  std::string known;
  for (const Flag& flag : flags_of(settings)) {
    known += cat(" ", flag.letter.empty() ? "" : "-" + flag.letter + ",", "--", flag.name, " ");
    EXPECT_TRUE(has(help, "--" + flag.name + " "));
  }
  for (std::string flag; released >> flag;) EXPECT_TRUE(has(known, " " + flag + " "));
}

}  // namespace
