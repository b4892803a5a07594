// What a resumed run takes over from its checkpoint's run, and what it may change.
#pragma once

#include "src/start/data.h"

// Refuses or announces each setting of a resumed run that differs from its checkpoint's.
void compare_with_saved(Settings saved, Settings settings, i64 step, Notices& notices);
// With another batch size or length, a resumed run still goes on from where it was in the data.
void keep_place_in_data(const Settings& saved, Settings& settings, i64 step);
// What the watch for divergence starts with.
LossHistory first_loss_history(const Origin& origin, const Data& data, const Settings& settings);
