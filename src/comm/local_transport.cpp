// The collectives of a lone rank: its slice is the whole, so moving data is a copy and summing it is nothing.
#include "src/comm/communicator.h"

namespace {

class LocalTransport final : public Transport {
 public:
  explicit LocalTransport(Device& device) : device_(device) {}

  void all_gather(const Tensor& whole, const Tensor& mine) override {
    if (whole.data != mine.data) device_.copy(whole.data, mine.data, mine.bytes(), Stream::comm);
  }
  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) override {
    all_gather(received, whole.slice(offset, received.size()));
  }
  void reduce_scatter(const Tensor&) override {}
  void all_reduce(const Tensor&) override {}

 private:
  Device& device_;
};

}  // namespace

std::unique_ptr<Transport> make_local_transport(Device& device) { return std::make_unique<LocalTransport>(device); }
