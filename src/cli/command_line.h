// From argv to the flags that were given.
#pragma once

#include "src/cli/flags.h"

struct CommandLine {
  std::string program;
  Arguments arguments;
  Settings settings;  // The defaults with the arguments applied, and nothing derived yet.
  std::string reply;  // To --help or --version. If there is one, nothing is to run.
};

CommandLine parse_command_line(int argc, const char* const* argv);

// What continues a stopped run. It repeats the flags that a checkpoint does not restore.
std::string resume_command(const CommandLine& line, Settings settings, int ranks);
