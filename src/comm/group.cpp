#include "src/comm/group.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <numeric>
#include <thread>

#include "kernels/numerics.h"
#include "src/comm/job.h"

namespace {

// MPI counts are ints. Counting in pieces of this size lets a collective move up to a terabyte.
constexpr i64 piece_bytes = chunk_size * sizeof(bf16);

int as_count(i64 count) {
  if (count > INT_MAX) abort_job("a layer is too large for MPI's 32-bit counts. Use --reduce ordered.");
  return static_cast<int>(count);
}
int pieces(i64 bytes) { return as_count(bytes / piece_bytes); }

void add_bf16(void* terms, void* sums, int* count, MPI_Datatype*) {
  auto* sum = static_cast<bf16*>(sums);
  for (int i = 0; i < *count; ++i) sum[i] = narrow<bf16>(widen(sum[i]) + widen(static_cast<bf16*>(terms)[i]));
}

MPI_Datatype datatype(Type type) {
  return type == Type::f32 ? MPI_FLOAT : type == Type::bf16 ? MPI_UINT16_T : MPI_INT64_T;
}

}  // namespace

struct Group::Mpi {
  Group& group;
  MPI_Comm comm;
  MPI_Datatype piece{};
  MPI_Op bf16_sum{};
  MPI_Request request{};

  MPI_Op sum(Type type) const { return type == Type::bf16 ? bf16_sum : MPI_SUM; }

  // MPI's blocking calls spin, which starves the very ranks they wait for when ranks outnumber cores.
  // So every collective is started without blocking and polled here, where the deadline is too.
  void finish(const char* collective) {
    const auto start = std::chrono::steady_clock::now();
    for (;;) {
      for (int tries = 0, done = 0; tries < 16; ++tries) {
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        if (done) return;
      }
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
      if (waited.count() > group.timeout()) group.give_up(collective);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
};

Group::Group(int communicator) : mpi_(new Mpi{*this, MPI_Comm_f2c(communicator)}) {
  MPI_Comm_rank(mpi_->comm, &rank_);
  MPI_Comm_size(mpi_->comm, &size_);
  MPI_Type_contiguous(piece_bytes, MPI_BYTE, &mpi_->piece);
  MPI_Type_commit(&mpi_->piece);
  MPI_Op_create(add_bf16, 1, &mpi_->bf16_sum);
}

Group::~Group() {
  MPI_Type_free(&mpi_->piece);
  MPI_Op_free(&mpi_->bf16_sum);
}

void Group::give_up(const std::string& collective) const {
  abort_job(cat(
      "rank ", rank_, " waited more than ", timeout(), " s (--timeout) ",
      step_ > 0 ? cat("at step ", step_.load()) : "before step 1", " for the ", collective,
      ". Another rank is frozen or very slow. Continue with --resume, with a larger --timeout if it was only slow."));
}

void Group::collect_bytes(void* all, const void* mine, int bytes) {
  MPI_Iallgather(mine, bytes, MPI_BYTE, all, bytes, MPI_BYTE, mpi_->comm, &mpi_->request);
  mpi_->finish("all-gather between hosts");
}

std::vector<std::string> Group::collect(const std::string& mine) {
  const std::vector<int> lengths = collect(static_cast<int>(mine.size()));
  std::vector<int> starts(size_ + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  std::string joined(starts.back(), '\0');
  if (!joined.empty()) {
    MPI_Iallgatherv(mine.data(), lengths[rank_], MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE,
                    mpi_->comm, &mpi_->request);
    mpi_->finish("all-gather between hosts");
  }
  std::vector<std::string> all(size_);
  for (int r = 0; r < size_; ++r) all[r] = joined.substr(starts[r], lengths[r]);
  return all;
}

std::optional<Error> Group::first_error(const std::optional<Error>& mine) {
  const std::vector<std::string> messages = collect(std::string(mine ? mine->what() : ""));
  const auto first = std::find_if(messages.begin(), messages.end(), [](const auto& text) { return !text.empty(); });
  if (first == messages.end()) return {};
  return agreed(Error(first == messages.begin() ? "" : cat("on rank ", first - messages.begin(), ", "), *first));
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
  agree([&] {
    if (is_leader()) work();
  });
}

std::string Group::ask_leader(const std::function<std::string()>& work) {
  std::string answer;
  on_leader([&] { answer = work(); });
  return collect(answer)[0];
}

void Group::all_gather(const Tensor& whole, const Tensor& mine) {
  const bool in_place = mine.data == whole.slice(rank_ * mine.size(), 0).data;
  MPI_Iallgather(in_place ? MPI_IN_PLACE : mine.data, pieces(mine.bytes()), mpi_->piece, whole.data,
                 pieces(mine.bytes()), mpi_->piece, mpi_->comm, &mpi_->request);
  mpi_->finish("all-gather");
}

void Group::all_to_all(const Tensor& received, const Tensor& whole, i64 offset) {
  const int count = pieces(received.bytes() / size_);
  std::vector<int> counts(size_, count), from(size_), to(size_);
  for (int r = 0; r < size_; ++r) {
    from[r] = pieces(whole.bytes() / size_ * r + offset * size_of(whole.type));
    to[r] = r * count;
  }
  MPI_Ialltoallv(whole.data, counts.data(), from.data(), mpi_->piece, received.data, counts.data(), to.data(),
                 mpi_->piece, mpi_->comm, &mpi_->request);
  mpi_->finish("all-to-all of gradients");
}

void Group::reduce_scatter(const Tensor& whole) {
  const Tensor mine = whole.slice(whole.size() / size_ * rank_, whole.size() / size_);
  MPI_Ireduce_scatter_block(MPI_IN_PLACE, whole.data, as_count(mine.size()), datatype(whole.type),
                            mpi_->sum(whole.type), mpi_->comm, &mpi_->request);
  mpi_->finish("reduce-scatter");
  std::memmove(mine.data, whole.data, mine.bytes());  // MPI leaves the result at the start.
}

void Group::all_reduce(const Tensor& values) {
  MPI_Iallreduce(MPI_IN_PLACE, values.data, as_count(values.size()), datatype(values.type), mpi_->sum(values.type),
                 mpi_->comm, &mpi_->request);
  mpi_->finish("all-reduce");
}

void Group::gather_on_leader(void* whole, const Tensor& mine) {
  MPI_Igather(mine.data, pieces(mine.bytes()), mpi_->piece, whole, pieces(mine.bytes()), mpi_->piece, 0, mpi_->comm,
              &mpi_->request);
  mpi_->finish("gather");
}
