// Tests the NCCL stand-in between processes: `mpirun -np 2 nccl_test`, or more ranks. A disagreement between ranks ends
// the process, so those cases are modes: `nccl_test --disagree operation|count|type|direction|order` must fail and
// print "emulator: ranks disagree".
#include <cuda_bf16.h>
#include <mpi.h>
#include <nccl.h>

#include <chrono>
#include <cmath>
#include <cstdlib>
#include <string_view>
#include <thread>

#include "dev/tests/unit/emulator/support.h"

namespace emulator {
namespace {

using Floats = std::vector<float>;

struct World {
  World() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    set_device_count(ranks);
    EXPECT_OK(cudaSetDevice(rank));
  }

  ncclResult_t join(ncclComm_t& joined) const {
    ncclUniqueId id;
    EXPECT_OK(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    return ncclCommInitRank(&joined, ranks, id, rank);
  }

  int rank = 0;
  int ranks = 0;
};

class Nccl : public TwoStreams, protected World {
 protected:
  Nccl() { EXPECT_OK(join(communicator)); }
  ~Nccl() override { EXPECT_OK(ncclCommDestroy(communicator)); }

  // Part p of rank r holds 10 r + p.
  float* numbered_parts() {
    Floats values(ranks);
    for (int part = 0; part < ranks; ++part) values[part] = 10 * rank + part;
    return upload(values);
  }

