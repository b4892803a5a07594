// The CPU's kernels: one `run` for each operation of ops.h.
//
// Nearly all have the same outline. each_row() deals the rows of a tensor out to the threads, and the work on one row
// is a loop that the compiler turns into vector code. It is written once, for a type T that is float or bf16.
#pragma once

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/team.h"

namespace cpu {

// Working memory. A thread has one block for the task that it is on, and one that it shares with the tasks that it
// deals out. A block is aligned to 256 bytes, and is valid until the thread asks for it again. It is kept between
// calls, so once it has grown to the largest need, nothing more is allocated.
enum class Use { task, operation };
float* scratch(i64 count, Use use = Use::task);

void run(Team& team, const Embedding& op);
void run(Team& team, const EmbeddingBackward& op);
void run(Team& team, const Norm& op);
void run(Team& team, const NormBackward& op);
void run(Team& team, const Linear& op);
void run(Team& team, const LinearBackward& op);
void run(Team& team, const Multiply& op);
void run(Team& team, const Gelu& op);
void run(Team& team, const GeluBackward& op);
void run(Team& team, const Swiglu& op);
void run(Team& team, const SwigluBackward& op);
void run(Team& team, const Rotary& op);
void run(Team& team, const RotaryBackward& op);
void run(Team& team, const Attention& op);
void run(Team& team, const AttentionBackward& op);
void run(Team& team, const CrossEntropy& op);
void run(Team& team, const AddGradients& op);
void run(Team& team, const SumSquares& op);
void run(Team& team, const ClipScale& op);
void run(Team& team, const AdamW& op);
void run(Team& team, const Dequantize& op);

// Calls visit(values, row) for each row of `tensor`, where `values` points at the row, as a float* or a bf16*.
template <class Visit>
void each_row(Team& team, const Tensor& tensor, const Visit& visit) {
  with_type(tensor, [&]<class T>(T) { team.each(tensor.rows, [&](i64 row) { visit(tensor.row<T>(row), row); }); });
}

// A flat run of parameters as a matrix with a chunk in each row.
inline Tensor chunks_of(const Tensor& flat) { return flat.view(0, flat.size() / chunk_size, chunk_size); }

// The gradient of a bias or of a norm's weight is a sum over all the rows. This is each_row with a third argument for
// the visit: `sums`, (outputs.size(), cols) floats that it adds its row's terms to. The totals are then added to
// `outputs`, any of which may be left out.
//
// A task is a band of rows with sums of its own, and the bands' sums are added in order at the end.
template <class Visit>
void sum_over_rows(Team& team, const Tensor& tensor, i64 cols, std::initializer_list<Tensor> outputs,
                   const Visit& visit) {
  const i64 band = std::max<i64>(32, ceil_div(tensor.rows, 64)), bands = ceil_div(tensor.rows, band);
  const i64 stride = round_up(std::ssize(outputs) * cols, 16);  // Two threads should not write to one cache line.
  float* sums = scratch(bands * stride, Use::operation);
  with_type(tensor, [&]<class T>(T) {
    team.each(bands, [&](i64 index) {
      float* mine = sums + index * stride;
      std::fill_n(mine, stride, 0.F);
      const i64 end = std::min(tensor.rows, (index + 1) * band);
      for (i64 row = index * band; row < end; ++row) visit(tensor.row<T>(row), row, mine);
    });
    for (i64 other = 1; other < bands; ++other) add_row(sums, sums + other * stride, stride);
    for (const Tensor& output : outputs) {
      if (output) add_row(output.as<T>(), sums, cols);
      sums += cols;
    }
  });
}

}  // namespace cpu
