// Whether the disks can hold all that a run is going to write.
#pragma once

#include "src/setup/run.h"

// Throws unless there is space for the checkpoints and the exports, which may share a disk. Their folders must exist.
void require_disk_space(const Run& run);
