// Files whose every failure is an Error that names the file and the cause. A read that fails in a way that may pass,
// as on a network disk, is tried again first.
#pragma once

#include <atomic>
#include <filesystem>
#include <string>
#include <string_view>

#include "kernels/error.h"
#include "kernels/tensor.h"

namespace fs = std::filesystem;

class File {
 public:
  enum class Mode { read, replace, append };
  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const fs::path& path() const { return path_; }
  i64 size() const;
  void read(void* to, i64 offset, i64 bytes) const;
  std::string read_start(i64 most_bytes) const;
  void write(const void* from, i64 bytes);
  void write(std::string_view text) { write(text.data(), std::ssize(text)); }
  void sync();                  // Returns once the contents are on the disk.
  bool try_lock();              // False if another process holds it. The lock ends with its holder, however that ends.
  bool is_still_named() const;  // False once its path leads to another file, or to none.

 private:
  [[noreturn]] void fail(const char* action) const;
  bool reopen_after_failure(int& tries) const;

  fs::path path_;
  mutable int descriptor_;
  u64 inode_ = 0;
};

// Files above `most_bytes` are refused, so that a wrong file cannot take all memory.
std::string read_file(const fs::path& path, i64 most_bytes);
std::string checksum_of_file(const fs::path& path);

// These return once the change would survive a power cut. A reader sees the old file or the new, never a part.
void write_file(const fs::path& path, std::string_view contents);
void rename_durably(const fs::path& from, const fs::path& to);

// A file's name is stored in its folder, so a new name lasts only once the folder is synced too.
void sync_folder(const fs::path& path);

void make_folder(const fs::path& path);
// Removes as much of a folder and its contents as it can, and never fails.
void remove_folder(const fs::path& path);
// Both are false for a path in a folder that we may not look into. Both throw if the disk cannot tell.
bool is_there(const fs::path& path);
bool is_missing(const fs::path& path);
// Do two paths lead to the same file or folder, through links too? Neither needs to exist yet.
bool is_same_place(const fs::path& one, const fs::path& other);

// How many times the disk has answered this thread: each open, write, sync, renaming and removal counts. Another
// thread can watch the number, to tell a slow disk from one that hangs.
std::atomic<i64>& disk_calls_of_this_thread();
