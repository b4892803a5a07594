// Jobs that span two hosts, which dev/tests/hosts.sh makes out of network namespaces. MPI runs over TCP between them.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "dev/tests/process/process.h"
#include "kernels/numerics.h"

namespace {

class Hosts : public ProcessTest {
 protected:
  void SetUp() override {
    const Outcome outcome = shell(hosts + "available");
    if (outcome.status != 0) GTEST_SKIP() << outcome.err;
    ASSERT_EQ(shell(hosts + "up 2").status, 0);
  }
  // NOLINTNEXTLINE(bugprone-command-processor): the harness runs one job at a time, and one may still be running.
  int control(const std::string& command) const { return std::system((hosts + command).c_str()); }
  void TearDown() override { control("down 2> /dev/null"); }

  void start_across(const std::string& flags, int first = 2, int second = 1) {
    start_on(cat(hosts, "run host1:", first, ",host2:", second), flags);
  }
  Outcome across(const std::string& flags, int first = 2, int second = 1) {
    start_across(flags, first, second);
    return finish();
  }
  void on_host_2(const std::string& command) { put(folder / "hooks/host2", cat("cd ", folder, "\n", command, "\n")); }

  void expect_refusal(const std::string& flags, const std::string& cause) {
    const Outcome outcome = across(flags);
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_TRUE(has(outcome.err, "host host2"));
    EXPECT_TRUE(has(outcome.err, cause));
    EXPECT_FALSE(has(outcome.out, "step 1/"));
  }

  const std::string hosts =
      cat("env HOSTS_ID=test", getpid(), " HOOKS=", folder / "hooks", " ", fs::absolute("dev/tests/hosts.sh"), " ");
};

TEST_F(Hosts, EveryStageHasTheBitsOfOneRank) {
  succeed(1, small + "-x 5 -z 0 -o alone");
  for (int stage = 0; stage <= 3; ++stage) {
    EXPECT_EQ(across(cat(small, "-x 5 -z ", stage, " -o stage", stage)).status, 0);
    EXPECT_EQ(results(cat("stage", stage)), results("alone"));
  }
}

// This launcher deals the ranks to the hosts in turn.
TEST_F(Hosts, AShardGroupIsAHostsRanks) {
  const std::string flags = small + "-d 112 -x 5 ";
  succeed(1, flags + "--replicas 2 -z 0 -o alone");
  start_on(hosts + "run host1:1,host2:1 -np 4", flags + "--replicas 2 -o dealt");
  const std::string said = finish().out;
  EXPECT_TRUE(has(said, "on 2 shard groups of 2 ranks\n")) << said;
  EXPECT_FALSE(has(said, "This job spans")) << said;
  EXPECT_EQ(results("dealt"), results("alone"));

  EXPECT_TRUE(has(across(flags + "--replicas 2 --shard-ranks 3").out, "a shard group spans hosts"));
  EXPECT_TRUE(has(across(flags, 2, 2).out, "With --replicas 2 it would send"));
}

TEST_F(Hosts, OtherModelFilesAreRefused) {
  succeed(1, small + "-x 1 -o one --export model");
  succeed(1, small + "-x 1 -o other --export other_model --seed 1");
  put(folder / "other_model/config.json", get(folder / "model/config.json"));  // It has the weights' checksum.
  on_host_2("mount --bind other_model model; mount --bind other one");
  expect_refusal(small + "-e model -x 1", "model.safetensors differs");
  expect_refusal(small + "-e one -x 1", "manifest.json differs");

  fs::copy(folder / "model", folder / "copy");
  on_host_2("mount --bind copy model");
  EXPECT_EQ(across(small + "-e model -x 1").status, 0);
}

TEST_F(Hosts, AHostThatCannotWriteIsRefused) {
  fs::create_directory(folder / "run");
  on_host_2("mount --bind run run; mount -o remount,ro,bind run");
  expect_refusal(small + "-x 1 -o run", "Read-only file system");
  EXPECT_EQ(across(small + "-x 1 -o run -n 0").status, 0);
}

TEST_F(Hosts, TheThreadsFollowAContainersQuota) {
  const std::string tree = "/sys/fs/cgroup/$(awk -F: '$2 ~ /(^|,)cpu(,|$)/ { print $2 }' /proc/self/cgroup)";
  for (const std::string quota :
       {"echo 100000 | tee cpu.cfs_quota_us > cpu.cfs_period_us", "echo 100000 100000 > cpu.max"}) {
    on_host_2(cat("mount -t tmpfs none /sys/fs/cgroup; (mkdir -p ", tree, "; cd ", tree, "; ", quota, ")"));
    start_on(hosts + "run host2:1", small + "-x 1 -n 0");
    EXPECT_TRUE(has(finish().out, "1 thread a rank"));
  }
}

TEST_F(Hosts, AShardThatOneHostCannotSeeIsNoDamage) {
  succeed(3, small + "-x 4 --stop-after 2 -o run");
  const std::string checkpoint = "run/checkpoints/step_00000002";
  fs::copy(folder / checkpoint, folder / "partial");
  fs::remove(folder / "partial/rank_00000.safetensors");
  on_host_2("mount --bind partial " + checkpoint);
  expect_refusal("-o run --resume", "cannot see " + checkpoint + "/rank_00000.safetensors");
  EXPECT_EQ(listing("run/checkpoints"), std::vector<std::string>{"step_00000002"});
}

// These run with the flags of plain FSDP, and with those of hybrid sharding on the hosts' ranks.
class HostsFail : public Hosts, public testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(Hosts, HostsFail, testing::Values("", "-d 84 --replicas 2 "));

TEST_P(HostsFail, ACutLinkEndsTheJobWhichThenResumes) {
  const std::string flags = small + "-x 1000000 -v 0 -n 5 " + GetParam();
  start_across(flags + "-o run --timeout 3", 2, 2);
  ASSERT_TRUE(wait_for_step("run", 6));
  control("cut 2");
  // The hosts' own ranks end although the launcher on host 1 can no longer reach host 2.
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_TRUE(eventually([&] { return get(cat("/proc/", pid_of(rank), "/cmdline")).empty(); })) << rank;
  }
  const Outcome outcome = finish();
  EXPECT_NE(outcome.status, 0);
  EXPECT_TRUE(has(outcome.err, "(--timeout)"));

