// Starting, aborting and ending MPI are calls that have no time limit, and each can hang when a host or a link is
// down. So each is made `within` a limit of ours.
#include "src/comm/job.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "src/base/host.h"
#include "src/base/words.h"

using namespace std::chrono_literals;

namespace {

void print_error(const std::string& message) {
  std::cout.flush();
  std::cerr << cat("train_gpt: ", printable(message), "\n");
}

// By now all is saved, so a library that hangs here must not change the exit status.
void end_mpi(int status) {
  std::cout.flush();
  within(5, MPI_Finalize, [=] {
    // MPICH's launcher counts a process as failed unless it signs off, as MPI_Finalize would have done. A shell does
    // that in our place, because the thread that is stuck would take the launcher's answer for an error.
    const std::string sign_off = cat("echo cmd=finalize >&$PMI_FD; read -t 1 -u $PMI_FD; exit ", status);
    if (std::getenv("PMI_FD")) execlp("bash", "bash", "-c", sign_off.c_str(), nullptr);
    std::_Exit(status);
  });
}

// Why the processes of a launcher that is not torchrun may fail to find each other.
std::string mpi_mismatch(std::string_view launcher) {
#ifdef OPEN_MPI
  const std::string library = "Open MPI";
#else
  const std::string library = "MPICH";
#endif
  if (launcher.starts_with(library)) {
    return cat("although this program was built with ", library,
               " too. That installation is broken, as Ubuntu 24.04's MPICH is: there, scripts/setup.sh installs Open "
               "MPI. Elsewhere, take MPI from environment.yml. Then run `make` again.");
  }
  return cat("because this program was built with ", library, ". Launch it with that MPI's mpirun, as the last line ",
             "of `make` shows, or put the MPI that you want first on the PATH and run `make` again.");
}

// Under the wrong launcher each process starts as rank 0 of 1, and would train alone without complaint.
// Only the launcher's own variables show that there are others.
void refuse_lone_processes() {
  constexpr const char* launchers[][3] = {{"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "Open MPI's mpirun"},
                                          {"PMI_SIZE", "PMI_RANK", "MPICH's mpirun (or another PMI launcher)"},
                                          {"WORLD_SIZE", "RANK", "torchrun"},
                                          {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "Slurm's srun"}};
  for (const auto& [size_variable, rank_variable, name] : launchers) {
    const char *size = std::getenv(size_variable), *rank = std::getenv(rank_variable);
    if (!size || !rank) continue;
    if (size == std::string("1")) return;
    if (rank == std::string("0")) {
      print_error(cat(name, " started ", size, " processes, but they cannot see each other, ",
                      name == std::string("torchrun")
                          ? cat("because train_gpt's ranks meet through MPI. Use: mpirun -np ", size, " ./train_gpt")
                          : mpi_mismatch(name)));
    } else {
      std::this_thread::sleep_for(2s);  // The launcher kills the rest when one exits, and rank 0 must print first.
    }
    end_mpi(2);
    std::exit(2);
  }
}

// A shell that Slurm opens is one task of a job step, and whatever it starts inherits that task's variables. MPI would
// then wait for the step's other tasks, which are not running this program.
void leave_slurm_shell() {
  const bool under_mpirun = std::getenv("MPI_LOCALNRANKS") || std::getenv("OMPI_COMM_WORLD_SIZE");
  if (under_mpirun || !std::getenv("SLURM_PTY_PORT")) return;
  std::vector<std::string> names;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("PMI") || variable.starts_with("SLURM_"))
      names.emplace_back(variable.substr(0, variable.find('=')));
  }
  for (const std::string& name : names) unsetenv(name.c_str());
}

MPI_Comm start_mpi(double timeout, bool trains) {
  if (!trains) leave_slurm_shell();

  // MPI is only given host memory, but a CUDA-aware one asks CUDA about every pointer. That is not allowed
  // from a task in a CUDA stream, which is where mpi_communicator.cpp calls it.
  setenv("MPIR_CVAR_ENABLE_GPU", "0", 0);        // MPICH
  setenv("OMPI_MCA_opal_cuda_support", "0", 0);  // Open MPI 4
  setenv("OMPI_MCA_accelerator", "null", 0);     // Open MPI 5

  int provided = 0;
  const double patience = std::max(timeout, 10.0);  // Even a healthy job can take some seconds to start.
  within(
      patience, [&] { MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided); },
      [&] {
        print_error(cat("host ", host_name(), " waited more than ", patience, " s (--timeout) for MPI to start. ",
                        "Some rank has not joined: check that every host is up, can be reached and has train_gpt."));
        std::this_thread::sleep_for(300ms);
        std::_Exit(1);
      });
  if (provided < MPI_THREAD_SERIALIZED) abort_job("this MPI was built without thread support. Use MPICH or Open MPI.");
  return MPI_COMM_WORLD;
}

}  // namespace

Job::Job(double timeout_seconds, bool trains) : world(start_mpi(timeout_seconds, trains), timeout_seconds) {
  if (trains && world.size() == 1) refuse_lone_processes();
}

void Job::abort_if_alone(const std::exception& exception) const {
  const auto* error = dynamic_cast<const Error*>(&exception);
  if (!error || !error->agreed) abort_job(cat("on rank ", world.rank(), ", ", exception.what()));
}

int Job::end(int status) {
  // This is a barrier too. MPICH over TCP can hang if one rank closes its connections while another host has yet to
  // take the last message, and a short pause avoids that.
  const std::vector<std::string> hosts = world.collect(host_name());
  if (std::ranges::count(hosts, hosts[0]) < world.size()) std::this_thread::sleep_for(300ms);
  end_mpi(status);
  return status;
}

int Job::fail(const std::exception& error) {
  abort_if_alone(error);
  if (world.is_leader()) print_error(error.what());
  return end(error_status);  // Without MPI_Finalize, the launcher may drop the message.
}

void abort_job(const std::string& message) {
  print_error(message);
  std::this_thread::sleep_for(300ms);  // This gives the launcher time to pass the message on.
  within(
      2, [] { MPI_Abort(MPI_COMM_WORLD, 1); }, [] { std::_Exit(1); });
  std::_Exit(1);
}
