// In the terms of wire.h, a file is an XXH3-64 checksum and a text, which holds the program's name,
// the process's id and the accounts. Anything after that is left over from a longer version.
#include "store/counter_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <thread>

#include "graph/hasher.h"
#include "store/wire.h"

namespace polytrace::store {
namespace {

constexpr std::string_view kCountersSuffix = ".v1.counters";
constexpr size_t kNonceDigits = 16;
constexpr size_t kLongestText = 1024;
constexpr int64_t kLargestCounterFile = int64_t{16} << 20;
constexpr uint64_t kLargestCount = uint64_t{1} << 56;  // so that sums cannot overflow
constexpr uint64_t kMostStoredCosts = 100;
constexpr int kReadAttempts = 4;

void put_account(Writer& out, const Account& account) {
  const auto put_number = [&](int64_t n) { out.natural(std::min<uint64_t>(n, kLargestCount - 1)); };
  out.text(account.model.substr(0, kLongestText));
  std::ranges::for_each(account.calls, put_number);
  put_number(account.replayed.count());
  out.natural(account.costs.size());
  for (const Cost& cost : account.costs) {
    out.natural(static_cast<uint64_t>(cost.outcome));
    for (const std::string* text : {&cost.cause, &cost.trail, &cost.remedy})
      out.text(text->substr(0, kLongestText));
    out.natural(static_cast<uint64_t>(cost.varies));
    put_number(cost.calls);
    put_number(cost.time.count());
  }
}

Account take_account(Reader& in) {
  const auto take_number = [&] { return static_cast<int64_t>(in.below(kLargestCount, "a count")); };
  Account account{in.text()};
  std::ranges::generate(account.calls, take_number);
  account.replayed = std::chrono::nanoseconds(take_number());
  account.costs.resize(in.below(kMostStoredCosts, "the number of costs"));
  for (Cost& cost : account.costs) {
    cost.outcome = static_cast<Outcome>(in.below(account.calls.size(), "an outcome"));
    for (std::string* text : {&cost.cause, &cost.trail, &cost.remedy}) *text = in.text();
    cost.varies = in.natural() != 0;
    cost.calls = take_number();
    cost.time = std::chrono::nanoseconds(take_number());
  }
  return account;
}

ProcessCounters decode_counters(std::string_view bytes) {
  Reader file(bytes);
  const uint64_t checksum = file.fixed(sizeof checksum);
  const std::string_view body = file.take(file.natural());
  if (graph::hash_bytes(body) != checksum) throw Damaged("its checksum is wrong");
  Reader in(body);
  ProcessCounters counters{in.text(), in.natural()};
  counters.accounts.resize(in.below(kMostAccounts + 1, "the number of accounts"));
  for (Account& account : counters.accounts) account = take_account(in);
  return counters;
}

Descriptor open_counters(const Folder& folder, const std::string& name) {
  return Descriptor(openat(folder.descriptor(), name.c_str(),
                           O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
}

struct Sighting {
  std::string name;
  std::chrono::system_clock::time_point updated;
  bool is_running;
};

// The most recently updated first.
std::vector<Sighting> survey(const Folder& folder) {
  std::vector<Sighting> found;
  for (std::string& name : folder.listing()) {
    if (name.find_first_not_of("0123456789abcdef") != kNonceDigits ||
        name.substr(kNonceDigits) != kCountersSuffix) {
      continue;
    }
    const Descriptor file = open_counters(folder, name);
    struct stat status{};
    if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    struct flock lock{.l_type = F_RDLCK};
    const bool is_locked = fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    found.push_back({std::move(name), time_of(status.st_mtim), is_locked});
  }
  std::ranges::sort(found, std::greater(), &Sighting::updated);
  return found;
}

// A read may overlap a write, so damage counts only if it stays.
std::optional<ProcessCounters> read_if_whole(const Folder& folder, const Sighting& sighting) {
  const Descriptor file = open_counters(folder, sighting.name);
  for (int attempt = sighting.is_running ? kReadAttempts : 1; attempt > 0; --attempt) {
    std::string bytes(std::clamp<int64_t>(lseek(file.get(), 0, SEEK_END), 0, kLargestCounterFile),
                      '\0');
    bytes.resize(std::max<ssize_t>(pread(file.get(), bytes.data(), bytes.size(), 0), 0));
    try {
      return decode_counters(bytes);
    } catch (const Damaged&) {
      if (attempt > 1) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  return std::nullopt;
}

Descriptor create_counters(const Folder& folder) {
  remove_counters(folder, kMostCounterFiles - 1);
  std::random_device random;
  const std::string name =
      graph::to_hex(uint64_t{random()} << 32 | random()) + std::string(kCountersSuffix);
  Descriptor file(
      openat(folder.descriptor(), name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.get() < 0) throw std::system_error(errno, std::generic_category(), "cannot count");
  // Where the file system has no locks, the process only seems to have ended.
  struct flock lock{.l_type = F_WRLCK};
  fcntl(file.get(), F_OFD_SETLK, &lock);
  return file;
}

}  // namespace

CounterFile::CounterFile(const Folder& folder) : file_(create_counters(folder)) {
  fstat(file_.get(), &identity_);
}

CounterFile::~CounterFile() {
  if (struct stat status{}; !is_own(status)) file_.release();
}

bool CounterFile::is_own(struct stat& status) const {
  return fstat(file_.get(), &status) == 0 && status.st_dev == identity_.st_dev &&
         status.st_ino == identity_.st_ino;
}

void CounterFile::write(const std::vector<Account>& accounts) {
  Writer body;
  body.text(program_invocation_short_name);
  body.natural(getpid());
  body.natural(accounts.size());
  for (const Account& account : accounts) put_account(body, account);
  if (body.bytes == written_) return;
  Writer file;
  file.fixed(graph::hash_bytes(body.bytes), sizeof(uint64_t));
  file.text(body.bytes);
  if (pwrite(file_.get(), file.bytes.data(), file.bytes.size(), 0) != std::ssize(file.bytes))
    throw std::runtime_error("cannot write the counters");
  written_ = std::move(body.bytes);
}

bool CounterFile::is_lost() const {
  struct stat status{};
  return !is_own(status) || status.st_nlink == 0;
}

std::vector<ProcessCounters> read_counters(const Folder& folder) {
  std::vector<ProcessCounters> all;
  for (const Sighting& sighting : survey(folder)) {
    auto counters = read_if_whole(folder, sighting);
    if (!counters) continue;
    counters->is_running = sighting.is_running;
    counters->updated = sighting.updated;
    all.push_back(*std::move(counters));
  }
  return all;
}

size_t remove_counters(const Folder& folder, size_t kept) {
  size_t ended = 0;
  size_t removed = 0;
  for (const Sighting& sighting : survey(folder)) {
    if (sighting.is_running || ++ended <= kept) continue;
    if (unlinkat(folder.descriptor(), sighting.name.c_str(), 0) == 0) ++removed;
  }
  return removed;
}

}  // namespace polytrace::store
