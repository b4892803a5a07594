// --plan, as a table or as JSON.
#pragma once

#include "src/plan.h"
#include "src/store/json.h"

OrderedJson to_json(const Bytes& bytes);
OrderedJson to_json(const Plan& plan);

std::string describe_plan(const Settings& settings, i64 ranks);
