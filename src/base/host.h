// What the operating system says about this machine. Where a source is missing, as /proc is outside Linux,
// each answer falls back on a portable one.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <string>

#include "kernels/tensor.h"

std::string host_name();
std::string processor_name();

inline double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Measures a wait, leaving out any time for which this process was itself suspended, as by Ctrl-Z or a scheduler.
// Ask it at least every tenth of a second. A much longer gap means that we were not running.
class WaitClock {
 public:
  double seconds() {
    const auto now = std::chrono::steady_clock::now();
    waited_ += std::min(std::chrono::duration<double>(now - last_).count(), 0.25);
    last_ = now;
    return waited_;
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  double waited_ = 0;
};

// Makes a call that may hang, while another thread stands by. If the time runs out, `leave` must end the process.
// The time starts anew whenever `progress` changes.
void within(double seconds, const std::function<void()>& call, const std::function<void()>& leave,
            const std::atomic<i64>* progress = nullptr);

struct Cores {
  std::string which;  // Equal for two processes if they may run on the same cores.
  int usable;         // By this process.
  int quota;          // For the whole container, or the machine.
};
Cores find_cores();

i64 free_host_bytes();
i64 free_address_bytes();  // What `ulimit -v` leaves to this process.
bool has_nvidia_gpu();

// Under mpirun our own output is a pipe or a stand-in. What counts is where the launcher's output goes.
bool output_is_terminal();
// Is the launcher writing into a pipe that nobody reads any more, as after `| head`?
bool launchers_pipe_is_closed();
