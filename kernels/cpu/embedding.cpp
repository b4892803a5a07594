// Token and position embeddings.
#include "kernels/cpu/backend.h"

namespace cpu {

void run(Team& team, const Embedding& op) {
  with_type(op.out, [&]<class T>(T) {
    const i64 C = op.out.cols;
    team.each(op.out.rows, [&](i64 row) {
      const T* token = op.token_table.as<T>() + op.tokens.as<int>()[row] * C;
      const T* position = op.position_table.as<T>() + row % op.tokens.cols * C;
      T* out = op.out.as<T>() + row * C;
#pragma omp simd
      for (i64 c = 0; c < C; ++c) out[c] = narrow<T>(widen(token[c]) + widen(position[c]));
    });
  });
}

void run(Team& team, const EmbeddingBackward& op) {
  with_type(op.d_out, [&]<class T>(T) {
    const i64 M = op.d_out.rows, C = op.d_out.cols;
    const T* d_out = op.d_out.as<T>();
    const int* tokens = op.tokens.as<int>();
    const int* order = op.order.as<int>();

    // Seen as (B, T * C), the positions' gradient is a sum over the rows.
    const i64 sequence = op.tokens.cols * C;
    add_column_sums(team, op.d_position_table.as<T>(), op.tokens.rows, sequence,
                    [=](i64 b, i64 i) { return widen(d_out[b * sequence + i]); });

    // Equal tokens are neighbours in `order`. The task at the start of such a run sums all of it.
    team.each(M, [&](i64 start) {
      const int token = tokens[order[start]];
      if (start > 0 && tokens[order[start - 1]] == token) return;
      T* d_token = op.d_token_table.as<T>() + token * C;
      float* sum = team.scratch(C);
      convert(sum, C, d_token, C, 1, C);
      for (i64 i = start; i < M && tokens[order[i]] == token; ++i) {
        const T* row = d_out + order[i] * C;
#pragma omp simd
        for (i64 c = 0; c < C; ++c) sum[c] += widen(row[c]);
      }
      convert(d_token, C, sum, C, 1, C);
    });
  });
}

}  // namespace cpu