  ncclComm_t communicator = nullptr;
};

TEST_F(Nccl, GathersInPlaceAndApart) {
  float* values = numbered_parts();
  float* apart = allocate(ranks);
  EXPECT_OK(ncclAllGather(values, apart, 4, ncclUint8, communicator, first));
  EXPECT_OK(ncclAllGather(values + rank, values, 1, ncclFloat, communicator, first));
  for (int r = 0; r < ranks; ++r) {
    EXPECT_EQ(download(apart, ranks)[r], 10 * r);
    EXPECT_EQ(download(values, ranks)[r], 11 * r);
  }
}

TEST_F(Nccl, Sums) {
  float* values = numbered_parts();
  EXPECT_OK(ncclReduceScatter(values, values + rank, 1, ncclFloat, ncclSum, communicator, first));
  EXPECT_EQ(download(values, ranks)[rank], 5 * ranks * (ranks - 1) + ranks * rank);

  auto* wide = upload<int64_t>({-(int64_t{1} << 60) + 1});
  EXPECT_OK(ncclAllReduce(wide, wide, 1, ncclInt64, ncclSum, communicator, first));
  EXPECT_EQ(download(wide, 1)[0], ranks * (-(int64_t{1} << 60) + 1));

  // 256 + 1 rounds back to 256, however often it is done.
  auto* narrow = upload<__nv_bfloat16>({__nv_bfloat16(rank == 0 ? 256.0F : 1.0F)});
  EXPECT_OK(ncclAllReduce(narrow, narrow, 1, ncclBfloat16, ncclSum, communicator, first));
  EXPECT_EQ(static_cast<float>(download(narrow, 1)[0]), 256);
}

TEST_F(Nccl, ExchangesAllToAllInAGroup) {
  float* sent = numbered_parts();
  float* received = allocate(ranks);
  EXPECT_OK(ncclGroupStart());
  for (int peer = 0; peer < ranks; ++peer) {
    EXPECT_OK(ncclSend(sent + peer, 1, ncclFloat, peer, communicator, second));
    EXPECT_OK(ncclRecv(received + peer, 1, ncclFloat, peer, communicator, second));
  }
  EXPECT_OK(ncclGroupEnd());
  for (int r = 0; r < ranks; ++r) EXPECT_EQ(download(received, ranks)[r], 10 * r + rank);
}

TEST_F(Nccl, RunsInCallOrderWhateverTheStreamsAndSeeds) {
  for (int round = 0; round < 6; ++round) {
    float* values = upload(Floats{1, 0, 0});
    set_seed(round + rank);
    EXPECT_OK(ncclAllReduce(values, values + 1, 1, ncclFloat, ncclSum, communicator, second));
    EXPECT_OK(ncclAllReduce(values + 1, values + 2, 1, ncclFloat, ncclSum, communicator, first));
    EXPECT_EQ(download(values, 3)[2], ranks * ranks);
  }
}

TEST_F(Nccl, ShowsPoisonToAnUnorderedReader) {
  bool seen = false;
  for (int seed = 2; seed < 300; seed += 3) {
    float* values = upload(Floats{1, 0, 0});
    set_seed(seed);
    EXPECT_OK(cudaMemcpyAsync(values + 2, values + 1, 4, cudaMemcpyDeviceToDevice, first));
    EXPECT_OK(ncclAllReduce(values, values + 1, 1, ncclFloat, ncclSum, communicator, second));
    seen = std::isnan(download(values, 3)[2]) || seen;
  }
  EXPECT_TRUE(seen);
}

TEST_F(Nccl, RefusesBadArguments) {
  float* values = allocate(2 * ranks);
  const auto reduce = [&](const float* in, float* out, size_t count, ncclRedOp_t op, cudaStream_t stream) {
    return ncclAllReduce(in, out, count, ncclFloat, op, communicator, stream);
  };
  const auto invalid = ncclInvalidArgument;
  EXPECT_REFUSED(reduce(values, values + 1, 2, ncclSum, first), invalid, "overlap");
  EXPECT_REFUSED(reduce(allocate_pinned(1), values, 1, ncclSum, first), invalid, "host pointer");
  EXPECT_REFUSED(reduce(values, values, 1, ncclAvg, first), invalid, "ncclSum");
  EXPECT_REFUSED(reduce(values, values, 1, ncclSum, nullptr), ncclUnhandledCudaError, "default stream");
  float* next_part = values + (rank + 1) % ranks;
  EXPECT_REFUSED(ncclAllGather(next_part, values, 1, ncclFloat, communicator, first), invalid, "overlap");
  EXPECT_REFUSED(ncclReduceScatter(values, next_part, 1, ncclFloat, ncclSum, communicator, first), invalid, "overlap");
  EXPECT_REFUSED(ncclAllGather(allocate(3), values, 3, ncclFloat, communicator, first), invalid, "leaves");
  EXPECT_REFUSED(ncclSend(values, 1, ncclFloat, ranks, communicator, first), invalid, "no rank");
  EXPECT_REFUSED(ncclSend(values, 1, ncclFloat, rank, communicator, first), ncclInvalidUsage, "self");

  EXPECT_OK(ncclGroupStart());
  EXPECT_OK(ncclSend(values, 1, ncclFloat, (rank + 1) % ranks, communicator, first));
  EXPECT_OK(ncclRecv(values, 1, ncclFloat, (rank + 1) % ranks, communicator, first));
  EXPECT_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "overlaps");
  EXPECT_NE(std::string(ncclGetLastError(communicator)).find("overlaps"), std::string::npos);
}

TEST_F(Nccl, RefusesRanksOnOneGpuUnlessTheirHostsDiffer) {
  ncclComm_t shared = nullptr;
  EXPECT_OK(cudaSetDevice(0));
  EXPECT_REFUSED(join(shared), ncclInvalidUsage, "duplicate GPU");
  setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  EXPECT_OK(join(shared));
  EXPECT_OK(ncclCommDestroy(shared));
  unsetenv("NCCL_HOSTID");
}

TEST_F(Nccl, TwoCommunicatorsMayShareAStreamButNotRunAtOnce) {
  ncclUniqueId id;
  EXPECT_OK(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t reversed = nullptr;
  EXPECT_OK(ncclCommInitRank(&reversed, ranks, id, ranks - 1 - rank));
  float *values = numbered_parts(), *gathered = allocate(ranks), *sum = allocate(1);
  EXPECT_OK(ncclAllReduce(values, sum, 1, ncclFloat, ncclSum, communicator, first));
  EXPECT_REFUSED(ncclAllGather(values, gathered, 1, ncclFloat, reversed, second), ncclInvalidUsage, "another stream");
  EXPECT_OK(ncclAllGather(values, gathered, 1, ncclFloat, reversed, first));
  EXPECT_EQ(download(gathered, ranks)[0], 10 * (ranks - 1));
  EXPECT_OK(ncclCommDestroy(reversed));
}

TEST_F(Nccl, AnotherThreadCanWatchAndAbortAStuckOperation) {
  if (rank != 0) return;
  float* value = allocate(1);
  EXPECT_OK(ncclAllReduce(value, value, 1, ncclFloat, ncclSum, communicator, first));
  EXPECT_OK(cudaEventRecord(event, first));
  std::thread watchdog([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    ncclResult_t error = ncclInternalError;
    EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
    EXPECT_OK(ncclCommGetAsyncError(communicator, &error));
    EXPECT_OK(error);
    EXPECT_OK(ncclCommAbort(communicator));
  });
  EXPECT_OK(cudaStreamSynchronize(first));
  watchdog.join();
  communicator = nullptr;
}

// Rank 1 differs from the others in `what`. Returns only if that goes unnoticed.
void disagree(std::string_view what) {
  const World world;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  char* buffer = nullptr;
  EXPECT_OK(world.join(communicator));
  EXPECT_OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  EXPECT_OK(cudaMalloc(&buffer, 4096));
  const auto odd = [&](std::string_view aspect) { return world.rank == 1 && what == aspect; };
  if (what == "direction") {
    EXPECT_OK(ncclSend(buffer, 2, ncclFloat, world.rank == 0 ? 1 : 0, communicator, stream));
  } else if (what == "order") {
    ncclUniqueId id;
    ncclComm_t own = nullptr;
    EXPECT_OK(ncclGetUniqueId(&id));
    EXPECT_OK(ncclCommInitRank(&own, 1, id, 0));
    for (ncclComm_t next : {communicator, odd("order") ? own : communicator, odd("order") ? communicator : own})
      EXPECT_OK(ncclAllReduce(buffer, buffer, 2, ncclFloat, ncclSum, next, stream));
  } else if (odd("operation")) {
    EXPECT_OK(ncclAllGather(buffer, buffer + 256, 2, ncclFloat, communicator, stream));
  } else {
    EXPECT_OK(ncclAllReduce(buffer, buffer, odd("count") ? 3 : 2, odd("type") ? ncclBfloat16 : ncclFloat, ncclSum,
                            communicator, stream));
  }
  EXPECT_OK(cudaStreamSynchronize(stream));
}

}  // namespace
}  // namespace emulator

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  testing::InitGoogleTest(&argc, argv);
  int status = 0;
  if (argc == 3 && std::string_view(argv[1]) == "--disagree") {
    emulator::disagree(argv[2]);
  } else {
    status = RUN_ALL_TESTS();
  }
  MPI_Finalize();
  return status;
}
