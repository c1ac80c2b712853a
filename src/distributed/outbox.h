// Shared memory in which one rank posts pieces for the others on its machine.
//
// Pieces are numbered from 0 and take turns in two slots. A rank posts a piece only after it has
// read everyone's previous one, so whoever has seen all of piece n may write piece n + 1.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace polytrace::distributed {

// Small enough to be placed while it is still in the cache.
inline constexpr int64_t kPieceBytes = 4 << 20;

class Outbox {
 public:
  // Null where it cannot be had: /dev/shm is full, or the owner is on another machine.
  static std::unique_ptr<Outbox> create(uint64_t id);
  static std::unique_ptr<Outbox> open(uint64_t id);
  // The memory then goes with the last process that has it, however that ends.
  static void remove_name(uint64_t id);

  explicit Outbox(int file) : file_(file) {}
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  // Only the owner may write to it.
  void* slot(uint64_t piece) const;
  void post(uint64_t piece, uint64_t label);
  // Waits for the piece and returns its label. Throws if its owner has ended, or at the timeout.
  uint64_t await(uint64_t piece, std::chrono::milliseconds timeout) const;

 private:
  struct Contents;

  bool map(int protection);
  bool owner_has_ended() const;

  int file_;
  Contents* contents_ = nullptr;
};

}  // namespace polytrace::distributed
