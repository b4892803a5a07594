// One rule for all of a run's outputs: none may be an input, or another output, or lie inside a checkpoint.
#pragma once

#include "src/setup/run.h"

constexpr const char* lock_name = ".lock";

// This is collective.
void check_paths(Group& world, const Run& run);

// A checkpoint is removed whole, so nothing else may be written inside one, or where one is going to be.
void refuse_inside_checkpoint(const fs::path& output);

// Starts the message of any error with the flag that it is about.
void prefix_errors(const std::string& flag, const std::function<void()>& work);
