// Whether the disks can hold all that a run is going to write.
#pragma once

#include "src/start/data.h"

// Throws unless there is room for the checkpoints and for the export, which may share a disk. Both folders must exist.
void require_room_for_outputs(const Settings& settings, const Origin& origin, const Data& data);
