// The accounts of one process, in a file beside the cache's entries.
//
// Each process has a file of its own, so writers never meet. It is rewritten in place, since a
// file that appeared in the background could make the removal of a temporary folder fail. Its
// writer holds a lock on it, which tells readers that the process is running.
#pragma once

#include <sys/stat.h>

#include <chrono>
#include <string>
#include <vector>

#include "store/account.h"
#include "store/folder.h"

namespace polytrace::store {

inline constexpr size_t kMostCounterFiles = 64;  // beside those of running processes
inline constexpr size_t kMostAccounts = 64;      // in one file

struct ProcessCounters {
  std::string program;
  uint64_t process = 0;
  bool is_running = false;
  std::chrono::system_clock::time_point updated;
  std::vector<Account> accounts;
};

// Throws std::runtime_error where the system refuses.
class CounterFile {
 public:
  // Makes room for it too.
  explicit CounterFile(const Folder& folder);
  ~CounterFile();
  CounterFile(const CounterFile&) = delete;
  CounterFile& operator=(const CounterFile&) = delete;

  // Does nothing if they are as they were.
  void write(const std::vector<Account>& accounts);
  // Someone has removed it, or has closed its descriptor, which may be another file's by now.
  bool is_lost() const;

 private:
  bool is_own(struct stat& status) const;

  Descriptor file_;
  struct stat identity_{};
  std::string written_;
};

// The most recently updated first. Leaves out what is damaged.
std::vector<ProcessCounters> read_counters(const Folder& folder);

// Removes the files of processes that have ended, all but the `kept` latest. Returns how many.
size_t remove_counters(const Folder& folder, size_t kept = 0);

}  // namespace polytrace::store
