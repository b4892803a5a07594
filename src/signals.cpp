#include "src/signals.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

static std::atomic<bool> signalled{false};

void catch_signals() {
  struct sigaction action {};
  action.sa_handler = [](int) { signalled = true; };
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) sigaction(number, &action, nullptr);
  // A closed pipe or a limit on file sizes should fail one write, not end the run.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
}

bool stop_requested() { return signalled; }
