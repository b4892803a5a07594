// A mixture.json, which names several sources of data and weights them. docs/data.md has the format.
#pragma once

#include "src/data/corpus.h"
#include "src/data/mixture.h"

// There are no sources if `pattern` names anything but such a file.
DataSources read_mixture(const std::string& pattern);

// The token files that one of a source's two globs names.
Corpus open_source(const fs::path& file, const DataSource& source, const std::string& glob);

// Lays the sources' training files end to end, and fills in each source's fingerprint and where it lies.
Corpus join_sources(const fs::path& file, DataSources& sources);

// Changes with all that decides the sequences: the sources' names, their shares and their tokens.
std::string fingerprint_of_mixture(const DataSources& sources);
