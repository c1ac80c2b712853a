// A bounded map that drops its least recently used item. The caller locks.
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
  using Item = std::pair<Key, std::shared_ptr<Value>>;

  explicit Lru(size_t capacity) : capacity_(capacity) {}

  // Null if absent. Counts as a use.
  std::shared_ptr<Value> find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    items_.splice(items_.begin(), items_, found->second);
    return found->second->second;
  }

  void put(const Key& key, std::shared_ptr<Value> value, Discarded& discarded) {
    erase(key, discarded);
    items_.emplace_front(key, std::move(value));
    index_.emplace(key, items_.begin());
    if (items_.size() > capacity_) erase(items_.back().first, discarded);
  }

  void erase(const Key& key, Discarded& discarded) {
    const auto found = index_.find(key);
    if (found == index_.end()) return;
    const auto item = found->second;
    discarded.push_back(std::move(item->second));
    index_.erase(found);
    items_.erase(item);
  }

  template <class Predicate>
  void erase_if(Predicate&& doomed, Discarded& discarded) {
    for (auto item = items_.begin(); item != items_.end();) {
      const auto here = item++;
      if (doomed(*here->second)) erase(here->first, discarded);
    }
  }

  // The most recently used come first.
  const std::list<Item>& items() const { return items_; }

 private:
  size_t capacity_;
  std::list<Item> items_;
  std::unordered_map<Key, typename std::list<Item>::iterator> index_;
};

}  // namespace polytrace::runtime
