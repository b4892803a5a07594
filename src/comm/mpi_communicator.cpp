// The collectives through MPI, each made by a host task in the communication stream. On the CPU they work in place.
// A GPU's data is copied to pinned host memory and back. That is slow, but unlike NCCL it lets ranks share a GPU.
#include "src/comm/communicator.h"

namespace {

// Counting in pieces of this size, instead of bytes, lets one collective move up to a terabyte.
constexpr i64 piece_bytes = chunk_size * sizeof(bf16);
int pieces(i64 bytes) { return mpi_count(bytes / piece_bytes); }

// MPI has no bf16, so it is given this function to add with.
void add_bf16(void* terms, void* sums, int* count, MPI_Datatype*) {
  auto* sum = static_cast<bf16*>(sums);
  for (int i = 0; i < *count; ++i) sum[i] = narrow<bf16>(widen(sum[i]) + widen(static_cast<bf16*>(terms)[i]));
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(Device& device, Group& group, i64 largest_bytes) : Communicator(device, group) {
    if (!device.is_host()) staging_ = device.allocate_host(2 * (half_ = largest_bytes));
    MPI_Type_contiguous(piece_bytes, MPI_BYTE, &piece_);
    MPI_Type_commit(&piece_);
    MPI_Op_create(add_bf16, 1, &bf16_sum_);
  }
  ~MpiCommunicator() override {
    host();  // A queued task may still be using these.
    MPI_Type_free(&piece_);
    MPI_Op_free(&bf16_sum_);
  }

  void carry(const Collective& c) override {
    Collective on_host = c;
    if (staging_) {
      if (c.whole.bytes() > half_) throw Error("internal error: a collective is larger than its staging memory.");
      on_host.whole.data = staging_.get();
      on_host.part.data = static_cast<std::byte*>(staging_.get()) + half_;
    }
    if (c.kind == Collective::all_gather) {
      copy(on_host.part, c.part);
    } else if (c.kind == Collective::all_to_all) {
      for (i64 at = c.offset; at < c.whole.size(); at += c.whole.size() / size()) {
        copy(on_host.whole.slice(at, c.part.cols), c.whole.slice(at, c.part.cols));
      }
    } else {
      copy(on_host.whole, c.whole);
    }
    device_.call_on_host([=, this] { exchange(on_host); });
    c.kind == Collective::all_to_all ? copy(c.part, on_host.part) : copy(c.whole, on_host.whole);
  }

 private:
  void exchange(const Collective& c) {
    const Type type = c.whole.type;
    const Tensor mine = c.whole.slice(c.whole.size() / size() * rank(), c.whole.size() / size());
    MPI_Datatype number = type == Type::f32 ? MPI_FLOAT : type == Type::bf16 ? MPI_UINT16_T : MPI_INT64_T;
    MPI_Op sum = type == Type::bf16 ? bf16_sum_ : MPI_SUM;
    std::vector<int> counts(size(), pieces(c.part.bytes() / size())), from(size()), to(size());

    switch (c.kind) {
      case Collective::all_gather:
        MPI_Iallgather(c.part.data == mine.data ? MPI_IN_PLACE : c.part.data, pieces(mine.bytes()), piece_,
                       c.whole.data, pieces(mine.bytes()), piece_, group_.mpi, &group_.request);
        break;
      case Collective::all_to_all:
        for (int r = 0; r < size(); ++r) {
          from[r] = pieces(r * mine.bytes() + c.offset * size_of(type));
          to[r] = r * counts[r];
        }
        MPI_Ialltoallv(c.whole.data, counts.data(), from.data(), piece_, c.part.data, counts.data(), to.data(), piece_,
                       group_.mpi, &group_.request);
        break;
      case Collective::reduce_scatter:
        MPI_Ireduce_scatter_block(MPI_IN_PLACE, c.whole.data, mpi_count(mine.size()), number, sum, group_.mpi,
                                  &group_.request);
        break;
      case Collective::all_reduce:
        MPI_Iallreduce(MPI_IN_PLACE, c.whole.data, mpi_count(c.whole.size()), number, sum, group_.mpi, &group_.request);
    }
    group_.finish(c.name());
    // MPI leaves the result of a reduce-scatter at the start of the array.
    if (c.kind == Collective::reduce_scatter) std::memmove(mine.data, c.whole.data, mine.bytes());
  }

  Allocation staging_{nullptr, nullptr};  // Its two halves hold `whole` and `part`.
  i64 half_ = 0;
  MPI_Datatype piece_{};
  MPI_Op bf16_sum_{};
};

}  // namespace

std::unique_ptr<Communicator> connect_with_mpi(Device& device, Group& group, i64 largest_bytes) {
  return std::make_unique<MpiCommunicator>(device, group, largest_bytes);
}
