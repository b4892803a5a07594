// The start and the end of an MPI job, and the one place where errors are printed.
#pragma once

#include "src/comm/group.h"

struct Job {
  Group& world;
  int error_status = 2;  // The exit status if an error ends the job: 2 until training begins, then 1.
};

// Returns the process's exit status.
int run_job(const char* program, const std::function<void(Job&)>& body);

// Runs `work`, and aborts the job if it throws an error that the other ranks do not share. That must happen
// before the stack unwinds: freeing GPU memory would wait for collectives that can no longer finish.
void abort_on_lone_error(const Group& group, const std::function<void()>& work);

// For a fault that the other ranks cannot know of. Any thread may call it.
[[noreturn]] void abort_job(const std::string& message);
