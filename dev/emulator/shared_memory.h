// Fills every __shared__ variable with NaN, so that a block cannot live off zeros or what the block before it left.
//
// That needs the variables in one known range. g++ ignores section attributes inside templates, so the prelude makes
// them thread_local instead, and the range is the thread-local storage of the executable. The program's own
// thread-local variables lie there too. No kernel uses them, so they are put aside while one runs. Those of shared
// libraries, such as errno, lie elsewhere.
#pragma once

#include <link.h>

#include <algorithm>
#include <span>
#include <vector>

#include "dev/emulator/memory.h"

namespace emulator {

class SharedMemory {
 public:
  SharedMemory() {
    dl_iterate_phdr(find_storage, &storage_);
    saved_.assign(storage_.begin(), storage_.end());
  }
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() { std::copy(saved_.begin(), saved_.end(), storage_.begin()); }

  void poison() const { std::fill_n(storage_.data(), storage_.size(), static_cast<unsigned char>(poison_byte)); }

 private:
  using Bytes = std::span<unsigned char>;

  // The executable is the first object listed, and a result other than 0 ends the walk.
  static int find_storage(dl_phdr_info* object, size_t /*size*/, void* result) {
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type != PT_TLS) continue;
      *static_cast<Bytes*>(result) = {static_cast<unsigned char*>(object->dlpi_tls_data), segment.p_memsz};
    }
    return 1;
  }

  Bytes storage_;
  std::vector<unsigned char> saved_;
};

}  // namespace emulator
