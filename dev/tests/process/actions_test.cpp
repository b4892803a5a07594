// Random sequences of what people do with a few runs and exports. After each action the last good model is still there
// and loads, even if it is LoRA over a base that has since been pruned or replaced, and status 0 means that the run
// finished, or was stopped and saved. SEED picks the sequence, and ACTIONS sets its length.
#include <csignal>
#include <set>

#include "dev/tests/process/process.h"
#include "kernels/numerics.h"
#include "src/checkpoint/checkpoint.h"

namespace {

struct RunState {
  std::string out, word;  // The word names its tokenizer.
  i64 good_step = -1;     // Its newest checkpoint from before any divergence.
  bool finished = false, diverged = false;
  std::string id = out;   // This stays when its folder is moved.
  std::string base = {};  // For a LoRA run, the --model that it started from.
};

struct ExportState {
  std::string name, owner = {};
  std::map<std::string, std::string> files = {};
  bool edited = false;
};

class Actions : public ProcessTest {
 protected:
  int draw(int below) { return static_cast<int>(random_.at(draws_++).bits % below); }

  i64 newest_step(const RunState& of) const {
    const std::vector<i64> steps = saved_steps(of.out);
    return steps.empty() ? 0 : steps.back();
  }

  // Its loss must be no worse than that of a model that has just begun.
  void expect_good(const std::string& model, const std::string& word) {
    prepare("check", word);
    EXPECT_LT(loss_of(model, "-j check/val.bin"), std::log(131) + 0.1) << model;
  }

  // `may_write` says whether the job had the right to write there.
  void check_export(ExportState& target, const RunState& by, bool may_write, bool must_write) {
    const auto now = contents(target.name);
    const bool is_allowed =
        may_write && !target.edited && (by.finished || target.files.empty() || target.owner == by.id);
    if (must_write && is_allowed && by.finished) {
      EXPECT_FALSE(now.empty());
    }
    if (now == target.files) return;
    ASSERT_TRUE(is_allowed) << target.name << " was replaced";
    EXPECT_TRUE(has(now.at("vocab.json"), by.word));
    expect_good(target.name, by.word);
    target.files = now;
    target.owner = by.id;
  }

  // One job on a run, started as a job script would: with all of its flags, and --resume.
  void train(const std::string& action, RunState& state, ExportState& target) {
    const i64 from = newest_step(state);
    const bool is_endless = action == "signal", ruins = action == "diverge" || state.diverged;
    const i64 steps = is_endless && !ruins ? 1'000'000 : from + (ruins ? 30 : 4 + draw(5));
    std::string flags = cat(small_on_tokens, "-o ", state.out, " --resume --export ", target.name, " -x ", steps,
                            " -k constant -u 0 -v 0 -g 0 -l ", ruins ? 1000 : 0.003, " --seed ", state.id.substr(4));
    flags += cat(" -n ", 1 + draw(3), " --keep ", 1 + draw(2));
    flags += cat(" -z ", draw(4));
    if (!state.base.empty()) flags += cat(" --lora-rank 2 -e ", state.base);
    if (action == "stop" && !ruins) flags += cat(" --stop-after ", from + 1 + draw(3));
    const bool kills = action == "kill";
    const int ranks = 1 + draw(2);
    // A killed job may have logged the step that we are about to wait for.
    if (is_endless) fs::remove(folder / state.out / "metrics.jsonl");
    start(ranks, flags, kills ? cat("export LD_PRELOAD=$FAULTS FAULT_PATH=_ FAULT_KILL=", 1 + draw(60)) : "");
    if (steps == 1'000'000 && wait_for_step(state.out, from + 1)) send_signal(pid_of(draw(ranks)), SIGTERM);
    const Outcome outcome = finish();
    SCOPED_TRACE(flags + "\n" + outcome.out + outcome.err);

    const bool must_refuse = target.edited || target.name == state.base || (from > 0 && state.word != word_);
    const bool was_killed = kills && outcome.status > 2;
    if (!was_killed) {
      ASSERT_EQ(outcome.status, must_refuse ? 2 : ruins ? 1 : 0);
    }
    const i64 reached = newest_step(state);
    if (must_refuse) {
      EXPECT_EQ(reached, from);
    } else if (reached > from) {
      state.word = word_;
      state.diverged = ruins;
      state.finished = reached == steps && !ruins;
      if (!ruins) state.good_step = reached;
    }
    if (outcome.status == 0) {
      EXPECT_EQ(events(state.out, "end").at(0)["step"], reached);
      EXPECT_TRUE(reached == steps || has(outcome.out, "Stopped and saved"));
    }
    seen_.insert(cat(action, " ", was_killed ? "killed" : cat(outcome.status)));
    check_export(target, state, !must_refuse && !ruins, outcome.status == 0);
    if (outcome.status == 0 && !state.base.empty() && from > 0) seen_.insert("lora resumed");
    if (outcome.status == 0 && state.out != state.id && from > 0) seen_.insert("moved resumed");
    for (const RunState& any : runs_) {
      if (any.good_step >= 0 && (&any == &state || !any.base.empty()))
        expect_good(checkpoint_folder(any.out, any.good_step), any.word);
    }
  }