  control("mend 2");
  const std::string stop = cat("--stop-after ", events("run", "step").size() + 3);
  EXPECT_EQ(across("-o run --resume " + stop).status, 0);
  succeed(1, flags + "-o straight " + stop);
  EXPECT_EQ(results("run"), results("straight"));
}

// The difference between two runs leaves out start-up. TCP and MPI add headers and acknowledgements.
// In a few runs of a hundred, TCP takes a late acknowledgement for a loss and sends some data twice. That can only add
// bytes, so each count is the least of three.
TEST_F(Hosts, TheLinkCarriesWhatThePlanSays) {
  // On two hosts of N / 2 ranks, in a step of 4 rounds. The launcher deals the ranks out in turn, or in blocks.
  const auto bytes_a_parameter = [&](int ranks, int block, const std::string& more, int tries) {
    const std::string flags = cat("--context 8 -b 1 -v 0 -g 0 -n 0 --device cpu -d ", 32 * ranks, " ", more);
    const auto sent_in = [&](int steps) {
      double least = INFINITY;
      for (int run = 0; run < tries; ++run) {
        const double before = std::stod(shell(hosts + "sent 2").out);
        start_on(cat(hosts, "run host1:", block, ",host2:", block, " -np ", ranks), cat(flags, " -x ", steps));
        EXPECT_EQ(finish().status, 0);
        least = std::min(least, std::stod(shell(hosts + "sent 2").out) - before);
      }
      return least;
    };
    const Json plan = Json::parse(succeed(1, cat(flags, " --plan --json --hosts 2 --ranks ", ranks)));
    const double sent = (sent_in(4) - sent_in(1)) / 3, ratio = sent / plan["host_bytes_per_step"].get<double>();
    std::cout << ranks << " ranks " << more << ": " << sent / plan["parameters"].get<double>() << " bytes a parameter, "
              << ratio << " of the plan's\n";
    EXPECT_GE(ratio, 1) << more;
    EXPECT_LE(ratio, 1.05) << more;
    return sent / plan["parameters"].get<double>();
  };
  bytes_a_parameter(2, 1, "", 3);
  EXPECT_LE(bytes_a_parameter(8, 1, "--replicas 2", 3), 4.4);
  bytes_a_parameter(8, 4, "", 2);
}

// KILLS sets how many.
TEST_P(HostsFail, RandomKillsAndSignalsEndOnTheStraightRunsBits) {
  const int wanted = std::getenv("KILLS") ? std::stoi(variable("KILLS")) : 6;
  const std::string flags = small + "-x 1000000 -v 5 " + GetParam();
  const auto last_step = [&] { return occurrences(get(folder / "run/metrics.jsonl"), "\"event\":\"step\""); };
  for (int kills = 0; kills < wanted; ++kills) {
    const auto draw = [&](int which, u64 below) {
      return static_cast<int>(Random{13}.at(kills).at(which).bits % below);
    };
    const int first = 1 + draw(0, 2), second = 1 + draw(1, 2);
    const int number = std::array{SIGKILL, SIGKILL, SIGKILL, SIGTERM, SIGHUP, SIGUSR1}[draw(2, 6)];
    const i64 next = last_step() + 1;
    start_across(cat(flags, "-n 1 --keep 1 -o run --resume -z ", draw(3, 4)), first, second);
    ASSERT_TRUE(wait_for_step("run", next)) << finish().err;
    std::this_thread::sleep_for(std::chrono::microseconds(draw(4, 30'000)));
    ASSERT_TRUE(send_signal(pid_of(draw(5, first + second)), number));
    const Outcome outcome = finish();
    ASSERT_EQ(outcome.status == 0, number != SIGKILL) << "kill " << kills << "\n" << outcome.err;
    ASSERT_FALSE(has(outcome.out, "damaged"));
    ASSERT_TRUE(eventually([&] { return get(cat("/proc/", pid_of(0), "/cmdline")).empty(); }));
  }
  const std::string stop = cat("--stop-after ", last_step() + 3);
  EXPECT_EQ(across(flags + "-o run --resume " + stop).status, 0);
  succeed(1, flags + "-o straight -z 0 " + stop);
  EXPECT_EQ(results("run"), results("straight"));
}

}  // namespace
