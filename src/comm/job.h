// The start and the end of an MPI job, and the one place where errors are printed.
//
// There are two kinds of error. An agreed one is being thrown on every rank (see Group::agree), so one rank prints
// it and all leave in good order. Any other is known to one rank alone, and the whole job must be aborted.
#pragma once

#include "src/comm/group.h"

class Job {
 public:
  // Starts MPI. If the launcher started ranks that cannot see each other, this ends the process with status 2,
  // unless it only has a question to answer, such as --help or --plan.
  explicit Job(double timeout_seconds = 600, bool trains = true);

  // Aborts the job unless the error is an agreed one.
  void abort_if_alone(const std::exception& exception) const;

  // Each of these ends MPI and returns the process's exit status.
  int succeed() { return end(0); }
  int fail(const std::exception& error);

  Group world;
  int error_status = 2;  // The exit status after an error: 2 until training begins, and then 1.

 private:
  int end(int status);
};
