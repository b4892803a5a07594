#include "src/data/mixture.h"

#include <algorithm>
#include <cmath>

std::vector<i64> parts_of_period(const DataSources& sources) {
  constexpr double nominal_period = 100'000;
  double total = 0;
  for (const DataSource& source : sources) total += source.weight;
  std::vector<i64> parts;
  for (const DataSource& source : sources)
    parts.push_back(std::max<i64>(1, std::llround(nominal_period * source.weight / total)));
  return parts;
}

Mixture::Mixture(DataSources sources, i64 start)
    : sources_(std::move(sources)), start_(start), turns_(sources_.size()) {
  // A source with p parts cuts the period into p equal spans, and is due in the middle of each. Of two that are due at
  // the same time, the one that is listed first goes first.
  const std::vector<i64> parts = parts_of_period(sources_);
  std::vector<std::pair<double, size_t>> due;
  for (size_t source = 0; source < parts.size(); ++source) {
    for (i64 span = 0; span < parts[source]; ++span) due.emplace_back((span + 0.5) / parts[source], source);
  }
  std::ranges::sort(due);
  for (const auto& [time, source] : due) {
    turns_[source].push_back(std::ssize(period_));
    period_.push_back(source);
  }
}

i64 Mixture::place_before(size_t source, i64 sequence) const {
  const std::vector<i64>& turns = turns_[source];
  const auto turns_before = [&](i64 n) {
    const i64 period = std::ssize(period_);
    return n / period * std::ssize(turns) + (std::ranges::lower_bound(turns, n % period) - turns.begin());
  };
  // A save may score the step before `start_` again, when a new source had given nothing yet.
  return std::max<i64>(0, sources_[source].place + turns_before(sequence) - turns_before(start_));
}

std::pair<const DataSource&, i64> Mixture::draw(i64 sequence) const {
  const size_t source = period_[sequence % period_.size()];
  return {sources_[source], place_before(source, sequence)};
}

DataSources Mixture::sources_before(i64 sequence) const {
  DataSources sources = sources_;
  for (size_t source = 0; source < sources.size(); ++source) sources[source].place = place_before(source, sequence);
  return sources;
}
