#include "src/plan/machines.h"

#include "src/base/host.h"
#include "src/base/words.h"
#include "src/model/lora.h"
#include "src/plan/cards.h"

namespace {

constexpr i64 usual_ranks_on_host = 8;
constexpr double usable_share_of_link = 0.8;  // Collectives reach about this much of a link's rated speed.
constexpr double cost_of_hiding = 0.1;        // While one runs, it takes about this much of the processor from compute.

// The bytes that leave a host, when each of its ranks has this traffic with a set of `members` ranks, of which
// `on_host` are on the host. In an all-to-all, every rank sends across the link. A ring crosses it only once.
double leaving_host(const Traffic& traffic, i64 members, i64 on_host) {
  if (members <= on_host) return 0;
  return traffic.ring + traffic.direct * on_host * (members - on_host) / (members - 1);
}

// The same for each part of a plan's traffic.
struct HostTraffic {
  HostTraffic(const Plan& plan, i64 S, i64 ranks, Spread spread) {
    // If shard groups do not divide the hosts, one is taken to have half of its ranks on the next host.
    const bool straddles = S <= spread.on_host && spread.in_common % S != 0;
    const i64 here = straddles ? ceil_div(S, 2) : spread.on_host;
    in_rounds = leaving_host(plan.in_rounds, S, here);
    once = leaving_host(plan.once, S, here);
    among_peers = std::min(S, spread.on_host) * leaving_host(plan.among_peers, ranks / S, ceil_div(spread.on_host, S));
  }
  double in_rounds, once, among_peers;
};

i64 free_on_card(const Placement& here) {
  // The allowance counts what CUDA takes when it starts, and by now it has taken that.
  return std::min(make_cuda_device(here.gpu, true)->free_bytes() + library_allowance(1) - gpu_reserve, here.gpu.bytes);
}

}  // namespace

Machines::Machines(const Settings& settings, const Placement& here, i64 running_ranks) {
  const PlanConfig& asked = settings.planned;
  const bool plans_this_job = asked.ranks == unset && (asked.hosts == unset || running_ranks > 1);
  ranks = plans_this_job ? running_ranks : asked.ranks != unset ? asked.ranks : asked.hosts * usual_ranks_on_host;
  hosts = asked.hosts != unset ? asked.hosts : plans_this_job ? here.hosts : ceil_div(ranks, usual_ranks_on_host);
  if (hosts > ranks) throw Error("--hosts ", hosts, " is more than the ", ranks, " ranks. Raise --ranks.");
  network = asked.network / 8;

  if (settings.device.is_gpu()) {
    const bool is_here = asked.card.empty() && here.gpu.index >= 0;
    const Card* card = is_here ? card_of_device(here.gpu.name) : card_named(asked.card);
    if (!card) card = card_named("h100");
    memory = is_here ? free_on_card(here) : static_cast<i64>(card->gigabytes * 1e9);
    memory_source = is_here ? "what the GPU has free" : cat("the ", card->name, "'s memory");
    processor = cat("half of the ", card->name, "'s peak");
    flops = (settings.sharding.weight_type() == Type::bf16 ? card->bf16 : card->fp32) * 1e12 / 2;
    link = card->link * 1e9;
  } else {
    memory = free_host_bytes() / (asked.hosts == unset && !plans_this_job ? ranks : spread().on_host);
    memory_source = "its share of what is free on the host";
    const i64 cores = hosts == 1 ? std::max<i64>(here.threads * running_ranks / ranks, 1) : 1;
    processor = cat("as ", counted(cores, "core"), " may reach");
    flops = 50e9 * cores;
    link = 5e9;
  }
  if (settings.device.memory_limit == unset) return;
  memory = settings.device.memory_limit;
  memory_source = "--memory-limit";
}

Budget Machines::budget(const TrainingConfig& config) const {
  if (!config.device.is_gpu()) return {memory, memory_source};
  return {std::max<i64>(0, memory - library_allowance(config, ranks)),
          memory_source + ", less the libraries' allowance"};
}

double host_bytes(const TrainingConfig& config, i64 ranks, Spread spread) {
  const HostTraffic host(make_plan(config, ranks), config.sharding.shard_size(ranks), ranks, spread);
  return host.in_rounds + host.once + host.among_peers;
}

StepTime step_time(const TrainingConfig& config, const Machines& machines) {
  const i64 ranks = machines.ranks, S = config.sharding.shard_size(ranks);
  const i64 rounds = config.accumulation_rounds(ranks), turns = ceil_div(config.sharding.replicas, ranks / S);
  const double passes = config.sharding.recompute == Recompute::none ? 1 : config.lora.is_on() ? 1.5 : 4.0 / 3;
  const double compute = passes * flops_per_token(config) * config.data.micro_batch_tokens() / machines.flops;

  // A collective takes as long as the slower of the two links needs for its share.
  const Plan plan = make_plan(config, ranks);
  const HostTraffic host(plan, S, ranks, machines.spread());
  const auto seconds = [&](const Traffic& of_rank, double of_host) {
    return std::max(of_rank.bytes() / machines.link, of_host / machines.network) / usable_share_of_link;
  };
  const double each_round = seconds(plan.in_rounds, host.in_rounds) / rounds;
  const double once = seconds(plan.once, host.once) + seconds(plan.among_peers, host.among_peers);

  // A round's traffic hides behind that round's compute. What travels once can hide only in what is left of one round
  // in each turn: the forward pass of its first, and the backward pass of its last.
  const double room = std::max(0.0, compute - each_round);
  const double waiting = rounds * std::max(0.0, each_round - compute) + std::max(0.0, once - turns * room);
  // Nothing hides the embeddings, which a step needs first and finishes last.
  const Layout layout = make_layout(config, ranks);
  const Unit& root = layout.units[root_unit];
  const double root_share = root.frozen ? 0 : std::min(1.0, static_cast<double>(root.size) / layout.trained_count);
  const double exposed = std::max(waiting, root_share * (each_round + once));
  return {rounds * compute, exposed + cost_of_hiding * (rounds * each_round + once - exposed)};
}
