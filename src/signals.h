// SIGINT, SIGTERM and SIGUSR1 ask the run to save and stop. The request travels in the step's all-reduce, so
// one rank's signal stops all of them, after the same step.
#pragma once

void catch_signals();  // Before any thread starts.
bool stop_requested();
