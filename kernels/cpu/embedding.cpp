// Embeddings. Forward copies a row of the token table for each token, and adds the row of its position.
// Backward sends each row of d_out back to the two table rows that it came from.
#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const Embedding& op) {
  const i64 C = op.out.cols;
  each_row(team, op.out, [&]<class T>(T* out, i64 row) {
    std::copy_n(op.token_table.row<T>(op.tokens.as<int>()[row]), C, out);
    if (op.position_table) add_row(out, op.position_table.row<T>(position_of(op.positions, row, op.tokens.cols)), C);
  });
}

// Row r of d_out is added to row keys[r] of the table. The rows of one key are neighbours in `order`, and the task at
// the start of such a run sums all of it, in fp32, and rounds once.
template <class T>
static void add_by_key(Team& team, const Tensor& d_table, const Tensor& d_out, const int* keys, const int* order) {
  const i64 M = d_out.rows, C = d_out.cols;
  team.each(M, [&](i64 start) {
    const int key = keys[order[start]];
    if (start > 0 && keys[order[start - 1]] == key) return;
    float* sum = scratch(C);
    std::fill_n(sum, C, 0.F);
    for (i64 i = start; i < M && keys[order[i]] == key; ++i) add_row(sum, d_out.row<T>(order[i]), C);
    add_row(d_table.row<T>(key), sum, C);
  });
}

void run(Team& team, const EmbeddingBackward& op) {
  with_type(op.d_out, [&]<class T>(T) {
    add_by_key<T>(team, op.d_token_table, op.d_out, op.tokens.as<int>(), op.order.as<int>());
    if (!op.d_position_table) return;
    if (op.positions) {
      add_by_key<T>(team, op.d_position_table, op.d_out, op.positions.as<int>(), op.position_order.as<int>());
      return;
    }

    // Position t gets row t of every sequence.
    const i64 M = op.d_out.rows, C = op.d_out.cols, length = op.tokens.cols;
    team.each(length, [&](i64 t) {
      float* sum = scratch(C);
      std::fill_n(sum, C, 0.F);
      for (i64 row = t; row < M; row += length) add_row(sum, op.d_out.row<T>(row), C);
      add_row(op.d_position_table.row<T>(t), sum, C);
    });
  });
}

}  // namespace cpu
