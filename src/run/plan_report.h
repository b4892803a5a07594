// --plan: what each stage would cost, as a table or as JSON. It writes no file.
#pragma once

#include "src/setup/command_line.h"

void print_plan(Group& world, const CommandLine& line);
