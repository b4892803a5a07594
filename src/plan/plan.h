// What a run will cost each rank in memory and traffic.
#pragma once

#include "src/config/config.h"
#include "src/fsdp/arena.h"

// Bytes that a rank sends. For absurd runs those outgrow an integer.
struct Traffic {
  double ring = 0;    // In gathers and the libraries' sums, which pass them on from rank to rank.
  double direct = 0;  // In all-to-alls, straight to each other rank.

  double bytes() const { return ring + direct; }
};

struct Plan {
  i64 parameters, trained_parameters;
  Bytes bytes;
  // A step's traffic: within the shard group, what comes with every round and what does not, and then all the rest.
  Traffic in_rounds = {}, once = {}, among_peers = {};

  double wire_bytes() const { return in_rounds.bytes() + once.bytes() + among_peers.bytes(); }
};

Plan make_plan(const TrainingConfig& config, i64 ranks);

// The arithmetic of one token's forward and backward pass, from which MFU is worked out.
double flops_per_token(const TrainingConfig& config);

// Returns nothing if every rank has a micro-batch in every round. Otherwise it says how to bring that about.
std::string idle_ranks(const TrainingConfig& config, i64 ranks);
