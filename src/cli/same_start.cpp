#include "src/cli/same_start.h"

#include <algorithm>

#include "src/host.h"
#include "src/store/file.h"
#include "src/store/hash.h"

namespace {

using Facts = std::vector<std::pair<std::string, std::string>>;

std::string build_id() {
  const fs::path self = "/proc/self/exe";
  return cat(train_gpt_version, " ", is_there(self) ? checksum(read_file(self, INT64_MAX)) : "");
}

Facts facts_of(Settings& settings) {
  Facts facts;
  for (const Flag& flag : flags_of(settings)) {
    // Hosts may differ in their cores and memory, and in where they keep the data, which is compared itself.
    const auto free_to_differ = {"threads", "memory-limit", "train-data", "val-data"};
    if (std::count(free_to_differ.begin(), free_to_differ.end(), flag.name) > 0) continue;
    facts.emplace_back("--" + flag.name, flag.text() == cat(unset) ? "" : flag.text());
  }
  return facts;
}

void require_same(Group& group, const Facts& facts) {
  if (group.size() == 1) return;
  std::string joined;
  for (const auto& [name, value] : facts) joined += value + '\0';
  std::istringstream leaders(group.ask_leader([&] { return joined; }));
  group.agree([&] {
    for (const auto& [name, value] : facts) {
      std::string expected;
      std::getline(leaders, expected, '\0');
      if (value == expected) continue;
      throw Error("host ", host_name(), ", ", name, " differs from rank 0's: \"", value, "\" against \"", expected,
                  "\". All ranks need the same build, flags, kind of device and data.");
    }
  });
}

}  // namespace

void require_same_command(Group& group, Settings given) {
  if (group.size() == 1) return;
  require_same(group, {{"the build of train_gpt", build_id()}});
  require_same(group, facts_of(given));
}

void require_same_settings(Group& group, Settings settled, const std::string& data_fingerprint) {
  Facts facts = facts_of(settled);
  facts.insert(facts.begin(), {"the fingerprint of --train-data and --val-data", data_fingerprint});
  // A different device changes the default precision too. Name the cause.
  std::stable_partition(facts.begin(), facts.end(), [](const auto& fact) { return fact.first == "--device"; });
  require_same(group, facts);
}
