#include "store/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <random>
#include <system_error>

#include "graph/hasher.h"

namespace polytrace::store {
namespace {

using Clock = std::chrono::system_clock;

constexpr auto kLongestWrite = std::chrono::minutes(1);
constexpr size_t kFirstRead = 4096;  // Holds most heads.

[[noreturn]] void fail(const char* action) {
  throw std::system_error(errno, std::generic_category(), action);
}

void make_private_folders(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return;
  if (errno == ENOENT && path.has_relative_path()) {
    make_private_folders(path.parent_path());
    if (mkdir(path.c_str(), 0700) == 0 || errno == EEXIST) return;
  }
  fail("cannot create the folder");
}

// Extends `bytes` to the file's first `size`.
void read_up_to(const Descriptor& file, size_t size, std::string& bytes) {
  size_t done = bytes.size();
  bytes.resize(std::max(done, size));
  while (done < size) {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(file.get(), &bytes[done], size - done));
    if (count < 0) fail("cannot read an entry");
    if (count == 0) throw Damaged("it is truncated");
    done += count;
  }
}

template <typename T>
bool take_number(std::string_view& text, std::string_view before, int base, T& number) {
  if (!text.starts_with(before)) return false;
  const auto [end, error] = std::from_chars(text.begin() + before.size(), text.end(), number, base);
  text = {end, text.end()};
  return error == std::errc();
}

}  // namespace

std::optional<FileName> FileName::parse(std::string_view text) {
  FileName name;
  std::string_view rest = text;
  if (!take_number(rest, "", 16, name.key) || !take_number(rest, "-", 16, name.id) ||
      !take_number(rest, ".v", 10, name.format)) {
    return std::nullopt;
  }
  if (uint64_t nonce = 0; take_number(rest, ".ptrace.", 16, nonce)) name.nonce = nonce;
  return name.format > 0 && name.text() == text ? std::optional(name) : std::nullopt;
}

std::string FileName::text() const {
  return graph::to_hex(key) + "-" + graph::to_hex(id) + ".v" + std::to_string(format) + ".ptrace" +
         (nonce ? "." + graph::to_hex(*nonce) + ".tmp" : "");
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::optional<Folder> Folder::open(const std::filesystem::path& path) {
  Descriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.get() < 0 && errno == ENOENT) return std::nullopt;
  struct stat status{};
  if (folder.get() < 0 || fstat(folder.get(), &status) != 0) fail("cannot open the folder");
  if (status.st_uid != geteuid()) throw std::runtime_error("another user owns the folder");
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw std::runtime_error("other users may write to the folder (chmod go-w makes it private)");
  }
  return Folder(std::move(folder));
}

Folder Folder::create(const std::filesystem::path& path) {
  if (auto existing = open(path)) return std::move(*existing);
  make_private_folders(path);
  if (auto made = open(path)) return std::move(*made);
  throw std::runtime_error("the folder is a link to nothing, or was removed at once");
}

