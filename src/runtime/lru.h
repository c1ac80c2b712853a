// A bounded map that drops its least recently used entry. The caller locks.
#pragma once

#include <list>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

namespace polytrace::runtime {

// Freeing a tensor can take Python's lock, so what leaves a map is destroyed after unlocking.
using Discarded = std::vector<std::shared_ptr<const void>>;

template <class Key, class Value>
class Lru {
 public:
  using Entry = std::pair<Key, std::shared_ptr<Value>>;

  explicit Lru(size_t capacity) : capacity_(capacity) {}

  // Null if absent. Counts as a use.
  std::shared_ptr<Value> find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  void put(const Key& key, std::shared_ptr<Value> value, Discarded& discarded) {
    erase(key, discarded);
    entries_.emplace_front(key, std::move(value));
    index_.emplace(key, entries_.begin());
    if (entries_.size() > capacity_) erase(entries_.back().first, discarded);
  }

  void erase(const Key& key, Discarded& discarded) {
    const auto found = index_.find(key);
    if (found == index_.end()) return;
    const auto entry = found->second;
    discarded.push_back(std::move(entry->second));
    index_.erase(found);
    entries_.erase(entry);
  }

  template <class Predicate>
  void erase_if(Predicate&& doomed, Discarded& discarded) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const auto here = entry++;
      if (doomed(*here->second)) erase(here->first, discarded);
    }
  }

  // The most recently used come first.
  const std::list<Entry>& entries() const { return entries_; }

 private:
  size_t capacity_;
  std::list<Entry> entries_;
  std::unordered_map<Key, typename std::list<Entry>::iterator> index_;
};

}  // namespace polytrace::runtime
