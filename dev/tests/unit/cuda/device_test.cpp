// What the CUDA backend says and chooses on machines that the emulator describes.
#include "kernels/cuda/device.h"

#include <gtest/gtest.h>

#include "dev/emulator/control.h"
#include "kernels/cuda/workspace.h"
#include "kernels/floats.h"

namespace {

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

class DescribedMachine : public testing::Test {
 protected:
  void TearDown() override {
    emulator::machine() = usual_;
    emulator::set_device_count(usual_count_);
  }

  static std::string reason() {
    const Gpu gpu = select_gpu(0);
    EXPECT_EQ(gpu.index, -1);
    EXPECT_TRUE(gpu.present);
    EXPECT_FALSE(gpu.name.ends_with('.'));
    return gpu.name;
  }

 private:
  const emulator::Machine usual_ = emulator::machine();
  const int usual_count_ = emulator::device_count();
};

TEST_F(DescribedMachine, WithoutADriverNothingIsPresent) {
  emulator::set_device_count(0);
  EXPECT_EQ(select_gpu(0).index, -1);
  EXPECT_FALSE(select_gpu(0).present);
}

TEST_F(DescribedMachine, AnUnusableGpuHasACauseAndARemedy) {
  emulator::machine().fault = "old-driver";
  EXPECT_PRED2(has, reason(), ".4 and this build needs 1");
  EXPECT_PRED2(has, reason(), "install a newer driver");
  emulator::machine().fault = "fabric-manager";
  EXPECT_PRED2(has, reason(), "error 802");
  EXPECT_PRED2(has, reason(), "start nvidia-fabricmanager");
  emulator::machine() = {"", "Tesla T4", 75, 0};
  EXPECT_PRED2(has, reason(), "Tesla T4 has compute capability 7.5, and our kernels need 8.0");
}

TEST_F(DescribedMachine, EveryFallbackFromCudnnHasItsReason) {
  EXPECT_PRED2(has, make_cuda_device(select_gpu(0), true)->why_not_cudnn({1, 8, 1, 8}, Type::bf16), "--attention own");
  const auto device = make_cuda_device(select_gpu(0), false);
  EXPECT_PRED2(has, device->why_not_cudnn({1, 8, 1, 8}, Type::f32), "--precision bf16");
  EXPECT_PRED2(has, device->why_not_cudnn({1, 8, 1, 20}, Type::bf16), "not 20");
  EXPECT_PRED2(has, device->why_not_cudnn({1, 1, 1, 8}, Type::bf16), "--seq-len");
  EXPECT_EQ(device->why_not_cudnn({1, 8, 1, 8}, Type::bf16), "");
  emulator::machine().cudnn_version = 91500;
  EXPECT_PRED2(has, make_cuda_device(select_gpu(0), false)->why_not_cudnn({1, 8, 1, 8}, Type::bf16), "9.15.0 can give");
}

TEST_F(DescribedMachine, LibrariesNameWhatPicksAKernel) {
  emulator::machine().capability = 120;
  emulator::machine().cudnn_version = 91900;
  const std::string libraries = make_cuda_device(select_gpu(0), false)->libraries();
  EXPECT_TRUE(libraries.starts_with("compute capability 12.0, 132 SMs, CUDA 1")) << libraries;
  EXPECT_PRED2(has, libraries, ", cuBLASLt 1");
  EXPECT_TRUE(libraries.ends_with(", cuDNN 9.19.0")) << libraries;
}

// Llama 8B at its real size, in a dry run, which checks each call's addresses, extents and workspace.
TEST_F(DescribedMachine, TheCardDecidesTheCallsOfALongBackwardPass) {
  constexpr AttentionShape shape{2, 65536, 32, 128, 8};
  emulator::set_dry_run(true);
  for (const auto& [capability, version, calls] :
       {std::tuple{80, 92900, 64}, {90, 91900, 64}, {90, 92500, 1}, {100, 91900, 1}, {120, 92900, 64}}) {
    emulator::machine().capability = capability;
    emulator::machine().cudnn_version = version;
    const Gpu gpu = select_gpu(0);
    const auto device = make_cuda_device(gpu, false);
    std::vector<Allocation> allocations;
    const auto take = [&](Type type, i64 rows, i64 cols) {
      return Tensor{allocations.emplace_back(device->allocate(rows * cols * size_of(type))).get(), type, rows, cols};
    };
    const i64 M = shape.B * shape.T, C = shape.H * shape.D;
    device->set_workspace(take(Type::byte, 1, gpu::workspace_bytes(shape, Type::bf16, false, gpu.kind)));
    emulator::counts() = {};
    device->run(AttentionBackward{take(Type::bf16, M, shape.qkv_width()), take(Type::bf16, M, C),
                                  take(Type::bf16, M, C), take(Type::f32, M, shape.H),
                                  take(Type::bf16, M, shape.qkv_width()), shape});
    EXPECT_EQ(emulator::counts().cudnn_calls, calls) << capability;
    EXPECT_EQ(emulator::counts().launches, calls == 1 ? 0 : calls) << capability;
  }
  emulator::set_dry_run(false);
}

// The four query heads of a group give dV = 256, 1, 1 and 1. Summed in bf16, that would be 256 and not 260.
TEST_F(DescribedMachine, AGroupsHeadsAreSummedInFp32) {
  constexpr AttentionShape shape{1, 2, 4, 8, 1};
  Gpu gpu = select_gpu(0);
  gpu.kind = {80, 91900, 0};
  const auto device = make_cuda_device(gpu, false);
  const Allocation workspace = device->allocate(gpu::matmul_workspace), memory = device->allocate(5 * 512);
  device->set_workspace({workspace.get(), Type::byte, 1, gpu::matmul_workspace});
  const auto matrix = [&](i64 index, i64 cols) { return Tensor{memory.get(), Type::bf16}.view(256 * index, 2, cols); };
  const Tensor qkv = matrix(0, 48), d_qkv = matrix(1, 48), out = matrix(2, 32), d_out = matrix(3, 32);
  const Tensor logsumexp{matrix(4, 0).data, Type::f32, 4, 2};

  std::vector<float> gradient(d_out.size());  // Only the first position has one, and it sees only itself.
  for (i64 head = 0; head < 4; ++head) gradient[head * 8] = head == 0 ? 256 : 1;
  upload_floats(*device, d_out, gradient);
  device->fill(qkv, 0);
  device->run(Attention{out, logsumexp, qkv, shape});
  device->run(AttentionBackward{d_qkv, d_out, out, logsumexp, qkv, shape});
  EXPECT_EQ(download_floats(*device, d_qkv)[40], 260);
}

TEST_F(DescribedMachine, OnlyHopperFusesGeluIntoTheProduct) {
  for (const int capability : {80, 89, 90, 100, 120}) {
    emulator::machine().capability = capability;
    const auto device = make_cuda_device(select_gpu(0), false);
    const Allocation workspace = device->allocate(gpu::matmul_workspace), memory = device->allocate(5 * 512);
    device->set_workspace({workspace.get(), Type::byte, 1, gpu::matmul_workspace});
    const auto matrix = [&](i64 index, i64 rows) {
      return Tensor{memory.get(), Type::bf16}.view(256 * index, rows, 16);
    };
    emulator::counts() = {};
    device->run(Linear{.out = matrix(0, 16),
                       .gelu = matrix(1, 16),
                       .in = matrix(2, 16),
                       .weight = matrix(3, 16),
                       .bias = matrix(4, 1)});
    EXPECT_EQ(emulator::counts().launches, capability == 90 ? 0 : 1) << capability;
  }
}

}  // namespace
