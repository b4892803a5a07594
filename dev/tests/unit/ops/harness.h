// One harness for every operation, on either backend and in either type. Inputs are random and exact in
// bf16. Outputs start as NaN, and every buffer lies between guards that are checked after the test.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>

#include "dev/tests/reference/ops.h"
#include "kernels/cpu/device.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/workspace.h"
#include "kernels/error.h"
#include "kernels/floats.h"

using reference::Values;

struct OpCase {
  bool cuda;
  Type type;
};

// A tensor on the device, with the values that it was given.
struct Buffer : Tensor {
  Values given;
};

class OpTest : public testing::TestWithParam<OpCase> {
 protected:
  void SetUp() override {
    if (!GetParam().cuda) {
      device = make_cpu_device(3);
      return;
    }
    const Gpu gpu = select_gpu(0);
    ASSERT_GE(gpu.index, 0) << gpu.name;
    open(gpu);
  }

  void open(const Gpu& gpu) {
    device = make_cuda_device(gpu, std::getenv("OWN_ATTENTION") != nullptr);
    give_workspace(gpu::matmul_workspace);
  }

  void give_workspace(i64 bytes) {
    device->set_workspace({allocations_.emplace_back(device->allocate(bytes)).get(), Type::byte, 1, bytes});
  }

  void TearDown() override {
    for (const Tensor& guard : guards_) {
      std::string bytes(guard.size(), '\0');
      device->download(bytes.data(), guard);
      EXPECT_EQ(bytes, std::string(guard.size(), '\xff')) << "a kernel wrote outside its buffer";
    }
  }

  // All NaN.
  Buffer output(i64 rows, i64 cols, Type of) {
    constexpr i64 guard = 1024;
    const i64 bytes = rows * cols * size_of(of);
    const Tensor all{allocations_.emplace_back(device->allocate(bytes + 2 * guard)).get(), Type::byte, 1,
                     bytes + 2 * guard};
    device->fill(all, 0xff);
    guards_.insert(guards_.end(), {all.slice(0, guard), all.slice(guard + bytes, guard)});
    return {{all.slice(guard, 0).data, of, rows, cols}, {}};
  }
  Buffer output(i64 rows, i64 cols) { return output(rows, cols, type); }

  Buffer holding(const Values& values, i64 rows, Type of) {
    Buffer buffer = output(rows, std::ssize(values) / rows, of);
    upload_floats(*device, buffer, {values.begin(), values.end()});
    buffer.given = read(buffer);
    return buffer;
  }

  Values random_values(i64 count, double deviation = 1, double mean = 0) {
    Values values(count);
    for (double& value : values)
      value = widen(narrow<bf16>(static_cast<float>(mean + deviation * random_.at(drawn_++).normal())));
    return values;
  }
  Buffer input(i64 rows, i64 cols, double deviation = 1, double mean = 0) {
    return holding(random_values(rows * cols, deviation, mean), rows, type);
  }

  std::vector<int> random_tokens(i64 count, i64 below) {
    std::vector<int> tokens(count);
    for (int& token : tokens) token = static_cast<int>(random_.at(drawn_++).bits % below);
    return tokens;
  }
  Buffer integers(const std::vector<int>& values, i64 rows) {
    Buffer buffer = output(rows, std::ssize(values) / rows, Type::int32);
    device->upload(buffer, values.data());
    return buffer;
  }

  template <class Struct>
  Struct* on_device(const Struct& value) {
    const Buffer buffer = output(1, sizeof(Struct), Type::byte);
    device->upload(buffer, &value);
    return buffer.as<Struct>();
  }
  template <class Struct>
  Struct from_device(Struct* pointer) {
    Struct value{};
    device->download(&value, {pointer, Type::byte, 1, sizeof(Struct)});
    return value;
  }

  Values read(const Tensor& tensor) {
    const std::vector<float> floats = download_floats(*device, tensor);
    return {floats.begin(), floats.end()};
  }

