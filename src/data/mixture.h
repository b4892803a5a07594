// Training on several sources, each with a share of the sequences. A first reading can skip this file.
//
// The weights are rounded to whole parts of a period. The parts are dealt out evenly, and the period then repeats:
//
//   weights 70 and 30     a b a a a b a a b a   a b a a a b a a b a   ...
//
// So the number of a sequence alone says which source it comes from, and how many that source has given before.
#pragma once

#include <string>
#include <vector>

#include "kernels/tensor.h"

struct DataSource {
  // These four are as in the mixture's file. The globs are relative to it, and `val` may be empty.
  std::string name;
  double weight = 0;
  std::string train, val;

  std::string fingerprint = {};  // Of its training files.
  i64 place = 0;                 // How many sequences it has given, over all of its epochs.
  i64 first = 0, extent = 0;     // Where its tokens, or its rows, lie in the corpus that joins all sources.
};
using DataSources = std::vector<DataSource>;

constexpr i64 most_sources = 256;
inline bool is_weight(double weight) { return weight > 0 && weight <= 1e18; }

// Each source's whole parts of the period, which are at least 1.
std::vector<i64> parts_of_period(const DataSources& sources);

class Mixture {
 public:
  // The sources' places are those from before the run's sequence `start`.
  Mixture(DataSources sources, i64 start);

  // The source of the run's n-th sequence, and which of that source's own sequences it is.
  std::pair<const DataSource&, i64> draw(i64 sequence) const;
  // The sources, with their places from before that sequence.
  DataSources sources_before(i64 sequence) const;
  // The share of the sequences that a source really gets, after rounding.
  double share(size_t source) const { return static_cast<double>(turns_[source].size()) / period_.size(); }

 private:
  i64 place_before(size_t source, i64 sequence) const;

  DataSources sources_;
  i64 start_;
  std::vector<size_t> period_;           // The source that has each turn.
  std::vector<std::vector<i64>> turns_;  // The turns that each source has, in rising order.
};
