#include "store/ledger.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <list>
#include <thread>

#include "log/log.h"
#include "store/counter_file.h"

namespace polytrace::store {
namespace {

constexpr auto kPublishingPeriod = std::chrono::seconds(2);

std::atomic<uint64_t> fork_generation = 1;

// What this process keeps in one folder.
struct Publication {
  struct Item {
    const Ledger* live;  // null once the model is gone
    Account last;
  };

  std::filesystem::path folder;
  std::vector<Item> items;
  std::optional<CounterFile> file;

  bool is_live() const {
    return std::ranges::any_of(items, [](const Item& item) { return item.live != nullptr; });
  }

  // Only a call may make the folder: the user may have removed it since.
  void write(bool makes_folder) try {
    if (file && file->is_lost()) file.reset();
    if (makes_folder && !file) file.emplace(Folder::create(folder));
    if (const auto existing = file ? std::nullopt : Folder::open(folder)) file.emplace(*existing);
    std::vector<Account> accounts;
    accounts.reserve(items.size());
    for (const Item& item : items)
      accounts.push_back(item.live != nullptr ? item.live->account() : item.last);
    if (file) file->write(accounts);
  } catch (const std::exception& error) {
    log::debug(error.what());  // The store warns of a folder that is of no use.
  }
};

class Publisher {
 public:
  // Never destroyed: a model may still run at exit.
  static Publisher& instance() {
    static auto* const publisher = new Publisher();
    return *publisher;
  }

  void enrol(const Ledger& ledger, const std::filesystem::path& folder, bool writes_now) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(all_, folder, &Publication::folder);
    Publication& publication = found != all_.end() ? *found : all_.emplace_back(folder);
    auto& items = publication.items;
    if (items.size() == kMostAccounts) {
      items.erase(std::ranges::min_element(items, {}, [](const Publication::Item& item) {
        return item.live != nullptr ? item.live->account().count(Outcome::Replay) : -1;
      }));
    }
    items.push_back({&ledger});
    if (writes_now) publication.write(/*makes_folder=*/true);
    if (!has_thread_) start_thread();
  }

  void retire(const Ledger& ledger) {
    const std::scoped_lock lock(mutex_);
    for (Publication& publication : all_) {
      const auto item = std::ranges::find(publication.items, &ledger, &Publication::Item::live);
      if (item != publication.items.end()) *item = {nullptr, ledger.account()};
    }
  }

 private:
  Publisher() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                   [] { instance().start_afresh(); });
    std::atexit([] { instance().write_all(); });
  }

  // In a forked child, which must leave its parent's files alone and has none of its threads.
  void start_afresh() {
    all_.clear();
    has_thread_ = false;
    ++fork_generation;
    mutex_.unlock();
  }

  // Signals are for the program's own threads.
  void start_thread() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    try {
      std::thread([this] {
        do {
          std::this_thread::sleep_for(kPublishingPeriod);
        } while (write_all());
      }).detach();
      has_thread_ = true;
    } catch (const std::system_error& error) {
      log::debug(error.what());
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  // Returns whether any model is left.
  bool write_all() {
    const std::scoped_lock lock(mutex_);
    for (Publication& publication : all_) publication.write(/*makes_folder=*/false);
    // The latest stays open, so that models which come and go share a file.
    all_.remove_if([&](const Publication& one) { return !one.is_live() && &one != &all_.back(); });
    has_thread_ = std::ranges::any_of(all_, &Publication::is_live);
    return has_thread_;
  }

  std::mutex mutex_;
  std::list<Publication> all_;
  bool has_thread_ = false;
};

}  // namespace

Ledger::Ledger(std::string model, std::optional<std::filesystem::path> folder, size_t narrow_lines)
    : folder_(std::move(folder)), narrow_lines_(narrow_lines), account_{std::move(model)} {}

Ledger::~Ledger() {
  if (enrolled_in_ != 0) Publisher::instance().retire(*this);
}

void Ledger::count(Outcome outcome) {
  const std::scoped_lock lock(mutex_);
  ++account_.calls[static_cast<size_t>(outcome)];
}

Ledger::Posting Ledger::post(Topic topic, Cost cost) {
  const std::scoped_lock lock(mutex_);
  auto found = std::ranges::find(topics_, topic.narrow);
  const bool is_full = topics_.size() >= narrow_lines_;
  if (found == topics_.end() && is_full) found = std::ranges::find(topics_, topic.broad);
  const auto line = static_cast<Line>(found - topics_.begin());
  if (found == topics_.end()) {
    account_.costs.push_back(std::move(cost));
    topics_.push_back(is_full ? topic.broad : topic.narrow);
    return {line, 0};
  }
  Cost& known = account_.costs[line];
  if (known.trail.empty()) known.trail = std::move(cost.trail);
  // A fallback keeps the words that it was warned of with.
  if (known.outcome != Outcome::Fallback && known.cause != cost.cause) {
    known.cause = std::move(cost.cause);
    known.varies = true;
  }
  known.calls += cost.calls;
  return {line, known.calls - cost.calls};
}

void Ledger::charge(Line line, std::chrono::nanoseconds time) noexcept try {
  {
    const std::scoped_lock lock(mutex_);
    (line == kReplayed ? account_.replayed : account_.costs[line].time) += time;
  }
  const uint64_t generation = fork_generation;
  if (folder_ && enrolled_in_ != generation && enrolled_in_.exchange(generation) != generation)
    Publisher::instance().enrol(*this, *folder_, /*writes_now=*/line != kReplayed);
} catch (const std::exception& error) {
  log::debug(error.what());
}

Account Ledger::account() const {
  const std::scoped_lock lock(mutex_);
  return account_;
}

}  // namespace polytrace::store
