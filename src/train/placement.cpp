#include "src/train/placement.h"

#include <set>

#include "src/base/host.h"

namespace {

// How the ranks compare in some respect, such as their host's name.
struct Census {
  Census(Group& group, const std::string& mine) {
    const std::vector<std::string> all = group.collect(mine);
    kinds = static_cast<int>(std::set(all.begin(), all.end()).size());
    like_me = static_cast<int>(std::ranges::count(all, mine));
    like_me_before_me = static_cast<int>(std::count(all.begin(), all.begin() + group.rank(), mine));
    const std::set earlier_kinds(all.begin(), std::ranges::find(all, mine));
    of_earlier_kinds =
        static_cast<int>(std::ranges::count_if(all, [&](const auto& it) { return earlier_kinds.contains(it); }));
  }
  int kinds, like_me, like_me_before_me, of_earlier_kinds;
};

}  // namespace

Placement place_ranks(Group& group, DeviceConfig& config, bool only_planning) {
  Placement placement;
  const std::string host = host_name();
  const Census hosts(group, host);
  placement.hosts = hosts.kinds;
  placement.ranks_on_host = placement.ranks_on_every_host = hosts.like_me;
  for (const int count : group.collect(hosts.like_me))
    placement.ranks_on_every_host = std::gcd(placement.ranks_on_every_host, count);
  placement.place_by_host = hosts.of_earlier_kinds + hosts.like_me_before_me;  // A launcher may deal ranks out in turn.

  // Ranks that may run on the same cores divide them, and all the ranks of a host divide its container's quota.
  const Cores cores = find_cores();
  const int share = std::min(cores.usable / Census(group, host + cores.which).like_me, cores.quota / hosts.like_me);
  placement.threads = config.threads == unset ? std::max(1, share) : static_cast<int>(config.threads);

  group.agree([&] {
    if (config.kind == DeviceKind::cpu) return;
    placement.gpu = select_gpu(hosts.like_me_before_me);
    config.card = placement.gpu.kind;
    const bool found = placement.gpu.index >= 0;
    if (config.kind == DeviceKind::automatic) {
      config.kind = found ? DeviceKind::cuda : DeviceKind::cpu;
      placement.why = found ? "a GPU was found" : placement.gpu.name;
    } else if (!found && !only_planning) {
      throw Error("--device cuda needs a GPU, but ", placement.gpu.name, ". To train without one, use --device cpu.");
    }
  });

  // GPUs are told apart by their bus addresses, since a scheduler may show each rank a different one as number 0.
  const std::string gpu = cat(host, " ", placement.gpu.address);
  const Census gpus(group, gpu);
  placement.gpus = gpus.kinds;
  placement.ranks_on_gpu = gpus.like_me;
  // NCCL takes ranks with different NCCL_HOSTIDs to be on different hosts, and then lets them share a GPU.
  const char* host_id = std::getenv("NCCL_HOSTID");
  placement.any_gpu_shared = Census(group, cat(gpu, " ", host_id ? host_id : "")).kinds < group.size();
  return placement;
}
