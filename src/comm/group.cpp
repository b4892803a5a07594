#include "src/comm/group.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <thread>

#include "src/base/host.h"

Group::Group(MPI_Comm communicator, double timeout_seconds) : job(*this), mpi(communicator), timeout(timeout_seconds) {
  MPI_Comm_rank(mpi, &rank_);
  MPI_Comm_size(mpi, &size_);
}

// MPI has only a blocking call for this, so it gets its deadline from another thread.
Group::Group(Group& parent, int color, int key) : job(parent.job), mpi(MPI_COMM_NULL), timeout(parent.timeout) {
  within(
      timeout, [&] { MPI_Comm_split(parent.mpi, color, key, &mpi); }, [&] { give_up("split into shard groups"); });
  MPI_Comm_rank(mpi, &rank_);
  MPI_Comm_size(mpi, &size_);
}

Group::~Group() {
  if (&job != this) MPI_Comm_free(&mpi);
}

// MPI's blocking calls spin, which starves the very ranks that they wait for when ranks outnumber cores.
// So we poll and sleep instead, which also gives every collective a deadline.
void Group::finish(const char* collective) {
  WaitClock waited;
  for (;;) {
    for (int tries = 0, done = 0; tries < 16; ++tries) {
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      if (done) return;
    }
    if (waited.seconds() > timeout) give_up(collective);
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Group::give_up(const char* collective) const {
  abort_job(cat("rank ", job.rank(), " waited more than ", timeout, " s (--timeout) ",
                job.step > 0 ? cat("at step ", job.step.load()) : "before step 1", " for the ", collective,
                ". Another rank is frozen or very slow. Continue with --resume, with a larger --timeout if it was "
                "only slow."));
}

std::optional<Error> agreed_error_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    if (!error.agreed) throw;
    return error;
  }
}

int mpi_count(i64 count) {
  if (count > INT_MAX) abort_job("a layer is too large for MPI's 32-bit counts. Use more ranks and --reduce ordered.");
  return static_cast<int>(count);
}

std::vector<std::string> Group::collect(const std::string& mine) {
  const std::vector<int> lengths = collect(mpi_count(std::ssize(mine)));
  std::vector<int> starts(size_ + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::string joined(starts.back(), '\0');
  if (!joined.empty()) {
    MPI_Iallgatherv(mine.data(), lengths[rank_], MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE, mpi,
                    &request);
    finish("all-gather between hosts");
  }
  std::vector<std::string> all(size_);
  for (int r = 0; r < size_; ++r) all[r] = joined.substr(starts[r], lengths[r]);
  return all;
}

std::vector<float> Group::join_on_leader(std::span<const float> mine) {
  std::vector<float> all(is_leader() ? mine.size() * size_ : 0);
  const int count = mpi_count(std::ssize(mine));
  MPI_Igather(mine.data(), count, MPI_FLOAT, all.data(), count, MPI_FLOAT, 0, mpi, &request);
  finish("gather");
  return all;
}

std::optional<Error> Group::first_error(const std::optional<Error>& mine) {
  const std::string where = job.is_leader() ? "" : cat("on rank ", job.rank(), ", ");
  const std::vector<std::string> messages = collect(mine ? where + mine->what() : "");
  const auto first = std::ranges::find_if(messages, [](const std::string& text) { return !text.empty(); });
  if (first == messages.end()) return {};
  return agreed(Error(*first));
}

void Group::agree(const std::function<void()>& work) {
  std::optional<Error> mine;
  try {
    work();
  } catch (const std::bad_alloc&) {
    mine.emplace("the host is out of memory.");
  } catch (const std::exception& exception) {
    mine.emplace(exception.what());
  }
  if (const std::optional<Error> error = first_error(mine)) throw Error(*error);
}

void Group::on_leader(const std::function<void()>& work) {
  agree(is_leader() ? work : [] {});
}

std::string Group::ask_leader(const std::function<std::string()>& work) {
  std::string answer;
  on_leader([&] { answer = work(); });
  return collect(answer)[0];
}

void Group::require_same(const Facts& facts, const std::string& remedy) {
  std::string joined;
  for (const auto& [name, value] : facts) joined += value + '\0';
  std::istringstream leaders(ask_leader([&] { return joined; }));
  agree([&] {
    for (const auto& [name, value] : facts) {
      std::string expected;
      std::getline(leaders, expected, '\0');
      if (value == expected) continue;
      throw Error("host ", host_name(), ", ", name, " differs from rank 0's: \"", value, "\" against \"", expected,
                  "\". ", remedy);
    }
  });
}
