// What a run will cost each rank in memory and traffic.
#pragma once

#include "src/config/config.h"
#include "src/fsdp/arena.h"

struct Plan {
  i64 parameters, trained_parameters;
  Bytes bytes;
  double wire_bytes;            // What a rank sends in one step. For absurd runs that outgrows an integer.
  double all_to_all_bytes = 0;  // The part of that which goes straight to each other rank, and not round a ring.
};

Plan make_plan(const TrainingConfig& config, i64 ranks);

// The arithmetic of one token's forward and backward pass, from which MFU is worked out.
double flops_per_token(const TrainingConfig& config);

// Returns nothing if every rank has a micro-batch in every round. Otherwise it says how to bring that about.
std::string idle_ranks(const DataConfig& data, i64 ranks);
