// Collectives through MPI, made by a host task in the communication stream. On the CPU they work in place.
// A GPU's data is copied to pinned memory and back, which works for ranks that share a GPU, unlike NCCL.
#include "src/comm/communicator.h"

namespace {

class MpiTransport final : public Transport {
 public:
  MpiTransport(Device& device, Group& group, i64 largest_bytes) : device_(device), group_(group) {
    if (device.is_host()) return;
    for (Allocation& buffer : staging_) buffer = device.allocate_host(largest_bytes);
  }

  void all_gather(const Tensor& whole, const Tensor& mine) override {
    const Tensor host_whole = on_host(whole, 0), host_mine = on_host(mine, 1);
    move(host_mine, mine);
    device_.call_on_host([=, this] { group_.all_gather(host_whole, host_mine); });
    move(whole, host_whole);
  }

  void all_to_all(const Tensor& received, const Tensor& whole, i64 offset) override {
    const Tensor host_whole = on_host(whole, 0), host_received = on_host(received, 1);
    for (i64 at = offset; at < whole.size(); at += whole.size() / group_.size()) {
      move(host_whole.slice(at, received.cols), whole.slice(at, received.cols));
    }
    device_.call_on_host([=, this] { group_.all_to_all(host_received, host_whole, offset); });
    move(received, host_received);
  }

  void reduce_scatter(const Tensor& whole) override { in_place(whole, &Group::reduce_scatter); }
  void all_reduce(const Tensor& values) override { in_place(values, &Group::all_reduce); }

 private:
  void in_place(const Tensor& values, void (Group::*collective)(const Tensor&)) {
    const Tensor host_values = on_host(values, 0);
    move(host_values, values);
    device_.call_on_host([=, this] { (group_.*collective)(host_values); });
    move(values, host_values);
  }

  Tensor on_host(Tensor tensor, int buffer) const {
    if (!device_.is_host()) tensor.data = staging_[buffer].get();
    return tensor;
  }

  void move(const Tensor& to, const Tensor& from) {
    if (to.data != from.data) device_.copy(to.data, from.data, from.bytes(), Stream::comm);
  }

  Device& device_;
  Group& group_;
  Allocation staging_[2] = {{nullptr, nullptr}, {nullptr, nullptr}};
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(Device& device, Group& group, i64 largest_bytes) {
  return std::make_unique<MpiTransport>(device, group, largest_bytes);
}
