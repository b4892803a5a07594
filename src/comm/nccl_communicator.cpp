// The collectives through NCCL, from GPU to GPU. There is one stream and one calling thread, even where hybrid sharding
// has two communicators. So the collectives run in the same order on every rank, and cannot deadlock each other.
#include <nccl.h>

#include "kernels/cuda/device.h"
#include "src/comm/communicator.h"
#include "src/comm/watchdog.h"

static std::string failure_text(ncclResult_t status) {
  return cat("NCCL's \"", ncclGetErrorString(status), "\" (", ncclGetLastError(nullptr),
             "; NCCL_DEBUG=WARN tells more)");
}

namespace {

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(CudaDevice& device, Group& group, int gpu_index)
      : Communicator(device, group),
        stream_(device.comm_stream()),
        watchdog_(group, gpu_index, [this] { return fault(); }) {
    ncclUniqueId id{};
    group.job.agree([&] {
      if (group.is_leader()) CHECK(ncclGetUniqueId(&id));
    });
    id = group.collect(id)[0];
    watchdog_.watch("start", stream_, [&] {
      // The other ranks are waiting for this one inside the same call, so there is nobody to agree with.
      ncclComm_t made = nullptr;
      if (const ncclResult_t status = ncclCommInitRank(&made, size(), id, rank()); status != ncclSuccess) {
        abort_job(cat("on rank ", group.job.rank(), ", NCCL could not start: ", failure_text(status),
                      ". Every rank must see all of its host's GPUs: with srun, add --gpu-bind=none. In a container, "
                      "NCCL also needs shared memory (docker run --shm-size 1g)."));
      }
      owner_.reset(made);
      comm_ = made;
    });
  }

  void carry(const Collective& c) override {
    watchdog_.watch(c.name(), stream_, [&] { start(c); });
  }

 private:
  void start(const Collective& c) {
    const Tensor& whole = c.whole;
    const i64 share = whole.size() / size();
    const ncclDataType_t type = whole.type == Type::f32    ? ncclFloat
                                : whole.type == Type::bf16 ? ncclBfloat16
                                                           : ncclInt64;
    switch (c.kind) {
      case Collective::all_gather: CHECK(ncclAllGather(c.part.data, whole.data, share, type, comm_, stream_)); break;
      case Collective::all_to_all:
        // A send and a receive for each peer is all that ncclAlltoAll does, and older versions have these.
        CHECK(ncclGroupStart());
        for (int peer = 0; peer < size(); ++peer) {
          CHECK(ncclSend(whole.slice(share * peer + c.offset, 0).data, c.part.cols, type, peer, comm_, stream_));
          CHECK(ncclRecv(c.part.row_range(peer, 1).data, c.part.cols, type, peer, comm_, stream_));
        }
        CHECK(ncclGroupEnd());
        break;
      case Collective::reduce_scatter:
        CHECK(ncclReduceScatter(whole.data, whole.slice(share * rank(), 0).data, share, type, ncclSum, comm_, stream_));
        break;
      case Collective::all_reduce:
        CHECK(ncclAllReduce(whole.data, whole.data, whole.size(), type, ncclSum, comm_, stream_));
    }
  }

  std::string fault() const {
    ncclResult_t status = ncclSuccess;
    if (ncclComm_t comm = comm_) ncclCommGetAsyncError(comm, &status);
    return status == ncclSuccess || status == ncclInProgress ? "" : failure_text(status);
  }

  cudaStream_t stream_;
  Owned<ncclComm_t, ncclCommDestroy> owner_;
  std::atomic<ncclComm_t> comm_{nullptr};  // The watchdog's thread reads it too.
  Watchdog watchdog_;
};

}  // namespace

std::unique_ptr<Communicator> connect_with_nccl(CudaDevice& device, Group& group, int gpu_index) {
  return std::make_unique<NcclCommunicator>(device, group, gpu_index);
}
