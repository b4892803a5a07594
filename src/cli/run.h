// From the command line to a trainer that is ready for its first step, and from the last step to the exit.
// Both halves are checks, files and messages: nothing here is needed to understand training.
#pragma once

#include "src/cli/saver.h"
#include "src/comm/job.h"
#include "src/data/vocabulary.h"

// What the training loop works with.
struct Run {
  const Setup& setup;
  const Vocabulary& vocabulary;
  Group& world;
  Timeline& timeline;
  Trainer& trainer;
  Saver& saver;
  Log& log;
};

// Answers --help or --plan, or else prepares a run, hands it to `train`, and saves and exports after the step
// that `train` returns.
void with_run(Job& job, int argc, char** argv, i64 (*train)(const Run&));
