#include "src/comm/job.h"

#include <mpi.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <thread>

namespace {

void print_error(const char* program, const std::string& message) {
  std::cout.flush();
  std::cerr << cat(program, ": ", message, "\n");
}

// Under another MPI's mpirun, each process starts as rank 0 of 1, and would train alone without complaint.
// Only the launcher's own variables show that there are others. Returns false if there are.
bool launcher_matches(const char* program, int ranks) {
  constexpr const char* launchers[][3] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "Open MPI's mpirun"},
                                          {"PMI_SIZE", "PMI_RANK", "MPICH's mpirun (or another PMI launcher)"},
                                          {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "Slurm's srun"}};
  for (const auto& [size_variable, rank_variable, launcher] : launchers) {
    const char *size = std::getenv(size_variable), *rank = std::getenv(rank_variable);
    if (!size) continue;
    if (ranks > 1 || size == std::string("1")) return true;
    if (rank && rank != std::string("0")) {
      std::this_thread::sleep_for(std::chrono::seconds(2));  // The first to exit would have the printer killed.
      return false;
    }
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    MPI_Get_library_version(version, &length);
    const std::string library = std::string(version).find("Open MPI") == 0 ? "Open MPI" : "MPICH";
    print_error(program,
                cat(launcher, " started ", size,
                    " processes, but they cannot see each other, because this program was built with ", library,
                    ". Launch it with the line that `make` prints, or put the MPI you want first on the PATH and run "
                    "`make` again."));
    return false;
  }
  return true;
}

// MPI is only given host memory, but a CUDA-aware one asks CUDA about every pointer. That is not allowed
// from a task in a CUDA stream, which is where mpi_transport.cpp calls it.
void keep_mpi_off_the_gpu() {
  setenv("MPIR_CVAR_ENABLE_GPU", "0", 0);        // MPICH
  setenv("OMPI_MCA_opal_cuda_support", "0", 0);  // Open MPI 4
  setenv("OMPI_MCA_accelerator", "null", 0);     // Open MPI 5
}

int run_connected(const char* program, const std::function<void(Job&)>& body) {
  Group world(MPI_Comm_c2f(MPI_COMM_WORLD));
  if (!launcher_matches(program, world.size())) return 2;
  Job job{world};
  try {
    abort_on_lone_error(world, [&] { body(job); });
  } catch (const Error& error) {
    if (world.is_leader()) print_error(program, error.what());
    return job.error_status;
  }
  world.collect(0);  // MPI_Finalize has no time limit; this has.
  return 0;
}

}  // namespace

int run_job(const char* program, const std::function<void(Job&)>& body) {
  keep_mpi_off_the_gpu();
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) abort_job("this MPI was built without thread support. Use MPICH or Open MPI.");
  const int status = run_connected(program, body);
  MPI_Finalize();  // Also on errors: without it, the launcher may drop the message.
  return status;
}

void abort_on_lone_error(const Group& group, const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& exception) {
    const auto* error = dynamic_cast<const Error*>(&exception);
    if (error && error->agreed) throw;
    abort_job(cat("on rank ", group.rank(), ", ", exception.what()));
  }
}

void abort_job(const std::string& message) {
  print_error("train_gpt", message);
  std::this_thread::sleep_for(std::chrono::milliseconds(300));  // Time for the launcher to pass the message on.
  MPI_Abort(MPI_COMM_WORLD, 1);
  std::_Exit(1);
}
