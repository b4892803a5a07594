// Ranks that differ would hang, or worse, train on. These checks name the first that does.
#pragma once

#include "src/cli/flags.h"
#include "src/comm/group.h"

// Before anything depends on the flags.
void require_same_command(Group& group, Settings given);
// Once each rank has looked at its own machine and files.
void require_same_settings(Group& group, Settings settled, const std::string& data_fingerprint);
