// The one way out of a run that has begun: finished, stopped, diverged, out of disk or out of data.
#pragma once

#include "src/export/export.h"
#include "src/run/session.h"

// Saves, exports, and tells the user what to do next. `failure` is the error that ended the loop, if one did.
// If this returns, the exit status is 0. For status 1 it throws one error, with all that went wrong. This is
// collective.
void finish(Session& session, std::list<Export>& exports, const CommandLine& line, const std::optional<Error>& failure);
