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

TEST_F(Hosts, ACutLinkEndsTheJobWhichThenResumes) {
  const std::string flags = small + "-x 1000000 -v 0 -n 5 ";
  start_across(flags + "-o run --timeout 3");
  ASSERT_TRUE(wait_for_step("run", 6));
  control("cut 2");
  // The hosts' own ranks end although the launcher on host 1 can no longer reach host 2.
  for (int rank = 0; rank < 3; ++rank) {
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
  const std::string flags = "--context 8 -b 1 -d 32 -v 0 -g 0 -n 0 --device cpu ";
  const auto sent_in = [&](int steps) {
    double least = INFINITY;
    for (int run = 0; run < 3; ++run) {
      const double before = std::stod(shell(hosts + "sent 2").out);
      EXPECT_EQ(across(cat(flags, "-x ", steps), 1, 1).status, 0);
      least = std::min(least, std::stod(shell(hosts + "sent 2").out) - before);
    }
    return least;
  };
  const double planned = Json::parse(succeed(1, flags + "--plan --json --ranks 2"))["wire_bytes_per_step"];
  const double ratio = (sent_in(5) - sent_in(1)) / 4 / planned;
  std::cout << "bytes on the link / planned: " << ratio << "\n";
  EXPECT_GE(ratio, 1);
  EXPECT_LE(ratio, 1.05);
}

// KILLS sets how many.
TEST_F(Hosts, RandomKillsAndSignalsEndOnTheStraightRunsBits) {
  const int wanted = std::getenv("KILLS") ? std::stoi(variable("KILLS")) : 6;
  const std::string flags = small + "-x 1000000 -v 5 ";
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
