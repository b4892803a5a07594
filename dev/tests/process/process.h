// Runs train_gpt as real processes, in the test's own folder. dev/tests/run.sh sets the variables:
//   LAUNCH  the launcher    TRAIN_GPT  the executable    FAULTS  the library made from faults.cpp
//   AMX_STAND_IN  the library made from dev/emulator/amx
#pragma once

#include <sys/types.h>

#include "dev/tests/scratch.h"
#include "src/base/json.h"
#include "src/base/words.h"

// A model that trains in about a millisecond a step, at sizes that nothing divides. An epoch is 45 steps.
inline const std::string small =
    "--layers 3 --heads 3 --width 9 --context 7 --vocab 131 -b 2 -d 70 -i text.txt -g 4 --val-batches 3 ";

// The same on the files that ProcessTest::prepare writes into the folder `data`.
inline const std::string small_on_tokens =
    "--layers 3 --heads 3 --width 9 --context 7 --vocab 131 -b 2 -d 70 -i data/train.bin -j data/val.bin -g 4 ";

// Shell code that gives a rank some of the faults in faults.cpp.
inline std::string fault(const std::string& settings) { return "export LD_PRELOAD=$FAULTS " + settings; }

std::string variable(const char* name);
// The tests of kills, signals and full disks run a second time with FAULT_SLOW set, so that a save is always in flight.
inline bool saves_are_slowed() { return std::getenv("FAULT_SLOW") != nullptr; }

// Signals one process, and says whether it was there. A rank that never started has the id 0, which `kill` takes to
// mean the caller's whole process group, with make and whatever ran it. Here that id fails the test instead.
bool send_signal(pid_t pid, int number);

struct Outcome {
  int status;
  std::string out, err;
};

class ProcessTest : public ScratchTest {
 protected:
  ProcessTest();
  ~ProcessTest() override;

  // `before` is shell code that each rank runs first. It can read $RANK.
  void start(int ranks, const std::string& flags, const std::string& before = "");
  void start_on(const std::string& launcher, const std::string& flags, const std::string& before = "");
  Outcome finish();
  Outcome run(int ranks, const std::string& flags, const std::string& before = "");
  Outcome shell(const std::string& command);

  // These fail the test unless the status is the right one.
  std::string succeed(int ranks, const std::string& flags, const std::string& before = "");
  // The one line that was printed.
  std::string refusal(int ranks, const std::string& flags, int status = 2, const std::string& before = "");

  pid_t pid_of(int rank) const;
  pid_t launcher() const { return job_; }
  bool wait_for_step(const std::string& out, i64 step);  // False if the job ends first.

  std::vector<Json> events(const std::string& out, const std::string& kind = "") const;
  // Steps, validations, samples and the final hash, without timings: equal for runs with the same bits.
  std::vector<Json> results(const std::string& out) const;
  std::vector<std::string> listing(const std::string& path) const;
  // The files directly in a folder, by name.
  std::map<std::string, std::string> contents(const std::string& path) const;
  std::vector<i64> saved_steps(const std::string& out) const;  // Oldest first.
  // The loss of a model's weights on text.txt, or on what the flags name.
  double loss_of(const std::string& model, const std::string& flags = "-j text.txt");

  // Writes FOLDER/train.bin, val.bin and vocab.json, as data/prepare.py would. Each word is a tokenizer of 131 tokens.
  void prepare(const std::string& out, const std::string& word);
  // Runs a command that train_gpt printed on the last line of `text`.
  Outcome follow(const std::string& text, const std::string& more_flags = "");

 private:
  void spawn(const std::string& command);
  bool has_ended();

  pid_t job_ = 0;
  int wait_status_ = 0, jobs_ = 0;
};

// Waits for the condition, and returns false only after so long that it must be a hang.
bool eventually(const std::function<bool()>& condition);
