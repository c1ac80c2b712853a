#include "distributed/outbox.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <stdexcept>
#include <thread>

#include "graph/hasher.h"

namespace polytrace::distributed {
namespace {

// Ranks in step are this close, and waking a sleeper would take longer than they wait.
constexpr std::chrono::milliseconds kBusyWait{5};
constexpr std::chrono::microseconds kNap{200};

std::string outbox_name(uint64_t id) { return "/polytrace-" + graph::to_hex(id); }

}  // namespace

// A new file is all zeros.
struct Outbox::Contents {
  std::atomic<uint64_t> posted;
  std::array<uint64_t, 2> labels;
  alignas(64) std::array<std::array<std::byte, kPieceBytes>, 2> slots;

  static_assert(decltype(posted)::is_always_lock_free);
};

std::unique_ptr<Outbox> Outbox::create(uint64_t id) {
  const int file = shm_open(outbox_name(id).c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (file < 0) return nullptr;
  auto outbox = std::make_unique<Outbox>(file);
  // Pages that were only promised would end the process when they run out. The lock goes when the
  // process does, which is how the others notice.
  const bool made = posix_fallocate(file, 0, sizeof(Contents)) == 0 &&
                    lockf(file, F_TLOCK, 0) == 0 && outbox->map(PROT_READ | PROT_WRITE);
  if (made) return outbox;
  remove_name(id);
  return nullptr;
}

std::unique_ptr<Outbox> Outbox::open(uint64_t id) {
  const int file = shm_open(outbox_name(id).c_str(), O_RDONLY, 0);
  if (file < 0) return nullptr;
  auto outbox = std::make_unique<Outbox>(file);
  return outbox->map(PROT_READ) ? std::move(outbox) : nullptr;
}

void Outbox::remove_name(uint64_t id) { shm_unlink(outbox_name(id).c_str()); }

Outbox::~Outbox() {
  if (contents_ != nullptr) munmap(contents_, sizeof(Contents));
  close(file_);
}

bool Outbox::map(int protection) {
  void* memory = mmap(nullptr, sizeof(Contents), protection, MAP_SHARED, file_, 0);
  if (memory != MAP_FAILED) contents_ = static_cast<Contents*>(memory);
  return contents_ != nullptr;
}

void* Outbox::slot(uint64_t piece) const { return contents_->slots[piece % 2].data(); }

void Outbox::post(uint64_t piece, uint64_t label) {
  contents_->labels[piece % 2] = label;
  contents_->posted = piece + 1;
}

bool Outbox::owner_has_ended() const { return lockf(file_, F_TEST, 0) == 0; }

uint64_t Outbox::await(uint64_t piece, std::chrono::milliseconds timeout) const {
  const auto is_there = [&] { return contents_->posted > piece; };
  const auto start = std::chrono::steady_clock::now();
  while (!is_there()) {
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(
        std::chrono::steady_clock::now() - start);
    if (waited < kBusyWait) {
      std::this_thread::yield();
    } else if (owner_has_ended() && !is_there()) {
      throw std::runtime_error("another rank has ended or failed");
    } else if (waited >= timeout) {
      throw std::runtime_error("timed out waiting " + std::to_string(timeout.count()) +
                               "ms for another rank");
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
  return contents_->labels[piece % 2];
}

}  // namespace polytrace::distributed
