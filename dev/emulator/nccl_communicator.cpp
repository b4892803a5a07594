// Creates and ends NCCL communicators, and moves the messages of each over an MPI communicator of its own. Aborting a
// communicator and asking for its errors make no MPI call, so another thread may do either while an operation is stuck.
#include "dev/emulator/nccl_communicator.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include "dev/emulator/control.h"
#include "dev/emulator/handles.h"

namespace emulator {
namespace {

struct NcclState {
  Handles<ncclComm_t, Communicator, ncclInvalidArgument> communicators{"communicator"};
  std::deque<Exchange> abandoned;  // MPI may still use the buffers of an aborted exchange.
  std::mutex mutex;
  std::deque<std::string> errors{""};  // All are kept, because callers hold pointers into them.
};

// Never destroyed, since other threads and destructors of static objects may outlast it.
NcclState& state() {
  static NcclState& instance = *new NcclState;
  return instance;
}

// Polls, because MPICH spins in a blocking call and starves the very rank it waits for.
bool complete(std::vector<MPI_Request>& requests, const std::atomic<bool>& aborted) {
  for (;;) {
    for (MPI_Request& request : requests) {
      int done = 0;
      MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    std::erase(requests, MPI_REQUEST_NULL);
    if (requests.empty()) return true;
    if (aborted) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

int size_for_mpi(const Message& message) {
  if (message.bytes.size() > INT_MAX) die("a message of ", message.bytes.size(), " bytes is too large; use a dry run");
  return static_cast<int>(message.bytes.size());
}

// What a unique id holds. The ranks meet at the process that made it.
struct MeetingPlace {
  char mark[8] = "emulate";
  int world_rank = 0;
  int tag = 0;
};

// What a rank tells the others on joining.
struct Identity {
  size_t host;
  int device;
  int rank;
  int size;
  int world_rank;
};

bool mpi_is_running() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  return initialized != 0;
}

int world_rank() {
  int rank = 0;
  if (mpi_is_running()) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

// Returns the identities of all who join, in the order of their ranks. The id's maker must be one of them.
std::vector<Identity> meet(const Communicator& communicator, const MeetingPlace& place, const Identity& own) {
  std::vector<Identity> all(own.size, own);
  const int bytes = own.size * static_cast<int>(sizeof own);
  std::vector<MPI_Request> requests;
  if (own.world_rank == place.world_rank) {
    for (int i = 1; i < own.size; ++i)
      MPI_Irecv(&all[i], sizeof own, MPI_BYTE, MPI_ANY_SOURCE, place.tag, MPI_COMM_WORLD, &requests.emplace_back());
    complete(requests, communicator.aborted);
    for (int i = 1; i < own.size; ++i)
      MPI_Isend(all.data(), bytes, MPI_BYTE, all[i].world_rank, place.tag + 1, MPI_COMM_WORLD,
                &requests.emplace_back());
  } else {
    MPI_Isend(&own, sizeof own, MPI_BYTE, place.world_rank, place.tag, MPI_COMM_WORLD, &requests.emplace_back());
    MPI_Irecv(all.data(), bytes, MPI_BYTE, place.world_rank, place.tag + 1, MPI_COMM_WORLD, &requests.emplace_back());
  }
  complete(requests, communicator.aborted);
  std::ranges::sort(all, {}, &Identity::rank);
  return all;
}

// All ranks see the same identities, so they accept or refuse together.
void join(Communicator& communicator, const MeetingPlace& place) {
  require(mpi_is_running(), ncclInvalidUsage, "more than one rank needs MPI to be initialised");
  const char* host = std::getenv("NCCL_HOSTID");
  const std::vector<Identity> all = meet(communicator, place,
                                         {std::hash<std::string>{}(host != nullptr ? host : ""), communicator.device,
                                          communicator.rank, communicator.size, world_rank()});
  std::vector<int> members;
  for (int i = 0; i < communicator.size; ++i) {
    require(all[i].rank == i && all[i].size == communicator.size, ncclInvalidUsage, "nobody joins as rank ", i, " of ",
            communicator.size);
    for (int j = 0; j < i; ++j) {
      require(all[i].host != all[j].host || all[i].device != all[j].device, ncclInvalidUsage, "duplicate GPU: ranks ",
              j, " and ", i, " are both on device ", all[i].device);
    }
    members.push_back(all[i].world_rank);
  }
  MPI_Group everyone{}, group{};
  MPI_Comm_group(MPI_COMM_WORLD, &everyone);
  MPI_Group_incl(everyone, communicator.size, members.data(), &group);
  MPI_Comm_create_group(MPI_COMM_WORLD, group, place.tag, &communicator.mpi);
  MPI_Group_free(&group);
  MPI_Group_free(&everyone);
}

}  // namespace

bool Communicator::exchange(Exchange& messages) {
  if (aborted) return false;
  std::vector<MPI_Request> requests;
  for (Message& in : messages.incoming) {
    MPI_Irecv(in.bytes.data(), size_for_mpi(in), MPI_BYTE, in.peer, 0, mpi, &requests.emplace_back());
  }
  for (const Message& out : messages.outgoing) {
    MPI_Isend(out.bytes.data(), size_for_mpi(out), MPI_BYTE, out.peer, 0, mpi, &requests.emplace_back());
  }
  if (complete(requests, aborted)) return true;
  for (MPI_Request& request : requests) {
    MPI_Cancel(&request);
    MPI_Request_free(&request);
  }
  state().abandoned.push_back(std::move(messages));
  return false;
}

bool Communicator::agree(const std::map<int, std::string>& descriptions) {
  constexpr size_t length = 256;
  Exchange messages;
  for (const auto& [peer, operation] : descriptions) {
    const std::string description =
        calls_elsewhere == 0 ? operation : text(operation, ", after ", calls_elsewhere, " on other communicators");
    // The hash comes last and stands for whatever is cut off.
    std::vector<char> bytes(length);
    const size_t hash = std::hash<std::string>{}(description);
    description.copy(bytes.data(), length - sizeof hash - 1);
    std::memcpy(&bytes[length - sizeof hash], &hash, sizeof hash);
    messages.outgoing.push_back({peer, bytes});
    messages.incoming.push_back({peer, bytes});
  }
  if (!exchange(messages)) return false;
  for (size_t i = 0; i < messages.incoming.size(); ++i) {
    const Message& ours = messages.outgoing[i];
    const Message& theirs = messages.incoming[i];
    if (ours.bytes == theirs.bytes) continue;
    die("ranks disagree: rank ", rank, " runs ", ours.bytes.data(), " but rank ", theirs.peer, " runs ",
        theirs.bytes.data());
  }
  return true;
}

std::shared_ptr<Communicator> find_communicator(ncclComm_t handle) { return state().communicators.find(handle); }

ncclResult_t refuse_nccl_call(const char* name, ncclResult_t status, const std::string& cause) {
  const std::lock_guard lock(state().mutex);
  report(state().errors.emplace_back(text(name, ": ", cause)));
  return status;
}

}  // namespace emulator

using namespace emulator;

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call(__func__, [&] { *version = NCCL_VERSION_CODE; });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] {
    static std::atomic<int> made = 0;
    *id = {};
    const MeetingPlace place{.world_rank = world_rank(), .tag = 2 * (made++ % 10'000)};
    std::memcpy(id->internal, &place, sizeof place);
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return nccl_call(__func__, [&] {
    require_usable_runtime();
    require(rank >= 0 && rank < size, ncclInvalidArgument, "there is no rank ", rank, " among ", size);
    require(machine().fault != "nccl-init", ncclSystemError, "no usable network interface was found");
    const auto communicator = std::make_shared<Communicator>();
    communicator->rank = rank;
    communicator->size = size;
    MeetingPlace place;
    std::copy_n(id.internal, sizeof place, reinterpret_cast<char*>(&place));
    require(std::ranges::equal(place.mark, MeetingPlace{}.mark), ncclInvalidArgument,
            "the id did not come from ncclGetUniqueId");
    if (size > 1) join(*communicator, place);
    *handle = state().communicators.add(communicator);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (handle == nullptr) return;
    require_usable_runtime();
    // The real call also waits for what was issued. Until then the handle must stay valid for an abort.
    run_until(find_communicator(handle)->last_operation);
    const auto communicator = state().communicators.remove(handle);
    if (communicator->mpi == MPI_COMM_NULL) return;
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Comm_free(&communicator->mpi);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call(__func__, [&] {
    if (handle != nullptr) state().communicators.remove(handle)->aborted = true;
  });
}

// There is no network to fail, and a peer that is merely stuck raises no error in NCCL either.
ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  return nccl_call(__func__, [&] {
    find_communicator(handle);
    *error = ncclSuccess;
  });
}

const char* ncclGetLastError(ncclComm_t /*handle*/) {
  const std::lock_guard lock(state().mutex);
  return state().errors.back().c_str();
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    default: return "unknown result code";
  }
}
