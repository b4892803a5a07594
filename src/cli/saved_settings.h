// Settings as JSON, keyed by flag name with _ for -.
#pragma once

#include "src/settings.h"
#include "src/store/json.h"

Json saved_settings(Settings settings);  // Those that --resume restores.
Json all_settings(Settings settings);

// Every value passes the same checks as on the command line. One that is absent keeps its default, so a
// later version can add flags.
Settings restore_settings(const fs::path& file, const Json& saved);
