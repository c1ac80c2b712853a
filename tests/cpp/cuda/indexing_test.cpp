// The kernels' index arithmetic. Their results are held against ATen's in test_kernels.py.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cmath>
#include <random>
#include <vector>

#include "tests/cpp/cuda/machine.h"

namespace polytrace::cuda::test {
namespace {

TEST(Tiling, GivesEachElementToExactlyOneThread) {
  std::mt19937 engine(0);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int64_t most) {
    return std::uniform_int_distribution<int64_t>(1, most)(engine);
  };
  for (int round = 0; round < 200; ++round) {
    const int pack = std::array{1, 4, 8}[round % 3];
    const Tiling tiling =
        Tiling::of(up_to(3), up_to(150), up_to(140) * pack, pack, up_to(50), up_to(8));
    std::vector<int> visits(tiling.batch * tiling.rows * tiling.width / pack);
    for (int64_t block = 0; block < tiling.blocks(); ++block) {
      for (int index = 0; index < kThreads; ++index) {
        const Tiling::Share share = tiling.share_of({block, index, nullptr});
        for (int64_t row = share.first; row < share.end; row += tiling.down) {
          ++visits.at(tiling.offset(share, row) / pack);
        }
      }
    }
    ASSERT_EQ(std::ranges::count(visits, 1), std::ssize(visits)) << "in round " << round;
  }
}

// Zeros that take memory only where they are written.
template <class T>
class Sparse {
 public:
  explicit Sparse(int64_t count)
      : count_(count),
        data_(mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (data_ == MAP_FAILED) throw std::bad_alloc();
  }
  ~Sparse() { munmap(data_, count_ * sizeof(T)); }
  Sparse(const Sparse&) = delete;
  Sparse& operator=(const Sparse&) = delete;

  T* data() const { return static_cast<T*>(data_); }
  T& from_end(int64_t distance = 1) const { return data()[count_ - distance]; }

 private:
  int64_t count_;
  void* data_;
};

// Runs the last block of each kernel on arrays of over 2^32 elements.
class Huge : public testing::TestWithParam<int> {
 protected:
  using Halves = Sparse<c10::Half>;
  static constexpr int64_t kWidth = 64;
  static constexpr int64_t kSide = 8194;
  static constexpr int64_t kRows = kSide * kSide;
  static constexpr int64_t kCount = kRows * kWidth;
  static_assert(kCount > int64_t{1} << 32);

  static void run_last(const auto& kernel) { start({Element::kFloat16, kernel}, Machine{1}); }
  static Tiling tiling(int64_t batch, int64_t rows) {
    return Tiling::of(batch, rows, kWidth, GetParam(), 1 << 20);
  }

  const RowTiling rows{kRows, kWidth, GetParam()};
  const Halves input{kCount};
  const Halves output{kCount};
};

INSTANTIATE_TEST_SUITE_P(Packs, Huge, testing::Values(1, 8));

TEST_P(Huge, AddBiases) {
  const Halves residual(kCount);
  const Halves biases(2 * kWidth);
  input.from_end() = 1, residual.from_end() = 2, biases.from_end() = 4;
  run_last(AddBiases{{tiling(2, kRows / 2)},
                     input.data(),
                     {nullptr, biases.data(), kWidth},
                     residual.data(),
                     output.data()});
  EXPECT_EQ(output.from_end(), 7);
}

TEST_P(Huge, Geglu) {
  const Halves both(2 * kCount);
  both.from_end(kWidth + 1) = 3, both.from_end() = 10;
  run_last(Geglu{{tiling(1, kRows)}, both.data(), output.data()});
  EXPECT_EQ(output.from_end(), 30);
}

TEST_P(Huge, Interleave) {
  const Halves parities((kSide / 2 + 1) * (kSide / 2 + 1) * 4 * kWidth);
  parities.from_end() = 5;
  run_last(Interleave{{tiling(kSide, kSide)}, kSide, parities.data(), nullptr, output.data()});
  EXPECT_EQ(output.from_end(), 5);
}

TEST_P(Huge, Filters) {
  const Halves weight(kCount / 4 * kTaps);
  const Halves transposed(kCount / 4 * kTaps);
  const Halves folded(kCount / 4 * 16);
  weight.from_end() = 6;
  run_last(TransposeFilters{{tiling(1, kRows / 4)}, weight.data(), transposed.data()});
  run_last(FoldFilters{{tiling(1, kRows / 4)}, weight.data(), folded.data()});
  EXPECT_EQ(transposed.from_end(), 6);
  EXPECT_EQ(folded.from_end(), 6);
}

TEST_P(Huge, GroupNorm) {
  const Tiling coarse = Tiling::of(1, kRows, kWidth, GetParam());
  const Sparse<float> moments(coarse.chunks * 2 * kWidth);
  const Sparse<float> affine(2 * kWidth);
  input.from_end() = 1024;
  run_last(ChannelMoments{coarse, input.data(), moments.data()});
  run_last(GroupAffine{coarse, 1, moments.data(), {}, nullptr, nullptr, 0, affine.data()});
  // One element of 1024 among zeros has a deviation of 1024 / sqrt(count).
  EXPECT_NEAR(affine.from_end(kWidth + 1), std::sqrt(kCount) / 1024, 1e-2);
  input.from_end() = 1;
  run_last(ApplyAffine{{coarse}, input.data(), affine.data(), false, output.data()});
  EXPECT_NEAR(output.from_end(), std::sqrt(kCount) / 1024, 0.1);
}

TEST_P(Huge, LayerNorm) {
  const Halves residual(kCount);
  const Halves sum(kCount);
  input.from_end() = 1, residual.from_end() = 2;
  run_last(LayerNorm{rows, input.data(), residual.data(), nullptr, nullptr, 1e-9F, sum.data(),
                     output.data()});
  EXPECT_EQ(sum.from_end(), 3);
  EXPECT_NEAR(output.from_end(), std::sqrt(kWidth - 1), 1e-2);
}

TEST_P(Huge, QuantizeRows) {
  const Sparse<float> scales(kRows);
  const Sparse<c10::Float8_e4m3fn> bytes(kCount);
  input.from_end() = -896;
  run_last(QuantizeRows{rows, input.data(), scales.data(), bytes.data()});
  EXPECT_FLOAT_EQ(scales.from_end(), 2);
  EXPECT_EQ(static_cast<float>(bytes.from_end()), -448);
}

}  // namespace
}  // namespace polytrace::cuda::test
