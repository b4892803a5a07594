// The machines that a plan is for, and what a step would take on them. All of it is calculated, from rated speeds.
#pragma once

#include "src/config/settings.h"
#include "src/plan/budget.h"
#include "src/plan/plan.h"

// How the ranks lie on the hosts.
struct Spread {
  i64 on_host;    // The most that a host has.
  i64 in_common;  // The largest number that divides each host's.
};

struct Machines {
  // What the flags say. Otherwise the card is the one that is here, or an H100, and a host has 8 ranks.
  Machines(const Settings& settings, const Placement& here, i64 running_ranks);

  Spread spread() const { return {ceil_div(ranks, hosts), ranks % hosts == 0 ? ranks / hosts : 1}; }
  Budget budget(const TrainingConfig& config) const;

  i64 ranks, hosts;
  i64 memory;                 // What a rank has, before the libraries' allowance.
  std::string memory_source;  // Where that figure comes from.
  std::string processor;      // Such as "half of the h100's peak".
  double flops;               // What a rank is taken to reach.
  double link, network;       // Rated bytes a second: of a rank within its host, and of a host to the others.
};

// What each host sends to the others in a step.
double host_bytes(const TrainingConfig& config, i64 ranks, Spread spread);

struct StepTime {
  double compute, waiting;  // The second is the communication that does not hide behind the first.
  double seconds() const { return compute + waiting; }
};
StepTime step_time(const TrainingConfig& config, const Machines& machines);
