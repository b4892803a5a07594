#include "src/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>
#include <vector>

#include "src/base/hash.h"

namespace {

constexpr i64 most_in_one_call = i64{1} << 30;

bool may_pass(int cause) { return cause == ESTALE || cause == EIO || cause == ETIMEDOUT || cause == EAGAIN; }

// Call this after a failure. If another try is worth it, this waits and returns true: four times, for 1.5 s in all.
bool wait_to_try_again(int& tries) {
  if (!may_pass(errno) || tries == 4) return false;
  std::this_thread::sleep_for(std::chrono::milliseconds(100 << tries));
  ++tries;
  return true;
}

// Returns 0 if something has that path, and otherwise the reason why it was not found.
int look_for(const fs::path& path) {
  struct stat status {};
  for (int tries = 0; stat(path.c_str(), &status) != 0;) {
    if (wait_to_try_again(tries)) continue;
    const int cause = errno;
    if (may_pass(cause)) throw Error("cannot read ", path.string(), ": ", std::strerror(cause), ".");
    return cause;
  }
  return 0;
}

u64 inode_of(int descriptor) {
  struct stat status {};
  fstat(descriptor, &status);
  return status.st_ino;
}

}  // namespace

std::atomic<i64>& disk_calls_of_this_thread() {
  thread_local std::atomic<i64> calls = 0;
  return calls;
}

void sync_folder(const fs::path& path) {
  const int descriptor = open(path.empty() ? "." : path.c_str(), O_RDONLY | O_CLOEXEC);
  const bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);  // Some file systems cannot.
  const int cause = errno;
  if (descriptor >= 0) close(descriptor);
  if (!synced) throw Error("cannot sync the folder ", path.string(), ": ", std::strerror(cause), ".");
  ++disk_calls_of_this_thread();
}

File::File(fs::path path, Mode mode) : path_(std::move(path)) {
  std::error_code unknown;
  if (const fs::file_status status = fs::status(path_, unknown);
      mode == Mode::read && fs::exists(status) && !fs::is_regular_file(status)) {
    throw Error(path_.string(), fs::is_directory(status) ? " is a folder" : " is a pipe or a device", ", not a file.");
  }
  const int flags = mode == Mode::read ? O_RDONLY : O_WRONLY | O_CREAT | (mode == Mode::append ? O_APPEND : O_TRUNC);
  int tries = 0;
  do {
    descriptor_ = open(path_.c_str(), flags | O_CLOEXEC, 0666);
  } while (descriptor_ < 0 && wait_to_try_again(tries));
  if (descriptor_ < 0) fail(mode == Mode::read ? "open" : "write");
  inode_ = inode_of(descriptor_);
  ++disk_calls_of_this_thread();
}

File::~File() { close(descriptor_); }

void File::fail(const char* action) const {
  const char* cause = std::strerror(errno);
  throw Error("cannot ", action, " ", path_.string(), ": ", cause, ".");
}

// A handle that has gone stale stays so, and only a new one can succeed. But the path may lead to another file by now.
bool File::reopen_after_failure(int& tries) const {
  if (!wait_to_try_again(tries)) return false;
  if ((fcntl(descriptor_, F_GETFL) & O_ACCMODE) != O_RDONLY) return true;
  int spare = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (spare < 0) return true;
  if (inode_of(spare) == inode_) std::swap(descriptor_, spare);
  close(spare);
  return true;
}

i64 File::size() const {
  struct stat status {};
  for (int tries = 0; fstat(descriptor_, &status) != 0;) {
    if (!reopen_after_failure(tries)) fail("read");
  }
  return status.st_size;
}

void File::read(void* to, i64 offset, i64 bytes) const {
  int tries = 0;
  for (i64 done = 0; done < bytes;) {
    const i64 count =
        pread(descriptor_, static_cast<char*>(to) + done, std::min(bytes - done, most_in_one_call), offset + done);
    if (count == 0) throw Error(path_.string(), " is cut short: it ends before byte ", offset + bytes, ".");
    if (count < 0 && errno != EINTR && !reopen_after_failure(tries)) fail("read");
    done += std::max<i64>(count, 0);
  }
}

std::string File::read_start(i64 most_bytes) const {
  std::string bytes(std::min(size(), most_bytes), '\0');
  read(bytes.data(), 0, std::ssize(bytes));
  return bytes;
}

void File::write(const void* from, i64 bytes) {
  for (i64 done = 0; done < bytes;) {
    const i64 count =
        ::write(descriptor_, static_cast<const char*>(from) + done, std::min(bytes - done, most_in_one_call));
    if (count < 0 && errno != EINTR) fail("write");
    done += std::max<i64>(count, 0);
    ++disk_calls_of_this_thread();
  }
}

void File::sync() {
  if (fsync(descriptor_) != 0) fail("write");
  ++disk_calls_of_this_thread();
}

// A file system without locks counts as unlocked.
bool File::try_lock() { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

bool File::is_still_named() const {
  struct stat opened {};
  struct stat named {};
  return fstat(descriptor_, &opened) == 0 && stat(path_.c_str(), &named) == 0 && opened.st_ino == named.st_ino &&
         opened.st_dev == named.st_dev;
}

std::string read_file(const fs::path& path, i64 most_bytes) {
  const File file(path, File::Mode::read);
  if (file.size() > most_bytes)
    throw Error(path.string(), " has ", file.size(), " bytes, and the limit for such a file is ", most_bytes, ".");
  return file.read_start(most_bytes);
}

std::string checksum_of_file(const fs::path& path) {
  const File file(path, File::Mode::read);
  const i64 bytes = file.size();
  RunningChecksum sum;
  std::string buffer(1 << 20, '\0');
  for (i64 done = 0; done < bytes; done += std::ssize(buffer)) {
    const i64 count = std::min<i64>(std::ssize(buffer), bytes - done);
    file.read(buffer.data(), done, count);
    sum.add(buffer.data(), count);
  }
  return sum.value();
}

void write_file(const fs::path& path, std::string_view contents) {
  File file(path.string() + ".tmp", File::Mode::replace);
  file.write(contents);
  file.sync();
  rename_durably(file.path(), path);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::rename(from, to, error);
  if (error) throw Error("cannot rename ", from.string(), " to ", to.string(), ": ", error.message(), ".");
  ++disk_calls_of_this_thread();
  sync_folder(to.parent_path());
}

void make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = fs::create_directories(path, error);
  if (error) throw Error("cannot create the folder ", path.string(), ": ", error.message(), ".");
  if (made) sync_folder(path / "..");
}

// The files go one by one, because a large checkpoint can take minutes to remove.
void remove_folder(const fs::path& path) {
  std::error_code ignored;
  std::vector<fs::path> entries;
  if (!fs::is_symlink(path, ignored)) {
    for (fs::directory_iterator entry(path, ignored), end; entry != end; entry.increment(ignored))
      entries.push_back(entry->path());
  }
  entries.push_back(path);
  for (const fs::path& entry : entries) {
    fs::remove_all(entry, ignored);
    ++disk_calls_of_this_thread();
  }
}

bool is_there(const fs::path& path) { return look_for(path) == 0; }

bool is_missing(const fs::path& path) {
  const int cause = look_for(path);
  return cause == ENOENT || cause == ENOTDIR;
}

bool is_same_place(const fs::path& one, const fs::path& other) {
  std::error_code unknown;
  const auto resolved = [&](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path), unknown) / ""; };
  return fs::equivalent(one, other, unknown) || (resolved(one) == resolved(other) && !unknown);
}
