// A micro-batch, as a pass needs it. For running text that is the first three arrays of Batch, and the rest of this
// file can be skipped. Conversations differ in length and only their answers count, so there batch.cpp leaves out
// what work it can.
#pragma once

#include <algorithm>
#include <vector>

#include "src/config/config.h"

// B sequences as the loader reads them, each filled up to --seq-len.
struct Sequences {
  explicit Sequences(i64 count) : tokens(count), targets(count, -1), positions(count) {}
  i64 ignored() const { return std::ranges::count(targets, -1); }

  std::vector<int> tokens;
  std::vector<int> targets;    // A target that carries no loss is -1.
  std::vector<int> positions;  // Each token's place in its own conversation.
};

struct BatchShape {
  i64 B, T;
  i64 head_rows = B * T;  // How many of the rows go through the output head.
  bool packed = false;    // The batch has positions.
  bool masked = false;    // The blocks need those, to keep conversations apart.
};

// int32 arrays of (B, T) that lie one after another. Those that a batch does not need are empty.
struct Batch {
  Batch(const Tensor& all, const BatchShape& shape);
  // How many integers the largest micro-batch of a run takes.
  static i64 most_integers(const TrainingConfig& config);

  Tensor tokens;
  Tensor targets;  // One for each row that goes through the head.
  Tensor order;    // The rows, sorted by their tokens. The embedding's backward pass needs that.

  Tensor positions, position_order;  // If the sequences are packed. See ops.h.
  Tensor head_rows;                  // If only some rows go through the head: those rows.
  Tensor head_places;                // Each row's place among them. The other rows all have the place after the last.
  bool masked;
};

// Writes the arrays to host memory. The shape follows from the sequences and the settings, and from nothing else.
BatchShape lay_out_batch(int* memory, const Sequences& sequences, const TrainingConfig& config);

// The kind of pass that these conversations make on a GPU. The kinds are few, because cuDNN takes seconds to plan one.
PassKind gpu_pass_kind(const Sequences& sequences, const TrainingConfig& config);
// All kinds that the run's micro-batches can have.
std::set<PassKind> gpu_pass_kinds(const TrainingConfig& config);
