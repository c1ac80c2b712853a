// The cache's folder. It sees only files that are named as polytrace names them, and follows no
// link inside.
#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "store/entry.h"

namespace polytrace::store {

// KEY-ID.vFORMAT.ptrace, and .NONCE.tmp after that while it is being written. The format is in the
// name so that several releases can share a folder.
struct FileName {
  uint64_t key = 0;
  uint64_t id = 0;
  uint32_t format = kFormat;
  std::optional<uint64_t> nonce;

  static std::optional<FileName> parse(std::string_view text);
  std::string text() const;
};

struct File {
  FileName name;
  uint64_t size = 0;
  std::chrono::system_clock::time_point last_use;
  bool regular = false;
};

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();
  int get() const { return number_; }
  // Without closing it.
  void release() { number_ = -1; }

 private:
  int number_;
};

// Throws std::runtime_error where the system refuses. Another process may remove any file at any
// time, which is no error.
class Folder {
 public:
  enum class Part : uint8_t { Head, Whole };

  // Empty if it does not exist. Refuses a folder that another user owns or may write to.
  static std::optional<Folder> open(const std::filesystem::path& path);
  static Folder create(const std::filesystem::path& path);

  int descriptor() const { return descriptor_.get(); }
  // The name of every file, polytrace's or not.
  std::vector<std::string> listing() const;

  // With temporary files. Looks at no file, so it is quick.
  std::vector<FileName> names(std::string_view prefix = "") const;
  std::optional<File> status(const FileName& name) const;
  // Without temporary files, the most recently used first.
  std::vector<File> entries(std::string_view prefix = "") const;

  // Also throws Damaged.
  std::optional<Entry> read(const FileName& name, Part part) const;
  // Atomic: the file appears whole or not at all.
  void write(const FileName& name, std::string_view bytes) const;
  // Marks it as used now, if the folder allows.
  void touch(const FileName& name) const;
  void rename(const FileName& from, const FileName& to) const;
  // Whether this call removed it.
  bool remove(const FileName& name) const;

  // Whether it is a temporary file whose writer must have died.
  bool is_abandoned(const FileName& name) const;

 private:
  explicit Folder(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  Descriptor descriptor_;
};

std::chrono::system_clock::time_point time_of(const timespec& stamp);

uint64_t total_size(const std::vector<File>& files);

// Takes the least recently used out of `entries`, until the rest fit `limit`, and returns them.
std::vector<File> take_excess(std::vector<File>& entries, uint64_t limit);

}  // namespace polytrace::store
