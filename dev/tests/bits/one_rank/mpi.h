// Stands in for MPI in the build for aarch64, since Debian cannot install a second architecture's MPI beside its own.
// There is one rank, so a collective is a copy. A type is its size in bytes.
#pragma once

#include <cstdlib>
#include <cstring>

using MPI_Comm = int;
using MPI_Datatype = int;
using MPI_Op = int;
using MPI_Request = int;
constexpr int MPI_COMM_WORLD = 0, MPI_COMM_NULL = -1, MPI_THREAD_SERIALIZED = 2, MPI_SUM = 0;
constexpr MPI_Datatype MPI_BYTE = 1, MPI_UINT16_T = 2, MPI_FLOAT = 4, MPI_INT64_T = 8;
constexpr void *MPI_IN_PLACE = nullptr, *MPI_STATUS_IGNORE = nullptr;

inline void MPI_Init_thread(int*, char***, int required, int* provided) { *provided = required; }
inline void MPI_Finalize() {}
inline void MPI_Abort(MPI_Comm, int status) { std::_Exit(status); }
inline void MPI_Comm_rank(MPI_Comm, int* rank) { *rank = 0; }
inline void MPI_Comm_size(MPI_Comm, int* size) { *size = 1; }
inline void MPI_Comm_split(MPI_Comm, int, int, MPI_Comm* made) { *made = MPI_COMM_WORLD; }
inline void MPI_Comm_free(MPI_Comm*) {}
inline void MPI_Test(MPI_Request*, int* done, void*) { *done = 1; }

inline void MPI_Iallgather(const void* from, int count, MPI_Datatype type, void* to, ...) {
  if (count > 0) std::memcpy(to, from, static_cast<size_t>(count) * type);
}
constexpr auto MPI_Iallgatherv = MPI_Iallgather, MPI_Igather = MPI_Iallgather;

// Only the communicator between several ranks calls these.
[[noreturn]] inline void needs_more_ranks(...) { std::abort(); }
constexpr auto MPI_Ialltoallv = needs_more_ranks, MPI_Ireduce_scatter_block = needs_more_ranks,
               MPI_Iallreduce = needs_more_ranks, MPI_Type_contiguous = needs_more_ranks,
               MPI_Type_commit = needs_more_ranks, MPI_Type_free = needs_more_ranks, MPI_Op_create = needs_more_ranks,
               MPI_Op_free = needs_more_ranks;
