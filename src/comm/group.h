// The ranks that train one model, as their hosts see each other: through MPI, on host memory. This is how ranks
// agree on things, above all on errors. The weights and gradients travel through communicator.h instead.
//
// Every call here is a collective: all ranks must make it, in the same order, and one thread at a time. A rank
// that waits longer than the time limit for the others ends the job.
#pragma once

#include <mpi.h>

#include <atomic>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "kernels/error.h"
#include "kernels/tensor.h"

class Group {
 public:
  // No other MPI communicator is ever used, so a group can be the data-parallel axis of a larger job.
  explicit Group(MPI_Comm communicator, double timeout_seconds = 600);
  // Those of the parent's ranks that name the same `color`, numbered in the order of their keys.
  Group(Group& parent, int color, int key);
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_leader() const { return rank_ == 0; }

  // Returns every rank's value, in the order of the ranks.
  std::vector<std::string> collect(const std::string& mine);
  template <class Value>
  std::vector<Value> collect(Value mine) {
    std::vector<Value> all(size_);
    MPI_Iallgather(&mine, sizeof mine, MPI_BYTE, all.data(), sizeof mine, MPI_BYTE, mpi, &request);
    finish("all-gather between hosts");
    return all;
  }
  template <class Integer>
  Integer sum(Integer mine) {
    const std::vector<Integer> all = collect(mine);
    return std::accumulate(all.begin(), all.end(), Integer{0});
  }
  // Joins the ranks' equally long arrays on the leader. The others get nothing.
  std::vector<float> join_on_leader(std::span<const float> mine);

  // If any rank has an error, all get that of the lowest such rank, marked as agreed.
  std::optional<Error> first_error(const std::optional<Error>& mine);
  // Runs work that makes no collective. If it throws on any rank, all ranks throw the same error.
  void agree(const std::function<void()>& work);
  // The same for work that only the leader does. With ask_leader, all ranks get its answer.
  void on_leader(const std::function<void()>& work);
  std::string ask_leader(const std::function<std::string()>& work);

  // Ranks that differ would hang or, worse, train on. This throws an error that names the first rank and the first
  // fact that differ from the leader's. A fact is a name and a value, and `remedy` ends the message.
  using Facts = std::vector<std::pair<std::string, std::string>>;
  void require_same(const Facts& facts, const std::string& remedy);

  // A collective is started without blocking, on `mpi` with `request`. This then waits for it, up to the time limit.
  void finish(const char* collective);
  [[noreturn]] void give_up(const char* collective) const;

  Group& job;  // The group that this one was split from, or itself. Messages call ranks by their numbers there.
  MPI_Comm mpi;
  MPI_Request request{};
  const double timeout;
  std::atomic<i64> step{0};  // The job's step in progress, for the message about a time-out.

 private:
  int rank_ = 0, size_ = 1;
};

// Runs collective work, and returns its error if all ranks have that. An error of this rank alone is thrown on.
std::optional<Error> agreed_error_of(const std::function<void()>& work);

// Ends all ranks, for a fault that the others cannot know of. Any thread may call it.
[[noreturn]] void abort_job(const std::string& message);

// MPI counts in 32 bits. This ends the job if a count does not fit.
int mpi_count(i64 count);
