// Preloaded into train_gpt by the tests, to make one of the calls that a save is made of go wrong.
//   FAULT_KILL=N     the process is killed just before the N-th of them
//   FAULT_PATH=TEXT  only calls on paths with TEXT in them count, for this and for FAULT_SLOW (checkpoints)
//   FAULT_HANG=CALL  MPI_Init_thread, MPI_Finalize or MPI_Abort never returns
//   FAULT_EARLY=1    SIGUSR1 arrives while the libraries are still loading
//   FAULT_FULL=TEXT  syncing a file whose path has TEXT in it finds the disk full
//   FAULT_BUCKET=1   no folder can be renamed, as on a mounted bucket
//   FAULT_NO_LINKS=1 no hard link can be made, as between two disks
//   FAULT_STALE=TEXT reading a file whose path has TEXT in it gives ESTALE, the first FAULT_TIMES times
//   FAULT_FREE=N     every disk says that it has N bytes free
//   FAULT_COUNT=FILE each entry of a folder that is listed, and each read of a manifest, adds a line to FILE
//   FAULT_HOLD=TEXT  a write to a file whose path has TEXT in it makes the file `held`, and waits while `hold` is there
//   FAULT_SLOW=MS    each sync inside a checkpoint that is being saved takes that much longer
//   FAULT_LOG=FILE   each write, sync, renaming and removal adds a line to FILE, with its thread and its path
#include <dirent.h>
#include <dlfcn.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

void log_call(const char* call, const std::string& path) {
  if (const char* file = std::getenv("FAULT_LOG"))
    std::ofstream(file, std::ios::app) << (gettid() == getpid() ? "main " : "other ") << call << " " << path << "\n";
}

bool counts(const std::string& path) {
  const char* part = std::getenv("FAULT_PATH");
  return path.find(part ? part : "checkpoints") != std::string::npos;
}

void count_call(const char* call, const std::string& path) {
  static int calls = 0;
  log_call(call, path);
  const char* fatal = std::getenv("FAULT_KILL");
  if (fatal && counts(path) && ++calls == std::stoi(fatal)) raise(SIGKILL);
}

std::string path_of(int descriptor) {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), unknown);
}

template <class Function>
Function* original(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

void hang_if_asked(const std::string& call) {
  for (const char* hung = std::getenv("FAULT_HANG"); hung && hung == call;) pause();
}

bool refuses_to_rename(const char* path) {
  if (!std::getenv("FAULT_BUCKET") || !std::filesystem::is_directory(path)) return false;
  errno = ENOTSUP;
  return true;
}

void note_look(const std::string& path) {
  if (const char* file = std::getenv("FAULT_COUNT")) std::ofstream(file, std::ios::app) << path << "\n";
}

[[gnu::constructor]] void signal_early() {
  if (std::getenv("FAULT_EARLY")) kill(getpid(), SIGUSR1);
}

}  // namespace

// A communicator is an int or a pointer, depending on the MPI. Either fits in the same register.
extern "C" int MPI_Init_thread(int* argc, char*** argv, int wanted, int* provided) {
  hang_if_asked("MPI_Init_thread");
  return original<decltype(MPI_Init_thread)>("MPI_Init_thread")(argc, argv, wanted, provided);
}

extern "C" int MPI_Finalize() {
  hang_if_asked("MPI_Finalize");
  return original<decltype(MPI_Finalize)>("MPI_Finalize")();
}

extern "C" int MPI_Abort(void* communicator, int status) {
  hang_if_asked("MPI_Abort");
  return original<decltype(MPI_Abort)>("MPI_Abort")(communicator, status);
}

extern "C" int renameat2(int from_folder, const char* from, int to_folder, const char* to, unsigned flags) noexcept {
  count_call("rename", from);
  if (refuses_to_rename(from)) return -1;
  return original<decltype(renameat2)>("renameat2")(from_folder, from, to_folder, to, flags);
}

extern "C" int fsync(int descriptor) {
  const std::string path = path_of(descriptor);
  count_call("sync", path);
  if (const char* slow = std::getenv("FAULT_SLOW");
      slow && path.find("tmp_step_0") != std::string::npos && counts(path))
    usleep(1000 * std::stoi(slow));
  if (const char* full = std::getenv("FAULT_FULL"); full && path.find(full) != std::string::npos) {
    errno = ENOSPC;
    return -1;
  }
  return original<decltype(fsync)>("fsync")(descriptor);
}

extern "C" int rename(const char* from, const char* to) noexcept {
  count_call("rename", from);
  if (refuses_to_rename(from)) return -1;
  return original<decltype(rename)>("rename")(from, to);
}

extern "C" int link(const char* from, const char* to) noexcept {
  errno = EXDEV;
  return std::getenv("FAULT_NO_LINKS") ? -1 : original<decltype(link)>("link")(from, to);
}

extern "C" int unlinkat(int folder, const char* name, int flags) noexcept {
  count_call("remove", path_of(folder) + name);
  return original<decltype(unlinkat)>("unlinkat")(folder, name, flags);
}

extern "C" int remove(const char* path) noexcept {
  count_call("remove", path);
  return original<int(const char*)>("remove")(path);
}

extern "C" ssize_t write(int descriptor, const void* from, size_t bytes) {
  static const auto real_write = original<decltype(write)>("write");
  const char* part = std::getenv("FAULT_HOLD");
  const std::string path = part || std::getenv("FAULT_LOG") ? path_of(descriptor) : "";
  if (path.find("checkpoints") != std::string::npos) log_call("write", path);
  if (part && path.find(part) != std::string::npos) {
    std::ofstream("held").close();
    while (access("hold", F_OK) == 0) usleep(2000);
  }
  return real_write(descriptor, from, bytes);
}

extern "C" ssize_t pread(int descriptor, void* to, size_t bytes, off_t offset) {
  static int failures = 0;
  const std::string path = path_of(descriptor);
  if (path.ends_with("manifest.json")) note_look(path);
  const char* part = std::getenv("FAULT_STALE");
  if (part && path.find(part) != std::string::npos && failures++ < std::stoi(std::getenv("FAULT_TIMES"))) {
    errno = ESTALE;
    return -1;
  }
  return original<decltype(pread)>("pread")(descriptor, to, bytes, offset);
}

extern "C" dirent* readdir(DIR* folder) {
  dirent* entry = original<decltype(readdir)>("readdir")(folder);
  if (entry && std::string(entry->d_name).starts_with("step_")) note_look(entry->d_name);
  return entry;
}

extern "C" int statvfs(const char* path, struct statvfs* facts) noexcept {
  const int result = original<int(const char*, struct statvfs*)>("statvfs")(path, facts);
  if (const char* free = std::getenv("FAULT_FREE")) facts->f_bavail = std::stoull(free) / facts->f_frsize;
  return result;
}
