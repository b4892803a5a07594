#include "dev/tests/process/process.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "src/checkpoint/checkpoint.h"
#include "src/data/text.h"
#include "src/data/vocabulary.h"

bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(240);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  return true;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  if (!value) throw Error(name, " is not set. Run these tests through make.");
  return value;
}

bool send_signal(pid_t pid, int number) {
  EXPECT_GT(pid, 0) << "there is no process to signal";
  return pid > 0 && kill(pid, number) == 0;
}

ProcessTest::ProcessTest() { put(folder / "text.txt", std::string(built_in_text().substr(0, 3500))); }

ProcessTest::~ProcessTest() {
  if (job_ == 0) return;
  for (int rank = 0; pid_of(rank) > 0; ++rank) send_signal(pid_of(rank), SIGKILL);
  finish();
}

void ProcessTest::spawn(const std::string& command) {
  const std::string line = cat("cd ", shell_word(folder), " && exec < /dev/null > stdout 2> stderr && ", command);
  ++jobs_;
  job_ = fork();
  if (job_ != 0) return;
  for (const int number : {SIGINT, SIGHUP}) signal(number, SIG_DFL);
  execl("/bin/bash", "bash", "-c", line.c_str(), nullptr);
  _exit(127);
}

void ProcessTest::start(int ranks, const std::string& flags, const std::string& before) {
  start_on(cat(variable("LAUNCH"), " -np ", ranks), flags, before);
}

void ProcessTest::start_on(const std::string& launcher, const std::string& flags, const std::string& before) {
  const char* slow_saves = saves_are_slowed() ? "export LD_PRELOAD=$FAULTS; " : "";
  const std::string rank = cat("RANK=${PMI_RANK:-$OMPI_COMM_WORLD_RANK}; echo $$ > pid.", jobs_ + 1, ".$RANK; ",
                               slow_saves, before, "\nexec ", shell_word(variable("TRAIN_GPT")), " ", flags);
  spawn(cat("exec ", launcher, " bash -c ", shell_word(rank)));
}

bool ProcessTest::has_ended() {
  if (job_ != 0 && waitpid(job_, &wait_status_, WNOHANG) == job_) job_ = 0;
  return job_ == 0;
}

Outcome ProcessTest::finish() {
  if (!eventually([&] { return has_ended(); })) {
    ADD_FAILURE() << "the job hangs";
    for (int rank = 0; pid_of(rank) > 0; ++rank) send_signal(pid_of(rank), SIGKILL);
    send_signal(job_, SIGKILL);
    eventually([&] { return has_ended(); });
  }
  return {WIFEXITED(wait_status_) ? WEXITSTATUS(wait_status_) : 128 + WTERMSIG(wait_status_), get(folder / "stdout"),
          get(folder / "stderr")};
}

Outcome ProcessTest::run(int ranks, const std::string& flags, const std::string& before) {
  start(ranks, flags, before);
  return finish();
}

Outcome ProcessTest::shell(const std::string& command) {
  spawn(command);
  return finish();
}

std::string ProcessTest::succeed(int ranks, const std::string& flags, const std::string& before) {
  const Outcome outcome = run(ranks, flags, before);
  EXPECT_EQ(outcome.status, 0) << flags << "\n" << outcome.out << outcome.err;
  return outcome.out;
}

std::string ProcessTest::refusal(int ranks, const std::string& flags, int status, const std::string& before) {
  const Outcome outcome = run(ranks, flags, before);
  EXPECT_EQ(outcome.status, status) << flags << "\n" << outcome.err;
  EXPECT_EQ(occurrences(outcome.err, "train_gpt: "), 1) << flags << "\n" << outcome.err;
  return outcome.err;
}

pid_t ProcessTest::pid_of(int rank) const {
  pid_t pid = 0;
  std::ifstream(folder / cat("pid.", jobs_, ".", rank)) >> pid;
  return pid;
}

bool ProcessTest::wait_for_step(const std::string& out, i64 step) {
  const auto reached = [&] {
    return occurrences(get(folder / out / "metrics.jsonl"), cat("\"step\",\"step\":", step, ",")) > 0;
  };
  return eventually([&] { return has_ended() || reached(); }) && job_ != 0;
}

std::vector<Json> ProcessTest::events(const std::string& out, const std::string& kind) const {
  std::vector<Json> found;
  std::ifstream file(folder / out / "metrics.jsonl");
  for (std::string line; std::getline(file, line);) {
    const Json event = Json::parse(line);
    if (kind.empty() || event.at("event") == kind) found.push_back(event);
  }
  return found;
}

std::vector<Json> ProcessTest::results(const std::string& out) const {
  std::vector<Json> kept;
  for (Json event : events(out)) {
    for (const char* varying : {"seconds", "tokens_per_second", "bytes_per_rank", "wire_bytes_per_step"})
      event.erase(varying);
    if (event["event"] != "start" && event["event"] != "checkpoint") kept.push_back(event);
  }
  EXPECT_FALSE(kept.empty()) << out;
  return kept;
}

std::vector<std::string> ProcessTest::listing(const std::string& path) const {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder / path)) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

std::map<std::string, std::string> ProcessTest::contents(const std::string& path) const {
  std::map<std::string, std::string> files;
  if (!fs::exists(folder / path)) return files;
  for (const std::string& name : listing(path)) {
    if (fs::is_regular_file(folder / path / name)) files[name] = get(folder / path / name);
  }
  return files;
}

std::vector<i64> ProcessTest::saved_steps(const std::string& out) const {
  const std::vector<i64> newest_first = list_checkpoints(folder / out);
  return {newest_first.rbegin(), newest_first.rend()};
}

double ProcessTest::loss_of(const std::string& model, const std::string& flags) {
  fs::remove_all(folder / "scored");
  succeed(1, cat("-e ", shell_word(model), " -x 0 -n 0 -g 0 --val-batches 16 -o scored ", flags));
  const std::vector<Json> scores = events("scored", "val");
  return scores.empty() || scores[0]["loss"].is_null() ? NAN : scores[0]["loss"].get<double>();
}

void ProcessTest::prepare(const std::string& out, const std::string& word) {
  Json vocab;
  for (int token = 0; token < 131; ++token) vocab[cat(word, token)] = token;
  put(folder / out / "vocab.json", vocab.dump());
  const u64 fingerprint = Vocabulary(folder / out, 131).fingerprint();
  const std::string_view text = built_in_text();
  for (const auto& [name, part] : {std::pair{"train.bin", text.substr(0, 3150)}, {"val.bin", text.substr(3150, 350)}}) {
    std::string bytes = token_file({part.begin(), part.end()});
    std::memcpy(&bytes[16], &fingerprint, sizeof fingerprint);
    put(folder / out / name, bytes);
  }
}

Outcome ProcessTest::follow(const std::string& text, const std::string& more_flags) {
  const size_t begin = text.rfind("\n  ");
  EXPECT_NE(begin, std::string::npos) << text;
  std::string command = text.substr(begin + 3, text.size() - begin - 4);
  if (command.starts_with("mpirun")) command.replace(0, 6, variable("LAUNCH"));
  return shell(command + " " + more_flags);
}
