#include "src/checkpoint/save.h"

#include "src/base/host.h"

using namespace std::chrono_literals;

Save::Save(const Layout& layout, Group& group, fs::path run, i64 step, StateReader read, Commit commit)
    : layout_(layout), group_(group), run_(std::move(run)), step_(step), commit_(std::move(commit)) {
  start_writer([this, read = std::move(read)] { shard_ = write_shard(layout_, group_.rank(), read, run_, step_); });
}

// A call to a dead mount never returns, and the main thread may be stuck in one too, since the metrics go to the same
// disk. So the time limit is kept by a third thread. It starts anew with every call that does return.
void Save::start_writer(std::function<void()> work) {
  const auto give_up = [this] {
    abort_job(cat("rank ", group_.job.rank(), " waited more than ", group_.timeout, " s (--timeout) for the disk of ",
                  run_.string(), ", while it saved step ", step_, ". Earlier checkpoints are unharmed. Check that ",
                  "disk on host ", host_name(), ", and continue with --resume."));
  };
  writer_ = std::async(std::launch::async, [this, give_up, work = std::move(work)] {
    within(group_.timeout, work, give_up, &disk_calls_of_this_thread());
  });
}

// No rank stays long in one collective, however slow another's disk is, so that does not count towards --timeout.
bool Save::wait(double seconds) {
  const auto start = std::chrono::steady_clock::now();
  struct Note {
    bool is_busy, has_time;
  };
  while (stage_ != Stage::over) {
    const bool is_busy = writer_.valid() && writer_.wait_for(seconds > 0 ? 10ms : 0ms) == std::future_status::timeout;
    const std::vector<Note> notes = group_.collect(Note{is_busy, seconds_since(start) < seconds});
    if (std::ranges::none_of(notes, &Note::is_busy)) begin_next_stage();
    if (!std::ranges::all_of(notes, &Note::has_time)) break;
  }
  return stage_ == Stage::over;
}

void Save::begin_next_stage() {
  // `get` throws whatever the writer threw.
  const std::optional<Error> error = agreed_error_of([&] {
    group_.agree([&] {
      if (writer_.valid()) writer_.get();
    });
  });
  if (!failure) failure = error;

  if (!failure && stage_ == Stage::writing) {
    stage_ = Stage::committing;
    const std::vector<i64> sizes = group_.collect(shard_.bytes);
    const std::vector<std::string> checksums = group_.collect(shard_.checksum);
    if (group_.is_leader()) start_writer([=, this] { commit_(describe_shards(layout_, sizes, checksums)); });
  } else if (failure && stage_ != Stage::clearing) {
    stage_ = Stage::clearing;
    // If the disk is full, this is what the next save needs.
    if (group_.is_leader()) start_writer([this] { remove_temporaries(run_); });
  } else {
    stage_ = Stage::over;
  }
}
