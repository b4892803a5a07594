// Preloaded into train_gpt by the tests, to make one of the calls that a save is made of go wrong.
//   FAULT_KILL=N     the process is killed just before the N-th of them
//   FAULT_FULL=TEXT  syncing a file whose path has TEXT in it finds the disk full
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>

namespace {

void count_call(const std::string& path) {
  static int calls = 0;
  const char* fatal = std::getenv("FAULT_KILL");
  if (fatal && path.find("checkpoints") != std::string::npos && ++calls == std::stoi(fatal)) raise(SIGKILL);
}

std::string path_of(int descriptor) {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), unknown);
}

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" int fsync(int descriptor) {
  const std::string path = path_of(descriptor);
  count_call(path);
  if (const char* full = std::getenv("FAULT_FULL"); full && path.find(full) != std::string::npos) {
    errno = ENOSPC;
    return -1;
  }
  return original<decltype(fsync)>("fsync")(descriptor);
}

extern "C" int rename(const char* from, const char* to) noexcept {
  count_call(from);
  return original<decltype(rename)>("rename")(from, to);
}

extern "C" int unlinkat(int folder, const char* name, int flags) noexcept {
  count_call(path_of(folder) + name);
  return original<decltype(unlinkat)>("unlinkat")(folder, name, flags);
}