  // In bf16 the limit is one rounding of the result, times `roundings`.
  testing::AssertionResult matches(const Tensor& actual, const Values& expected, double roundings = 1) {
    return within(read(actual), expected, actual.type == Type::bf16 ? roundings / 256 : 1e-5);
  }
  static testing::AssertionResult within(const Values& actual, const Values& expected, double limit) {
    const double error = reference::error(actual, expected);
    return error <= limit ? testing::AssertionSuccess()
                          : testing::AssertionFailure() << "error " << error << " above " << limit;
  }

  // The same for a matrix product that was added to `addends`. Some of cuBLASLt's kernels round the product to bf16
  // first, so on a GPU that sum is right too, within the same limit.
  testing::AssertionResult matches_added_product(const Values& actual, Values expected, const Values& addends) const {
    const double limit = type == Type::bf16 ? 1.0 / 256 : 1e-5;
    testing::AssertionResult rounded_once = within(actual, expected, limit);
    if (rounded_once || type != Type::bf16 || !GetParam().cuda || addends.empty()) return rounded_once;
    for (size_t i = 0; i < expected.size(); ++i) {
      const double addend = addends[i % addends.size()];
      expected[i] = widen(narrow<bf16>(static_cast<float>(expected[i] - addend))) + addend;
    }
    return within(actual, expected, limit);
  }

  // What `gradient` held, what it holds, and what it should: it must have grown by the derivative of
  // sum(forward() * d_out) with respect to x, which forward reads. Small tensors are taken whole. Of others these are
  // the two ends and a sample, and the rest is checked for being finite.
  struct Slopes {
    Values before, actual, expected;
  };
  Slopes slopes(const Buffer& gradient, Values& x, const Values& d_out, const std::function<Values()>& forward) {
    const auto objective = [&] {
      const Values out = forward();
      return std::inner_product(out.begin(), out.end(), d_out.begin(), 0.0);
    };
    const Values all = read(gradient);
    EXPECT_TRUE(std::ranges::all_of(all, [](double value) { return std::isfinite(value); }));
    const size_t count = d_out.size() < 2000 && x.size() < 2000 ? x.size() : 32;
    Slopes found;
    for (size_t n = 0; n < count; ++n) {
      const size_t i = count == x.size() ? n : n < 2 ? n * (x.size() - 1) : random_.at(drawn_++).bits % x.size();
      found.before.push_back(gradient.given.empty() ? 0 : gradient.given[i]);
      found.actual.push_back(all[i]);
      found.expected.push_back(found.before.back() + reference::slope(x[i], objective));
    }
    return found;
  }
  testing::AssertionResult is_gradient(const Buffer& gradient, Values& x, const Values& d_out,
                                       const std::function<Values()>& forward, double roundings = 1) {
    const Slopes found = slopes(gradient, x, d_out, forward);
    return within(found.actual, found.expected, gradient.type == Type::bf16 ? roundings / 256 : 1e-5);
  }

  // Both passes of attention, against float64.
  void check_attention(const AttentionShape& shape) {
    SCOPED_TRACE(cat(shape.B, " ", shape.T, " ", shape.H, " ", shape.D, " ", shape.K));
    const i64 M = shape.B * shape.T, C = shape.H * shape.D;
    Buffer qkv = input(M, shape.qkv_width());
    const Buffer out = output(M, C), logsumexp = output(shape.B * shape.H, shape.T, Type::f32), d_out = input(M, C),
                 d_qkv = output(M, shape.qkv_width());

    device->run(Attention{out, logsumexp, qkv, shape});
    device->run(AttentionBackward{d_qkv, d_out, out, logsumexp, qkv, shape});
    Values expected_logsumexp;
    // cuDNN rounds the softmax to bf16 before it multiplies, and backward starts from the rounded `out`.
    EXPECT_TRUE(matches(out, reference::attention(qkv.given, shape, &expected_logsumexp), 4));
    EXPECT_TRUE(matches(logsumexp, expected_logsumexp));
    EXPECT_TRUE(is_gradient(
        d_qkv, qkv.given, d_out.given, [&] { return reference::attention(qkv.given, shape); }, 8));
  }

  const Type type = GetParam().type;
  std::unique_ptr<Device> device;

 private:
  std::vector<Allocation> allocations_;
  std::vector<Tensor> guards_;
  Random random_{5};
  u64 drawn_ = 0;
};
