// Our attention graphs against the real cuDNN, for a GPU that is only described. Plans are built, down to the
// compiled kernel, but nothing runs. driver_stand_in.sh makes the libcuda that this needs.
#include <gtest/gtest.h>

#include "kernels/cuda/cudnn_attention_graphs.h"
#include "kernels/cuda/cudnn_plan.h"
#include "kernels/cuda/workspace.h"

namespace gpu {
namespace {

struct DescribedH100 : PlanTarget {
  DescribedH100() {
    const std::string json =
        R"({"deviceName":"NVIDIA H100 80GB HBM3","deviceVer":900,"driverVer":13000,"cudaDeviceId":0,"pciDeviceId":0,)"
        R"("isTccDriver":0,"supportCoopLaunch":1,"multiProcessorCount":132,"warpSize":32,"maxCtasPerSM":32,)"
        R"("maxThreadsPerBlock":1024,"maxThreadsPerSM":2048,"maxBlockSize":[1024,1024,64],)"
        R"("maxGridSize":[2147483647,65535,65535],"regsPerBlock":65536,"maxRegistersPerSM":65536,)"
        R"("maxSharedMemoryPerBlock":49152,"maxSharedMemoryPerBlockOptin":232448,"reservedSharedMemoryPerBlock":1024,)"
        R"("totalGlobalMem":85028896768,"l2CacheSize":52428800,"smClockRateKHz":1980000,"memClockRateKHz":2619000})";
    properties.set_all(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, std::ssize(json), json.c_str())
        .finalize();
  }
  void apply_to_heuristic(Descriptor& heuristic) const override {
    heuristic.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, properties);
  }
  void apply_to_plan(Descriptor& plan) const override { plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, properties); }

  Descriptor properties{CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR};
};

TEST(Cudnn, BuildsOurGraphsWithinThePlannedWorkspace) {
  // d12, d48, d72, and a length that is no multiple of a tile.
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{64, 1024, 12, 64}, {16, 1024, 25, 64}, {4, 1024, 30, 96}, {64, 1000, 12, 64}}) {
    SCOPED_TRACE(cat(shape.B, " ", shape.T, " ", shape.H, " ", shape.D));
    const i64 room = workspace_bytes(shape, Type::bf16, false) - delta_bytes(shape);
    EXPECT_TRUE(make_cudnn_plan(forward_graph(shape), DescribedH100(), room));
    const std::optional<CudnnPlan> backward = make_cudnn_plan(backward_graph(shape), DescribedH100(), room);
    ASSERT_TRUE(backward);
    // Only the deterministic engine stores dS, so this size tells which one was chosen.
    EXPECT_GE(backward->workspace_bytes, 2 * shape.B * shape.H * shape.T * shape.T);
  }
}

TEST(Cudnn, RefusalIsNoError) {
  EXPECT_FALSE(make_cudnn_plan(forward_graph({2, 64, 2, 20}), DescribedH100(), INT64_MAX));
}

// cuDNN accepts wrong strides without a word, so they are held against the layout that ops.h documents.
TEST(Cudnn, StridesAndPointersReachTheRightElements) {
  const AttentionShape s{2, 5, 3, 8};
  const i64 C = s.H * s.D;
  std::vector<bf16> qkv(s.B * s.T * 3 * C), d_qkv(qkv.size()), out(s.B * s.T * C), d_out(out.size());
  const auto view = [&](std::vector<bf16>& values) {
    return Tensor{values.data(), Type::bf16, s.B * s.T, std::ssize(values) / (s.B * s.T)};
  };
  const Bindings bindings =
      bind_tensors(AttentionBackward{view(d_qkv), view(d_out), view(out), {}, view(qkv), s}, nullptr);

  const auto expect = [&](Argument argument, const std::vector<bf16>& values, i64 parts, i64 part) {
    const auto bound =
        std::find_if(bindings.begin(), bindings.end(), [&](const auto& binding) { return binding.first == argument; });
    const Dims strides = head_layout(s, parts).strides, swapped = head_layout(s, parts).transposed().strides;
    for (i64 i = 0; i < s.B * s.T * C; ++i) {
      const i64 d = i % s.D, h = i / s.D % s.H, t = i / C % s.T, b = i / C / s.T;
      const bf16 *wanted = &values[((b * s.T + t) * parts + part) * C + h * s.D + d],
                 *start = static_cast<bf16*>(bound->second);
      ASSERT_EQ(start + b * strides[0] + h * strides[1] + t * strides[2] + d * strides[3], wanted);
      ASSERT_EQ(start + b * swapped[0] + h * swapped[1] + d * swapped[2] + t * swapped[3], wanted);
    }
  };
  expect(Argument::q, qkv, 3, 0);
  expect(Argument::k, qkv, 3, 1);
  expect(Argument::v, qkv, 3, 2);
  expect(Argument::d_q, d_qkv, 3, 0);
  expect(Argument::d_k, d_qkv, 3, 1);
  expect(Argument::d_v, d_qkv, 3, 2);
  expect(Argument::out, out, 1, 0);
  expect(Argument::d_out, d_out, 1, 0);
}

}  // namespace
}  // namespace gpu