  // Starts a LoRA run, over the other run's newest checkpoint or over an export.
  void adapt(RunState& state, ExportState& target) {
    const RunState& other = runs_[&state == runs_];
    const ExportState& exported = exports_[&target == exports_];
    const bool has_checkpoint = other.good_step > 0 && !other.diverged && other.base.empty() && other.word == word_;
    const bool has_export = !exported.edited && !exported.files.empty() && has(exported.files.at("vocab.json"), word_);
    if (target.edited || (!has_checkpoint && !has_export)) return;
    state = {cat("run_", ++started_), word_};
    state.base = has_checkpoint && (!has_export || draw(2)) ? other.out : exported.name;
    train("stop", state, target);
  }

  void move(RunState& state) {
    if (!fs::exists(folder / state.out)) return;
    fs::rename(folder / state.out, folder / (state.out + "m"));
    state.out += "m";
  }

  void export_newest(const RunState& state, ExportState& target) {
    if (newest_step(state) == 0 || (state.diverged && target.files.empty())) return;
    const Outcome outcome = run(1 + draw(2), cat("-e ", state.out, " -x 0 -n 0 -g 0 --export ", target.name));
    SCOPED_TRACE(outcome.out + outcome.err);
    const bool is_others = !target.files.empty() && target.owner != state.id && !state.finished;
    if (target.edited || state.diverged || is_others) {
      EXPECT_EQ(outcome.status, 2);
    } else if (state.finished || target.files.empty()) {
      EXPECT_EQ(outcome.status, 0);
    }
    seen_.insert(cat("export ", outcome.status));
    check_export(target, state, outcome.status == 0, outcome.status == 0);
  }

  // The first time, the user changes one of its files. The second time, they move the whole of it away.
  void edit(ExportState& target) {
    if (target.edited) {
      fs::remove_all(folder / target.name);
      target = {target.name};
    } else if (!target.files.empty()) {
      const std::string name = draw(2) ? "vocab.json" : "model.safetensors";
      fs::remove(folder / target.name / name);
      put(folder / target.name / name, target.files.at(name) + " ");
      target.files = contents(target.name);
      target.edited = true;
    }
  }

  void act() {
    constexpr const char* actions[] = {"start",   "finish", "finish", "stop", "stop",    "signal", "kill",  "kill",
                                       "diverge", "export", "export", "edit", "prepare", "adapt",  "adapt", "move"};
    std::string action = actions[draw(std::size(actions))];
    RunState& state = runs_[draw(2)];
    ExportState& target = exports_[draw(2)];
    // After a refusal, people mostly put right what was refused.
    if (target.edited && draw(3) == 0) action = "edit";
    if ((state.diverged || (state.good_step >= 0 && state.word != word_)) && draw(3) == 0) action = "start";
    if (action == "diverge" && !state.base.empty()) action = "finish";  // The frozen norm and head bound LoRA's loss.
    SCOPED_TRACE(cat(action, " ", state.out, " ", target.name));

    if (action == "start") state = {cat("run_", ++started_), word_};
    if (action == "prepare") {
      word_ = word_ == "first" ? "second" : "first";
      prepare("data", word_);
    } else if (action == "edit") {
      edit(target);
    } else if (action == "adapt") {
      adapt(state, target);
    } else if (action == "move") {
      move(state);
    } else if (action == "export") {
      export_newest(state, target);
    } else {
      train(action, state, target);
    }
    for (const ExportState& any : exports_) EXPECT_TRUE(contents(any.name) == any.files) << any.name;
  }

  const Random random_{std::getenv("SEED") ? std::stoull(variable("SEED")) : 1};
  int draws_ = 0, started_ = 2;
  std::string word_ = "first";
  RunState runs_[2] = {{"run_1", word_}, {"run_2", word_}};
  ExportState exports_[2] = {{"model_a"}, {"model_b"}};
  std::set<std::string> seen_;
};

TEST_F(Actions, NoSequenceLosesTheLastGoodModel) {
  prepare("data", word_);
  const int wanted = std::getenv("ACTIONS") ? std::stoi(variable("ACTIONS")) : 70;
  for (int done = 0; done < wanted && !HasFailure(); ++done) act();
  if (std::getenv("ACTIONS") || std::getenv("SEED")) return;
  // The usual sequence must meet each of these, or it would show little.
  for (const char* outcome : {"finish 0", "finish 2", "stop 0", "signal 0", "kill killed", "diverge 1", "export 0",
                              "export 2", "lora resumed", "moved resumed"})
    EXPECT_TRUE(seen_.contains(outcome)) << outcome;
}

}  // namespace
