#include "src/base/host.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>
#include <vector>

#include "kernels/error.h"

namespace {

// The number after the word `key` in a file, or with no key the first word. -1 if there is none.
i64 number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) continue;
  i64 number = 0;
  return file >> number ? number : -1;
}

// The folders of this process's control groups and of those above them, any of which may set a limit. Version 2 has
// one tree, which /proc lists as "0::/path". Version 1 has a tree for each resource, listed as "4:cpu,cpuacct:/path".
std::vector<std::string> control_groups() {
  std::vector<std::string> folders = {"/sys/fs/cgroup"};
  std::ifstream file("/proc/self/cgroup");
  for (std::string id, tree, path;
       std::getline(file, id, ':') && std::getline(file, tree, ':') && std::getline(file, path);) {
    folders.push_back("/sys/fs/cgroup/" + tree);
    for (const auto& part : std::filesystem::path(path).relative_path())
      folders.push_back(folders.back() + "/" + part.string());
  }
  return folders;
}

// Under mpirun our own output is a pipe to the launcher. This returns a path to where the launcher's output goes,
// or nothing if there is no launcher on this host.
std::string launchers_output() {
  std::string output;
  for (i64 process = getppid(); process > 1; process = number_in(cat("/proc/", process, "/status"), "PPid:")) {
    std::string name;
    std::ifstream(cat("/proc/", process, "/comm")) >> name;
    const auto launchers = {"hydra", "mpiexec", "mpirun", "orterun", "prterun"};
    if (std::ranges::none_of(launchers, [&](const char* start) { return name.starts_with(start); })) break;
    output = cat("/proc/", process, "/fd/1");
  }
  return output;
}

}  // namespace

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return "an unknown processor";
}

void within(double seconds, const std::function<void()>& call, const std::function<void()>& leave,
            const std::atomic<i64>* progress) {
  std::future<void> guard;
  std::promise<void> calling;  // However the call ends, this is destroyed first, which releases the guard.
  guard = std::async(std::launch::async, [&, ended = calling.get_future()] {
    WaitClock waited;
    for (i64 seen = 0; ended.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout;) {
      if (progress && *progress != seen) {
        seen = *progress;
        waited = {};
      }
      if (waited.seconds() > seconds) leave();
    }
  });
  call();
}

Cores find_cores() {
  const int online = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  Cores cores{"all", online, online};
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) {
    cores.which.assign(reinterpret_cast<const char*>(&set), sizeof set);
    cores.usable = CPU_COUNT(&set);
    cores.quota = std::max(cores.usable, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
  }
#endif
  for (const std::string& group : control_groups()) {
    i64 allowed = number_in(group + "/cpu.cfs_quota_us"), period = number_in(group + "/cpu.cfs_period_us");
    std::ifstream(group + "/cpu.max") >> allowed >> period;  // Version 2 has both in one file.
    if (allowed > 0 && period > 0)
      cores.quota = static_cast<int>(std::min<i64>(cores.quota, ceil_div(allowed, period)));
  }
  return cores;
}

i64 free_host_bytes() {
  const i64 available = number_in("/proc/meminfo", "MemAvailable:");
  i64 bytes = available >= 0 ? available * 1024 : i64{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const std::string& group : control_groups()) {
    // Cached files count towards a group's use too, but they give way.
    const i64 limit = std::max(number_in(group + "/memory.max"), number_in(group + "/memory.limit_in_bytes"));
    const i64 used =
        std::max(number_in(group + "/memory.stat", "anon"), number_in(group + "/memory.stat", "total_rss"));
    if (limit >= 0) bytes = std::min(bytes, limit - std::max<i64>(used, 0));
  }
  return bytes;
}

i64 free_address_bytes() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return INT64_MAX;
  return static_cast<i64>(limit.rlim_cur) - 1024 * number_in("/proc/self/status", "VmSize:");
}

bool has_nvidia_gpu() {
  // The second is where Windows shows its driver to Linux.
  return access("/dev/nvidiactl", F_OK) == 0 || access("/usr/lib/wsl/lib/libcuda.so.1", F_OK) == 0;
}

bool output_is_terminal() {
  const std::string link = launchers_output();
  std::error_code unreadable;
  const std::string output = std::filesystem::read_symlink(link, unreadable);
  return link.empty() ? isatty(STDOUT_FILENO) : output.starts_with("/dev/pts/") || output.starts_with("/dev/tty");
}

bool launchers_pipe_is_closed() {
  static const std::string link = launchers_output();
  std::error_code unreadable;
  if (!std::filesystem::is_fifo(link, unreadable)) return false;
  pollfd pipe{.fd = open(link.c_str(), O_WRONLY | O_NONBLOCK), .events = POLLOUT, .revents = 0};
  if (pipe.fd < 0) return errno == ENXIO;
  poll(&pipe, 1, 0);
  close(pipe.fd);
  return (pipe.revents & POLLERR) != 0;
}