std::vector<std::string> Folder::listing() const {
  // A descriptor of its own, because a listing moves the position.
  const int again = openat(descriptor_.get(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (again < 0) fail("cannot list the folder");
  const auto close_listing = [](DIR* listing) { closedir(listing); };
  const std::unique_ptr<DIR, decltype(close_listing)> stream(fdopendir(again));
  if (!stream) {
    const Descriptor unused(again);
    fail("cannot list the folder");
  }
  std::vector<std::string> found;
  while (const dirent* item = readdir(stream.get())) found.emplace_back(item->d_name);
  return found;
}

std::vector<FileName> Folder::names(std::string_view prefix) const {
  std::vector<FileName> found;
  for (const std::string& text : listing()) {
    if (!text.starts_with(prefix)) continue;
    if (const auto name = FileName::parse(text)) found.push_back(*name);
  }
  return found;
}

std::optional<File> Folder::status(const FileName& name) const {
  struct stat status{};
  if (fstatat(descriptor_.get(), name.text().c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
    if (errno == ENOENT) return std::nullopt;
    fail("cannot look at an entry");
  }
  return File{name, static_cast<uint64_t>(status.st_size), time_of(status.st_mtim),
              S_ISREG(status.st_mode)};
}

std::vector<File> Folder::entries(std::string_view prefix) const {
  std::vector<File> files;
  for (const FileName& name : names(prefix)) {
    if (name.nonce) continue;
    if (const auto file = status(name)) files.push_back(*file);
  }
  std::ranges::sort(files, std::greater(),
                    [](const File& file) { return std::pair(file.last_use, file.name.id); });
  return files;
}

std::optional<Entry> Folder::read(const FileName& name, Part part) const {
  if (name.format > kFormat) throw NewerFormat(name.format);
  const Descriptor file(openat(descriptor_.get(), name.text().c_str(),
                               O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (file.get() < 0) {
    if (errno == ENOENT) return std::nullopt;
    if (errno == ELOOP || errno == ENXIO) throw Damaged("it is not a regular file");
    if (errno == EACCES) throw Damaged("it may not be read");
    fail("cannot open an entry");
  }
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail("cannot look at an entry");
  if (!S_ISREG(status.st_mode)) throw Damaged("it is not a regular file");

  const size_t size = status.st_size;
  std::string bytes;
  read_up_to(file, std::min(size, kFirstRead), bytes);
  const size_t head = head_end(bytes, size);  // Refuses an oversized file before it is read.
  read_up_to(file, part == Part::Head ? head : size, bytes);
  Entry entry = part == Part::Head ? decode_head(bytes, size) : decode(bytes);
  if (entry.key != name.key || entry.id != name.id || entry.format != name.format) {
    throw Damaged("it has another entry's name");
  }
  return entry;
}

// No fsync: after a power cut the checksum tells, and the entry is recorded again.
void Folder::write(const FileName& name, std::string_view bytes) const {
  std::random_device random;
  FileName temporary = name;
  temporary.nonce = uint64_t{random()} << 32 | random();
  const Descriptor file(openat(descriptor_.get(), temporary.text().c_str(),
                               O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.get() < 0 && errno == ENOENT) return;
  if (file.get() < 0) fail("cannot write an entry");
  try {
    while (!bytes.empty()) {
      const ssize_t count = TEMP_FAILURE_RETRY(::write(file.get(), bytes.data(), bytes.size()));
      if (count <= 0) fail("cannot write an entry");
      bytes.remove_prefix(count);
    }
    touch(temporary);
    rename(temporary, name);
  } catch (const std::system_error&) {
    remove(temporary);
    throw;
  }
}

void Folder::touch(const FileName& name) const {
  // The kernel's own "now" moves in ticks, too coarse to order uses.
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  const std::array times{now, now};
  utimensat(descriptor_.get(), name.text().c_str(), times.data(), AT_SYMLINK_NOFOLLOW);
}

void Folder::rename(const FileName& from, const FileName& to) const {
  const int folder = descriptor_.get();
  if (renameat(folder, from.text().c_str(), folder, to.text().c_str()) != 0 && errno != ENOENT) {
    fail("cannot put an entry in place");
  }
}

bool Folder::remove(const FileName& name) const {
  const std::string text = name.text();
  if (unlinkat(descriptor_.get(), text.c_str(), 0) == 0) return true;
  // What a folder under an entry's name holds is not ours, so only an empty one goes.
  if (errno == EISDIR && unlinkat(descriptor_.get(), text.c_str(), AT_REMOVEDIR) == 0) return true;
  if (errno == ENOENT || errno == ENOTEMPTY) return false;
  fail("cannot remove an entry");
}

bool Folder::is_abandoned(const FileName& name) const {
  const auto file = name.nonce ? status(name) : std::nullopt;
  return file && Clock::now() - file->last_use > kLongestWrite;
}

// The clock's nanoseconds end in the year 2262.
Clock::time_point time_of(const timespec& stamp) {
  const std::chrono::seconds seconds(std::clamp<int64_t>(stamp.tv_sec, 0, 1LL << 33));
  return Clock::time_point(seconds + std::chrono::nanoseconds(stamp.tv_nsec));
}

uint64_t total_size(const std::vector<File>& files) {
  uint64_t total = 0;
  for (const File& file : files) total += file.size;
  return total;
}

std::vector<File> take_excess(std::vector<File>& entries, uint64_t limit) {
  std::vector<File> excess;
  for (uint64_t total = total_size(entries); total > limit; entries.pop_back()) {
    total -= entries.back().size;
    excess.push_back(entries.back());
  }
  return excess;
}

}  // namespace polytrace::store
