// GoogleTest under mpirun. Only the leader lists the tests; a failure on any rank is printed and fails the job.
#include "dev/tests/engine/mpi_test.h"
#include "src/comm/job.h"

namespace {

Group* the_world = nullptr;

class FailuresOnly : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << cat("rank ", world().rank(), ": ", result);
  }
};

}  // namespace

Group& world() { return *the_world; }

Settings test_settings() {
  const char* device = std::getenv("TEST_DEVICE");
  if (!device || std::string(device) != "cuda") return awkward_settings(DeviceKind::cpu);
  Settings settings = awkward_settings(DeviceKind::cuda);
  settings.model.heads = 1;        // The emulator's time goes on attention's blocks, one for each head.
  settings.sampling.generate = 2;  // Each token takes a forward pass.
  return settings;
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  GTEST_FLAG_SET(catch_exceptions, false);  // One rank must not go on to the next test alone.
  Job job(120);
  the_world = &job.world;
  job.error_status = 1;
  if (!job.world.is_leader()) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailuresOnly);
  }
  try {
    const int status = RUN_ALL_TESTS();
    job.world.agree([&] {
      if (status != 0) throw Error("tests failed.");
    });
    return job.succeed();
  } catch (const std::exception& error) {
    return job.fail(error);
  }
}
