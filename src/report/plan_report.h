// --plan: what each stage would cost, as a table or as JSON. It writes no file.
#pragma once

#include "src/cli/command_line.h"
#include "src/fsdp/arena.h"

void print_plan(Group& world, const CommandLine& line);

// As --plan --json and metrics.jsonl spell these.
OrderedJson to_json(const Bytes& bytes);
OrderedJson wire_bytes_as_json(double bytes);
