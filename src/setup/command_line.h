// From argv to the flags that were given.
#pragma once

#include "src/base/words.h"
#include "src/comm/group.h"
#include "src/setup/flags.h"

struct CommandLine {
  // This needs no MPI, and throws nothing: a mistake is kept until the ranks can agree on it.
  CommandLine(int argc, const char* const* argv);

  // Throws on every rank if any rank's flags are wrong, or differ from the others'. Returns false if there is nothing
  // to run, because it has answered --help or --version.
  bool accept(Group& world) const;
  bool trains() const { return reply.empty() && !error && !settings.plan; }

  std::string program;
  Arguments arguments;
  Settings settings;  // The defaults with the arguments applied. Nothing has been derived from them yet.
  std::string reply;
  Messages messages;
  std::optional<Error> error;
};

// A version and a checksum of this executable. Another build may compute other bits, or send other messages.
std::string build_id();

// Throws on every rank if the settings or the further facts differ between ranks.
void require_same_settings(Group& world, Settings settings, Group::Facts facts);

// A flag with its value, as one would add it to a command.
std::string format_flag(const Flag& flag, const std::string& value);

// A command that trains with these arguments, of which it leaves out those that only a plan takes.
std::string whole_command(const CommandLine& line, const Arguments& arguments, i64 ranks);

// A command that continues from a checkpoint, as `how` says. It repeats the flags that a checkpoint does not restore.
std::string launch_command(const CommandLine& line, Settings settings, int ranks, const std::string& how);
