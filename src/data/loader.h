// Which tokens make up each micro-batch of the run. The answer is a pure function of the seed and the
// micro-batch's number, so it cannot depend on the number of ranks, and a checkpoint needs only the step.
#pragma once

#include "src/data/corpus.h"
#include "src/settings.h"

class Loader {
 public:
  // The loader refers to the corpus.
  Loader(const Corpus& corpus, const Settings& settings, bool shuffle);

  // Window w is tokens w T ... w T + T: T inputs, and the targets one further on.
  i64 windows() const { return std::max<i64>(corpus_.size() - 1, 0) / T_; }
  i64 window_of(i64 sequence) const;

  // Writes the arrays of a Batch, in its order.
  void fill(int* batch, i64 micro_batch) const;

 private:
  const Corpus& corpus_;
  i64 B_, T_, vocab_, seed_;
  bool shuffle_;
};
