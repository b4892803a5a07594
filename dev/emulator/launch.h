// Stands in for cudaLaunchKernelEx: copies the arguments, notes the addresses among them, and queues the kernel.
#pragma once

#include <cuda_runtime_api.h>

#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

namespace emulator {

struct ArgumentWord {
  int argument;  // Counted from 1.
  const void* value;
  bool is_pointer;  // If not, it is a word of a struct, and may be anything.
};

template <class T>
void note_words([[maybe_unused]] T value, [[maybe_unused]] int argument, std::vector<ArgumentWord>& words) {
  if constexpr (std::is_pointer_v<T>) {
    words.push_back({argument, reinterpret_cast<const void*>(value), true});
  } else if constexpr (std::is_class_v<T> && std::is_trivially_copyable_v<T> && alignof(T) >= alignof(void*)) {
    // Padding can hold stale addresses, so a struct is searched only where the compiler can clear it.
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&value);
    for (size_t offset = 0; offset < sizeof(T); offset += sizeof(void*)) {
      const void* word = nullptr;
      std::memcpy(&word, reinterpret_cast<const char*>(&value) + offset, sizeof word);
      words.push_back({argument, word, false});
    }
#endif
  }
}

// `thread` is the kernel bound to its arguments.
cudaError_t launch_bound_kernel(const cudaLaunchConfig_t* config, std::function<void()> thread,
                                const std::vector<ArgumentWord>& words);

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...), Arguments&&... arguments) {
  static_assert((!std::is_reference_v<Parameters> && ...), "a kernel cannot take a reference");
  const auto bind = [&](Parameters... copies) {
    std::vector<ArgumentWord> words;
    [[maybe_unused]] int argument = 0;
    (note_words(copies, ++argument, words), ...);
    return launch_bound_kernel(
        config, [kernel, copies...] { kernel(copies...); }, words);
  };
  return bind(std::forward<Arguments>(arguments)...);
}

}  // namespace emulator
