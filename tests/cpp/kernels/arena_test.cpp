#include "backends/cpu/arena.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <span>
#include <thread>

#include "backends/cpu/page_pool.h"
#include "backends/cpu/scratch.h"

namespace polytrace::cpu {
namespace {

using cpu::PagePool;
constexpr size_t kPage = PagePool::kPageBytes;

TEST(PagePool, TakesTheLowestSpanThatFitsAndJoinsNeighbours) {
  PagePool pool(4 * kPage);
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) {
    block = pool.allocate(1000);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(block) % PagePool::kAlignment, 0);
  }
  pool.release(blocks[0]);
  pool.release(blocks[2]);
  EXPECT_GT(pool.allocate(3000), blocks[3]);
  pool.release(blocks[1]);
  EXPECT_EQ(pool.allocate(3000), blocks[0]);
}

TEST(PagePool, RefusesWhatItCannotHold) {
  PagePool pool(2 * kPage);
  EXPECT_EQ(pool.allocate(SIZE_MAX), nullptr);
  void* block = pool.allocate(kPage);
  EXPECT_EQ(pool.allocate(kPage), nullptr);
  pool.release(block);
  EXPECT_EQ(pool.allocate(kPage), block);

  PagePool unmappable(SIZE_MAX / 2);
  EXPECT_EQ(unmappable.allocate(1), nullptr);
  EXPECT_FALSE(unmappable.contains(block));
}

TEST(PagePool, TrimsFreePagesAndKeepsLiveOnes) {
  PagePool pool(16 * kPage);
  void* large = pool.allocate(6 * kPage);
  auto* live = static_cast<int*>(pool.allocate(sizeof(int)));
  *live = 42;
  pool.trim(0);
  EXPECT_EQ(pool.resident_bytes(), 7 * kPage);
  pool.release(large);
  pool.trim(2 * kPage);
  EXPECT_EQ(pool.resident_bytes(), 3 * kPage);
  pool.trim(0);
  EXPECT_EQ(pool.resident_bytes(), kPage);
  EXPECT_EQ(*live, 42);
  pool.release(live);
  pool.trim(0);
  EXPECT_EQ(pool.resident_bytes(), 0);
}

TEST(PagePool, NeverSharesABlockBetweenThreads) {
  PagePool pool(16 * kPage);
  const auto churn = [&](int mark) {
    std::mt19937 engine(mark);
    std::array<std::span<int>, 8> blocks;
    const auto check_and_release = [&](std::span<int> block) {
      EXPECT_EQ(std::ranges::count(block, mark), block.size());
      if (!block.empty()) pool.release(block.data());
    };
    for (int step = 0; step < 2000; ++step) {
      std::span<int>& block = blocks[engine() % blocks.size()];
      check_and_release(block);
      const size_t count = 1 + engine() % 500;
      block = {static_cast<int*>(pool.allocate(count * sizeof(int))), count};
      std::ranges::fill(block, mark);
      if (step % 100 == 0) pool.trim(0);
    }
    std::ranges::for_each(blocks, check_and_release);
  };
  {
    const std::array threads{std::jthread(churn, 1), std::jthread(churn, 2),
                             std::jthread(churn, 3)};
  }
  EXPECT_NE(pool.allocate(16 * kPage - PagePool::kAlignment), nullptr);
}

TEST(Arena, ServesAChildThatWasForkedWhileAnotherThreadUsedIt) {
  // Trimming holds the lock through a system call, so this thread has it most of the time.
  const std::jthread user([](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      release_block(allocate_block(8 * kPage));
      trim_arena(0);
    }
  });
  for (int attempt = 0; attempt < 100; ++attempt) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(20);  // ends a child that hangs
      release_block(allocate_block(kPage));
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0) << "in fork " << attempt;
  }
}

TEST(Arena, TakesMemoryBackWithTheLastView) {
  at::Tensor tensor = arena_empty({3, 5}, {1, 4});
  EXPECT_EQ(tensor.strides(), at::IntArrayRef({1, 4}));
  const void* address = tensor.data_ptr();
  at::Tensor view = tensor[1];
  tensor.reset();
  EXPECT_TRUE(lives_in_arena(view));
  EXPECT_FALSE(lives_in_arena(view.clone()));
  EXPECT_NE(arena_empty({3, 5}, {1, 4}).data_ptr(), address);
  view.reset();
  EXPECT_EQ(arena_empty({3, 5}, {1, 4}).data_ptr(), address);
}

TEST(Arena, KeepsItsPagesUntilTrimmed) {
  trim_arena(0);
  const size_t before = arena_resident_bytes();
  arena_empty({kPage}, {1}).fill_(1);
  EXPECT_GE(arena_resident_bytes(), 4 * kPage);
  trim_arena(0);
  EXPECT_EQ(arena_resident_bytes(), before);
}

TEST(Arena, LetsATensorGrowOutOfIt) {
  const at::Tensor tensor = arena_empty({4}, {1}).fill_(2);
  tensor.resize_({1000});
  EXPECT_FALSE(lives_in_arena(tensor));
  EXPECT_EQ(tensor.narrow(0, 0, 4).sum().item<float>(), 8);
}

}  // namespace
}  // namespace polytrace::cpu
