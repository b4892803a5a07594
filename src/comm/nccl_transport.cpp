// Collectives through NCCL, from GPU to GPU: one communicator, one stream, one calling thread.
#include <nccl.h>

#include "kernels/cuda/device.h"
#include "src/comm/communicator.h"
#include "src/comm/watchdog.h"

static std::string failure_text(ncclResult_t status) {
  return cat("NCCL's \"", ncclGetErrorString(status), "\" (NCCL_DEBUG=WARN tells more)");
}

namespace {

ncclDataType_t datatype(Type type) {
  return type == Type::f32 ? ncclFloat32 : type == Type::bf16 ? ncclBfloat16 : ncclInt64;
}

class NcclTransport final : public Transport {
 public:
  NcclTransport(CudaDevice& device, Group& group, int gpu_index)
      : rank_(group.rank()),
        ranks_(group.size()),
        stream_(device.comm_stream()),
        watchdog_(group, gpu_index, [this] { return fault(); }) {
    ncclUniqueId id{};
    group.on_leader([&] { CHECK(ncclGetUniqueId(&id)); });
    id = group.collect(id)[0];
    group.agree([&] {
      watchdog_.watch("start of NCCL", stream_, [&] {
        ncclComm_t made = nullptr;
        CHECK(ncclCommInitRank(&made, ranks_, id, rank_));
        owner_.reset(made);
        comm_ = made;
      });
    });
  }

  void all_gather(const Tensor& whole, const Tensor& mine) override {
    watchdog_.watch("NCCL all-gather", stream_, [&] {
      CHECK(ncclAllGather(mine.data, whole.data, mine.size(), datatype(whole.type), comm_, stream_));
    });
  }

  // A send and a receive for each peer is all that ncclAlltoAll does, and works in older versions too.
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) override {
    watchdog_.watch("NCCL all-to-all of gradients", stream_, [&] {
      CHECK(ncclGroupStart());
      for (int peer = 0; peer < ranks_; ++peer) {
        const Tensor outgoing = whole.slice(whole.size() / ranks_ * peer + offset, received.cols);
        CHECK(ncclSend(outgoing.data, received.cols, datatype(whole.type), peer, comm_, stream_));
        CHECK(ncclRecv(received.row_range(peer, 1).data, received.cols, datatype(whole.type), peer, comm_, stream_));
      }
      CHECK(ncclGroupEnd());
    });
  }

  void reduce_scatter(const Tensor& whole) override {
    const Tensor mine = whole.slice(whole.size() / ranks_ * rank_, whole.size() / ranks_);
    watchdog_.watch("NCCL reduce-scatter", stream_, [&] {
      CHECK(ncclReduceScatter(whole.data, mine.data, mine.size(), datatype(whole.type), ncclSum, comm_, stream_));
    });
  }

  void all_reduce(const Tensor& values) override {
    watchdog_.watch("NCCL all-reduce", stream_, [&] {
      CHECK(ncclAllReduce(values.data, values.data, values.size(), datatype(values.type), ncclSum, comm_, stream_));
    });
  }

 private:
  const char* fault() const {
    ncclResult_t status = ncclSuccess;
    if (ncclComm_t comm = comm_) ncclCommGetAsyncError(comm, &status);
    return status == ncclSuccess || status == ncclInProgress ? nullptr : ncclGetErrorString(status);
  }

  const int rank_, ranks_;
  cudaStream_t stream_;
  Owned<ncclComm_t, ncclCommDestroy> owner_;
  std::atomic<ncclComm_t> comm_{nullptr};  // The watchdog reads it too.
  Watchdog watchdog_;
};

}  // namespace

std::unique_ptr<Transport> make_nccl_transport(CudaDevice& device, Group& group, int gpu_index) {
  return std::make_unique<NcclTransport>(device, group, gpu_index);
}
