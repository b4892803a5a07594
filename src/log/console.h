// Standard output, with one line of progress that a terminal rewrites in place.
#pragma once

#include <chrono>
#include <iostream>
#include <utility>

#include "kernels/error.h"
#include "src/base/host.h"
#include "src/base/signals.h"
#include "src/base/words.h"

class Console {
 public:
  ~Console() { end_progress(); }

  void line(const std::string& text) {
    write(std::cout, cat(std::exchange(progress_shown_, false) ? erase : "", printable(text), "\n"));
  }

  void warning(const std::string& text) {
    end_progress();
    write(std::cerr, cat("train_gpt: ", printable(text), "\n"));
  }

  // A log file gets a line a second at most, and those that are `lasting`.
  void progress(const std::string& text, bool lasting) {
    const auto now = std::chrono::steady_clock::now();
    if (!lasting && now - last_progress_ < std::chrono::milliseconds(terminal_ ? 50 : 1000)) return;
    last_progress_ = now;
    if (lasting || !terminal_) return line(text);
    write(std::cout, erase + text);
    progress_shown_ = true;
  }

 private:
  static constexpr const char* erase = "\r\033[K";

  // We outlive a closed pipe, but mpirun dies of writing into one, and takes the ranks with it. So once its pipe has
  // closed, it is given nothing more to write, and the run saves and stops.
  static void write(std::ostream& stream, const std::string& text) {
    if (launchers_pipe_is_closed()) {
      stop_flag = true;
    } else {
      stream << text << std::flush;
    }
  }

  void end_progress() {
    if (std::exchange(progress_shown_, false)) write(std::cout, "\n");
  }

  const bool terminal_ = output_is_terminal();
  bool progress_shown_ = false;
  std::chrono::steady_clock::time_point last_progress_;
};
