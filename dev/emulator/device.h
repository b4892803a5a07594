// The device that the calling thread has chosen.
#pragma once

namespace emulator {

int current_device();

}  // namespace emulator
