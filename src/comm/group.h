// The ranks that train one model, as their hosts see each other: MPI, on host memory.
//
// Every call here is a collective, and ends the job if the others do not join it within the time limit.
// One thread at a time may call, and all ranks in the same order; Communicator::host() sees to that.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/error.h"
#include "kernels/tensor.h"

class Group {
 public:
  // Takes an MPI_Comm, as MPI_Comm_c2f gives it, so that this header needs no MPI. Nothing else is ever used,
  // so a group can be the data-parallel axis of a larger job.
  explicit Group(int communicator);
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_leader() const { return rank_ == 0; }

  // Everyone's value, in the order of the ranks.
  std::vector<std::string> collect(const std::string& mine);
  template <class Value>
  std::vector<Value> collect(Value mine) {
    std::vector<Value> all(size_);
    collect_bytes(all.data(), &mine, sizeof(Value));
    return all;
  }

  // If any rank has an error, all get that of the lowest such rank, marked as agreed.
  std::optional<Error> first_error(const std::optional<Error>& mine);
  // Runs work that makes no collective. If it throws on any rank, all ranks throw the same error.
  void agree(const std::function<void()>& work);
  // The same for work that only the leader does. All ranks get its answer.
  std::string ask_leader(const std::function<std::string()>& work);
  void on_leader(const std::function<void()>& work);

  // Communicator describes these. Their sizes are whole chunks, except for all_reduce.
  void all_gather(const Tensor& whole, const Tensor& mine);
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset);
  void reduce_scatter(const Tensor& whole);
  void all_reduce(const Tensor& values);
  void gather_on_leader(void* whole, const Tensor& mine);

  void set_timeout(double seconds) { timeout_ = seconds; }
  double timeout() const { return timeout_; }
  void set_step(i64 step) { step_ = step; }  // For the message below.
  [[noreturn]] void give_up(const std::string& collective) const;

 private:
  struct Mpi;
  void collect_bytes(void* all, const void* mine, int bytes);

  std::unique_ptr<Mpi> mpi_;
  int rank_ = 0, size_ = 1;
  std::atomic<double> timeout_{600};
  std::atomic<i64> step_{0};
};
