// Which tokens make up each micro-batch of the run. The answer is computed from the seed and the micro-batch's number
// alone. So it cannot depend on the number of ranks, and a checkpoint needs no state of the loader, only the step.
#pragma once

#include "src/data/corpus.h"
#include "src/data/mixture.h"
#include "src/model/batch.h"

class Loader {
 public:
  // The loader refers to the corpus. With a seed, it visits the windows in a new random order in each epoch.
  // `shift` is added to the number of every sequence. It keeps a run's place when a resume changes the batch size.
  Loader(const Corpus& corpus, const DataConfig& config, i64 vocab, std::optional<i64> seed = {}, i64 shift = 0)
      : corpus_(corpus), B_(config.micro_batch), T_(config.seq_len), vocab_(vocab), shift_(shift), seed_(seed) {}

  // Window w is the T + 1 tokens from w * T on. The first T of them are the inputs, and the last T the targets.
  // In a file of conversations, window w is row w instead.
  i64 windows() const { return windows_in(corpus_.extent()); }
  i64 windows_in(i64 extent) const { return corpus_.row_length() ? extent : std::max<i64>(extent - 1, 0) / T_; }
  // For a validation that reads only the first `count` sequences: they are then spread evenly over all of the windows.
  void spread(i64 count) { spread_count_ = count < windows() ? count : 0; }
  bool is_spread() const { return spread_count_ > 0; }
  // For a corpus that joins several sources. Each then has its own windows, its own order and its own epochs.
  void mix(const Mixture& mixture) { mixture_ = &mixture; }
  // The window that is the run's n-th sequence.
  i64 window_of(i64 sequence) const;

  // With `one_epoch`, the sequences past the end of the data have no targets. Otherwise the data starts again.
  Sequences read(i64 micro_batch, bool one_epoch = false) const;

 private:
  i64 start_of(i64 sequence) const;

  const Corpus& corpus_;
  i64 B_, T_, vocab_, shift_;
  std::optional<i64> seed_;
  i64 spread_count_ = 0;
  const Mixture* mixture_ = nullptr;
};
