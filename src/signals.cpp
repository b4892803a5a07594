#include "src/signals.h"

#include <atomic>
#include <csignal>

namespace {

constexpr int stop_signals[] = {SIGINT, SIGTERM, SIGUSR1};
std::atomic<bool> handled{false};

}  // namespace

// The signals are blocked, and left pending until we look. No handler may run on a thread that computes:
// oneDNN's matmul moves the stack pointer into the heap, where a handler's frame would overwrite live data.
// The handler here is only for a thread that some library started before main.
void catch_signals() {
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int number : stop_signals) {
    sigaddset(&blocked, number);
    std::signal(number, [](int) { handled = true; });
  }
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);

  // A closed pipe or a limit on file sizes should fail one write, not end the run.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

bool stop_requested() {
  sigset_t pending;
  sigpending(&pending);
  for (const int number : stop_signals) {
    if (sigismember(&pending, number)) return true;
  }
  return handled;
}
