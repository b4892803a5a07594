// What the emulator's own tests share: a fixture with two streams, buffers, and a check for refusals.
#pragma once

#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "dev/emulator/control.h"

#define EXPECT_OK(call) EXPECT_EQ(static_cast<int>(call), 0)

// The call must return `status` and print one line that mentions `cause`.
#define EXPECT_REFUSED(call, status, cause)                                   \
  do {                                                                        \
    testing::internal::CaptureStderr();                                       \
    EXPECT_EQ(call, status);                                                  \
    emulator::expect_one_line(testing::internal::GetCapturedStderr(), cause); \
  } while (false)

namespace emulator {

inline void expect_one_line(const std::string& printed, const char* cause) {
  EXPECT_TRUE(printed.starts_with("emulator: ")) << printed;
  EXPECT_NE(printed.find(cause), std::string::npos) << printed;
  EXPECT_EQ(std::count(printed.begin(), printed.end(), '\n'), 1) << printed;
}

class TwoStreams : public testing::Test {
 protected:
  void SetUp() override {
    EXPECT_OK(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
    EXPECT_OK(cudaStreamCreateWithPriority(&second, cudaStreamNonBlocking, -1));
    EXPECT_OK(cudaEventCreate(&event));
  }

  void TearDown() override {
    EXPECT_OK(cudaDeviceSynchronize());
    for (void* buffer : buffers_) EXPECT_OK(cudaFree(buffer));
    for (void* buffer : pinned_buffers_) EXPECT_OK(cudaFreeHost(buffer));
    EXPECT_OK(cudaEventDestroy(event));
    EXPECT_OK(cudaStreamDestroy(first));
    EXPECT_OK(cudaStreamDestroy(second));
    set_dry_run(false);
    set_seed(0);
  }

  template <class T = float>
  T* allocate(size_t count) {
    EXPECT_OK(cudaMalloc(&buffers_.emplace_back(), count * sizeof(T)));
    return static_cast<T*>(buffers_.back());
  }

  float* allocate_pinned(size_t count) {
    EXPECT_OK(cudaMallocHost(&pinned_buffers_.emplace_back(), count * sizeof(float)));
    return static_cast<float*>(pinned_buffers_.back());
  }

  template <class T = float>
  T* upload(const std::vector<T>& values) {
    T* buffer = allocate<T>(values.size());
    EXPECT_OK(cudaMemcpyAsync(buffer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice, first));
    EXPECT_OK(cudaStreamSynchronize(first));
    return buffer;
  }

  // Waits for both streams.
  template <class T>
  std::vector<T> download(const T* buffer, size_t count) {
    std::vector<T> values(count);
    EXPECT_OK(cudaDeviceSynchronize());
    EXPECT_OK(cudaMemcpyAsync(values.data(), buffer, count * sizeof(T), cudaMemcpyDeviceToHost, first));
    return values;
  }

  cudaStream_t first = nullptr;
  cudaStream_t second = nullptr;
  cudaEvent_t event = nullptr;

 private:
  std::vector<void*> buffers_;
  std::vector<void*> pinned_buffers_;
};

}  // namespace emulator
