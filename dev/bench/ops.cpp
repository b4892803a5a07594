// Each operation's time inside real training steps, beside its floor: the time that its arithmetic would take at
// this device's measured matmul rate, or its least possible traffic at the measured copy rate, whichever is longer.
// It takes train_gpt's flags: make bench-ops ARGS="-e d12 -b 64"
#include <iostream>

#include "dev/bench/prepared_run.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/team.h"
#include "src/train/timeline.h"

namespace {

struct Cost {
  double flops = 0, bytes = 0, seconds = 0;
};

// A tensor that is both read and written is listed twice.
double bytes_of(std::initializer_list<Tensor> tensors) {
  double bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor ? static_cast<double>(tensor.bytes()) : 0;
  return bytes;
}

// One product of queries with keys, of which the mask leaves half.
double score_flops(const AttentionShape& s) { return static_cast<double>(s.B * s.H * s.T * s.T * s.D); }

Cost cost(const Embedding& o) { return {0, bytes_of({o.out, o.out})}; }
Cost cost(const EmbeddingBackward& o) { return {0, bytes_of({o.d_out})}; }
Cost cost(const Norm& o) { return {0, bytes_of({o.out, o.sum, o.in, o.branch})}; }
Cost cost(const NormBackward& o) { return {0, bytes_of({o.d_x, o.overwrite ? Tensor{} : o.d_x, o.d_out, o.x})}; }
Cost cost(const Linear& o) { return {2.0 * o.out.size() * o.in.cols, bytes_of({o.out, o.gelu, o.in, o.weight})}; }
Cost cost(const LinearBackward& o) {
  return {(o.d_weight ? 4.0 : 2.0) * o.d_out.size() * o.in.cols,
          bytes_of({o.d_in, o.d_weight, o.d_out, o.d_weight ? o.in : Tensor{}, o.weight})};
}
Cost cost(const Multiply& o) {
  const double out = o.out.rows * o.out.cols, factors = o.a.rows * o.a.cols + o.b.rows * o.b.cols;
  return {2 * out * (o.transpose_a ? o.a.rows : o.a.cols), ((o.add ? 2 : 1) * out + factors) * size_of(o.out.top.type)};
}
Cost cost(const Dequantize& o) { return {0, bytes_of({o.out, o.blocks})}; }
Cost cost(const Gelu& o) { return {0, bytes_of({o.out, o.in})}; }
Cost cost(const GeluBackward& o) { return {0, bytes_of({o.gradient, o.gradient, o.in})}; }
Cost cost(const Swiglu& o) { return {0, bytes_of({o.out, o.in})}; }
Cost cost(const SwigluBackward& o) { return {0, bytes_of({o.d_in, o.d_out, o.in})}; }
// Without the head norms, the value heads are not touched.
double turned_share(const AttentionShape& s, bool normed) {
  return normed ? 1 : static_cast<double>(s.H + s.K) / (s.H + 2 * s.K);
}
Cost cost(const Rotary& o) { return {0, bytes_of({o.out, o.in}) * turned_share(o.shape, bool{o.q_weight})}; }
Cost cost(const RotaryBackward& o) {
  return {0, bytes_of({o.gradient, o.gradient, o.q_weight ? o.in : Tensor{}}) * turned_share(o.shape, false)};
}
Cost cost(const Attention& o) { return {2 * score_flops(o.shape), bytes_of({o.out, o.qkv})}; }
Cost cost(const AttentionBackward& o) { return {5 * score_flops(o.shape), bytes_of({o.d_qkv, o.d_out, o.out, o.qkv})}; }
Cost cost(const CrossEntropy& o) { return {0, bytes_of({o.logits, o.logits})}; }
Cost cost(const AddGradients& o) { return {0, bytes_of({o.sum, o.from_zero ? Tensor{} : o.sum, o.parts})}; }
Cost cost(const SumSquares& o) { return {0, bytes_of({o.values})}; }
Cost cost(const ClipScale&) { return {0, sizeof(Totals)}; }
Cost cost(const AdamW& o) {
  return {0, bytes_of({o.weights, o.gradient}) + 2 * bytes_of({o.mean, o.variance}) +
                 (o.master ? 2 * bytes_of({o.master}) : bytes_of({o.weights}))};
}

double best_seconds(Device& device, const std::function<void()>& work) {
  const Event start = device.create_event(true), end = device.create_event(true);
  double best = INFINITY;
  for (int repeat = 0; repeat < 5; ++repeat) {
    device.record(start, Stream::compute);
    work();
    device.record(end, Stream::compute);
    device.synchronize(Stream::compute);
    best = std::min(best, device.seconds_between(start, end));
  }
  return best;
}

Cost peak_rates(Device& device, Type type) {
  const i64 side = device.is_host() ? 1024 : 8192, half = i64{256} << 20;
  const Allocation memory = device.allocate(2 * half + 4 * side * side);
  const Tensor all{memory.get(), type, 1, 2 * half / size_of(type)};
  device.fill(all, 0x3c);
  const Linear product{.out = all.view(all.size(), side, side),
                       .in = all.view(0, side, side),
                       .weight = all.view(side * side, side, side)};
  return {cost(product).flops / best_seconds(device, [&] { device.run(product); }),
          2.0 * half / best_seconds(device, [&] {
            device.copy(all.slice(all.size() / 2, 0).data, all.data, half, Stream::compute);
          })};
}

// On AMX a whole Linear spends much of its time outside the tiles, so it is no floor. This is the tiles' own rate, on
// packed factors that stay in the nearest cache.
double tile_rate(Device& device, int threads) {
  constexpr i64 side = 32, depth = 256, repeats = 2000;
  cpu::Team team(threads);
  const auto multiply = [](i64) {
    const cpu::Multiplier<bf16>& tiles = cpu::best_multiplier(bf16{});
    const std::vector<bf16> values(side * depth, narrow<bf16>(0.3F));
    alignas(64) float a[side * depth], b[side * depth], c[side * side];
    const cpu::Factor<float> packed_a = tiles.pack_a(a, {values.data(), depth}, side, depth);
    const cpu::Panels packed_b = tiles.pack_b(b, {values.data(), side}, depth, side);
    for (i64 repeat = 0; repeat < repeats; ++repeat) tiles.gemm(c, side, packed_a, packed_b, {side, side, depth});
  };
  return 2.0 * side * side * depth * repeats * threads / best_seconds(device, [&] { team.each(threads, multiply); });
}

void benchmark(PreparedRun& run) {
  Device& device = run.trainer.device;
  run.trainer.step(1, run.loader);  // This one warms up.

  constexpr int steps = 2;
  std::map<std::string, Cost> costs;
  Timeline timeline(device);
  for (i64 step = 2; step < 2 + steps; ++step) {
    timeline.begin_step(true);
    device.observer = [&, time = device.observer](const Work& work, const std::function<void()>& queue) {
      if (!work.op) return queue();
      // One operation runs at a time, so that the two streams do not slow each other.
      device.synchronize(work.stream == Stream::comm ? Stream::compute : Stream::comm);
      time(work, queue);
      const Cost more = std::visit([](const auto& arguments) { return cost(arguments); }, *work.op);
      costs[work.name].flops += more.flops;
      costs[work.name].bytes += more.bytes;
    };
    run.trainer.step(step, run.loader);
    timeline.end_step();
  }
  for (const Timeline::Span& span : timeline.spans) costs[span.name].seconds += span.seconds;

  const Type type = run.settings.sharding.weight_type();
  Cost peak = peak_rates(device, type);
  if (device.is_host() && cpu_unit(type).name == "AMX") peak.flops = tile_rate(device, run.run.placement.threads);
  if (run.trainer.comm.rank() != 0) return;
  std::cout << run.backend.description << "\nmatmul " << fixed(peak.flops / 1e9, 0) << " GFLOP/s, copy "
            << fixed(peak.bytes / 1e9, 1) << " GB/s\n\n"
            << "operation             ms a step   floor, ms   floor/time\n";
  for (const auto& [name, spent] : costs) {
    const double floor = std::max(spent.flops / peak.flops, spent.bytes / peak.bytes);
    std::cout << std::left << std::setw(20) << name << std::right << std::setw(11)
              << fixed(1e3 * spent.seconds / steps, 2) << std::setw(12) << fixed(1e3 * floor / steps, 2)
              << std::setw(12) << fixed(100 * floor / spent.seconds, 0) << "%\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  CommandLine line(argc, argv);
  if (line.settings.device.threads == unset) line.settings.device.threads = 1;  // Like the copy that sets the floor.
  return run_tool(line, benchmark);
}
