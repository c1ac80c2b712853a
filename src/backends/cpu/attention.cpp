// Works on transposed scores, [key, query]. They leave the first product in the layout that the
// second one needs, and the running softmax never has to sum across a vector.
#include "backends/cpu/attention.h"

#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>

#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kTaskQueries = 128;
constexpr int64_t kMostKeys = kPanelWidth > 16 ? 96 : 192;  // whose scores fit the first cache
constexpr int64_t kBlockFloats = 96 << 10;                  // of keys and values, for the second
constexpr float kMasked = -1e30F;  // finite, so that it is not taken for a score that overflowed
// Where a mask takes a query's largest score further from zero, as when it has no key left, the
// result depends on how PyTorch rounds.
constexpr float kFurthestMasked = 256;
// Scores that cannot be larger need no running maximum: their powers, raised to 1 or more, are
// safe.
constexpr int kModestScore = 30;

// The largest sum of squares, or NaN.
float longest_row(const float* row, int64_t rows, int64_t stride, int64_t width) {
  float longest = 0;
  for (; rows > 0; --rows, row += stride) {
    Vector squares = splat(0);
    for_each_vector(width, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      squares = hn::MulAdd(load(row + i, lanes), load(row + i, lanes), squares);
    });
    const float length = sum_of(squares);
    if (length > longest || std::isnan(length)) longest = length;
  }
  return longest;
}

// Maps a vector in each of some rows, and returns the sum of the results. `in_pairs` rounds those
// to bfloat16, and puts two rows in one.
HWY_INLINE Vector map_rows(float* first, int64_t rows, int64_t stride, bool in_pairs,
                           const auto& map) {
  Vector total = splat(0);
  for (int64_t row = 0; !in_pairs && row < rows; ++row) {
    const Vector result = map(load(first + row * stride));
    store(result, first + row * stride);
    total += result;
  }
  const auto rounded = [&](int64_t row) POLYTRACE_INLINE {
    const auto bits = hn::BitCast(Unsigned(), map(load(first + row * stride)));
    return (bits + hn::Set(Unsigned(), 0x8000)) & hn::Set(Unsigned(), 0xffff0000);
  };
  for (int64_t row = 0; in_pairs && row < rows; row += 2) {
    const auto lower = rounded(row);
    const auto upper = row + 1 < rows ? rounded(row + 1) : hn::Zero(Unsigned());
    store(hn::BitCast(Floats(), hn::ShiftRight<16>(lower) | upper), first + row / 2 * stride);
    total += hn::BitCast(Floats(), lower) + hn::BitCast(Floats(), upper);
  }
  return total;
}

class Attender {
 public:
  explicit Attender(const Attention& attention)
      : a_(attention),
        words_(a_.in_pairs ? Words::kBFloat16Pairs : Words::kFloats),
        to_base_two_(static_cast<float>(a_.scale * std::numbers::log2e)),
        depth_(a_.keys.width),
        width_(a_.values.width),
        block_(even_piece(a_.keys.length,
                          std::clamp(kBlockFloats / (depth_ + width_), kLineFloats, kMostKeys),
                          kLineFloats)),
        blocks_(divide_up(a_.keys.length, block_)),
        key_stride_(spread_stride(depth_)),
        value_stride_(spread_stride(block_)),
        block_floats_(block_ * key_stride_ + width_ * value_stride_ + kLineFloats),
        panel_floats_((depth_ + width_ + 2) * kPanelWidth),
        strip_stride_(spread_stride(std::max({depth_, width_, block_}))) {}

  bool run() {
    const int64_t heads = a_.batch * a_.queries.heads;
    const int64_t key_heads = a_.batch * a_.keys.heads;
    const int64_t parts = divide_up(a_.queries.length, kTaskQueries);
    const int64_t score_vectors = heads * divide_up(a_.queries.length, kLanes) * a_.keys.length;
    const int64_t workers = workers_for(static_cast<double>(score_vectors) *
                                        (0.55 * static_cast<double>(depth_ + width_) + 8));
    const int64_t floats =
        kTaskQueries / kPanelWidth * panel_floats_ + block_ * kPanelWidth + kLanes * strip_stride_;
    const Scratch<float> packed(key_heads * blocks_ * block_floats_);
    const Scratch<float> scratch(workers * floats);
    for_each_task(key_heads * blocks_, workers, [&](int64_t task, int64_t worker) {
      pack_block(task / blocks_, keys_of(task % blocks_), packed.data() + task * block_floats_,
                 scratch.data() + worker * floats);
    });
    for_each_task(heads * parts, workers, [&](int64_t task, int64_t worker) {
      const int64_t head = task / parts;
      run_task(head, Range{0, a_.queries.length}.part(task % parts, parts, kPanelWidth),
               packed.data() + head / (heads / key_heads) * blocks_ * block_floats_,
               scratch.data() + worker * floats);
    });
    return finite_;
  }

 private:
  // Some queries and their running results. Each array has a column for each query.
  struct Panel {
    Range rows;
    int64_t columns;
    float* queries;
    float* sums;
    float* largest;  // one row: the largest score so far
    float* total;    // one row: the sum of the weights so far
    bool is_modest;
  };

  [[nodiscard]] Range keys_of(int64_t block) const {
    return Range{0, a_.keys.length}.piece(block * block_, block_);
  }

  static Source row_of(const HeadRows& rows, int64_t heads, int64_t head, int64_t row) {
    return rows.data + (head / heads * rows.sample_stride + head % heads * rows.head_stride +
                        row * rows.row_stride);
  }

  static void read_rows(const Sequence& from, int64_t head, Range rows, float* to, int64_t stride) {
    for (const HeadRows& part : from.parts) {
      const Source first = row_of(part, from.heads, head, 0);
      for (int64_t row = std::max<int64_t>(rows.first, 0); row < std::min(rows.end(), part.length);
           ++row, to += stride) {
        widen(first + row * part.row_stride, from.width, to);
      }
      rows.first -= part.length;
    }
  }

  // `strip` has room for a vector's worth of rows.
  void transpose_rows(const Sequence& from, int64_t head, Range rows, float factor, float* to,
                      int64_t stride, float* strip) const {
    for (int64_t row = 0; row < rows.count; row += kLanes) {
      read_rows(from, head, rows.piece(rows.first + row, kLanes), strip, strip_stride_);
      float* next = to + row;
      for_each_column(strip, strip_stride_, rows.count - row, from.width,
                      [&](Vector column) POLYTRACE_INLINE {
                        store(column * splat(factor), next);
                        next += stride;
                      });
    }
  }

  // The keys as they are, then the values transposed, and last the longest key.
  void pack_block(int64_t head, Range keys, float* to, float* strip) const {
    read_rows(a_.keys, head, keys, to, key_stride_);
    transpose_rows(a_.values, head, keys, 1, to + block_ * key_stride_, value_stride_, strip);
    to[block_floats_ - 1] = longest_row(to, keys.count, key_stride_, depth_);
    if (!a_.in_pairs) return;
    for (int64_t key = 0; key < keys.count; ++key, to += key_stride_)
      narrow(to, depth_, {to, Element::kBFloat16});
    to += (block_ - keys.count) * key_stride_;
    for (int64_t row = 0; row < width_; ++row, to += value_stride_) {
      if (keys.count % 2 != 0) to[keys.count] = 0;
      narrow(to, round_up(keys.count, 2), {to, Element::kBFloat16});
    }
  }

  [[nodiscard]] int64_t words_in(int64_t count) const {
    return a_.in_pairs ? divide_up(count, 2) : count;
  }

  void run_task(int64_t head, Range queries, const float* packed, float* scratch) {
    float* const strip = scratch;
    scratch += kLanes * strip_stride_;
    const int64_t count = divide_up(queries.count, kPanelWidth);
    Panel panels[kTaskQueries / kPanelWidth];
    for (int64_t i = 0; i < count; ++i, scratch += panel_floats_) {
      panels[i] = begin_panel(head, queries.piece(queries.first + i * kPanelWidth, kPanelWidth),
                              scratch, strip);
      panels[i].is_modest = has_modest_scores(panels[i], packed);
      for (int64_t column = 0; a_.in_pairs && column < panels[i].columns; column += kLanes) {
        map_rows(panels[i].queries + column, depth_, panels[i].columns, /*in_pairs=*/true,
                 [](Vector x) POLYTRACE_INLINE { return x; });
      }
    }
    Vector poison = splat(0);  // becomes NaN with the first value that is not finite
    for (int64_t block = 0; block < blocks_; ++block) {
      for (int64_t i = 0; i < count; ++i) {
        if (a_.causal && keys_of(block).first >= panels[i].rows.end()) continue;
        poison += add_block(head, panels[i], keys_of(block), packed + block * block_floats_,
                            scratch, strip);
      }
    }
    for (int64_t i = 0; i < count; ++i) poison += end_panel(head, panels[i]);
    if (sum_of(poison) != 0) finite_ = false;
  }

  // No score is larger than its query's length times its key's.
  [[nodiscard]] bool has_modest_scores(const Panel& panel, const float* packed) const {
    // With a running maximum the largest weight is 1, which bfloat16 holds exactly.
    if (a_.mask.data || a_.causal || a_.in_pairs) return false;
    for (int64_t column = 0; column < panel.columns; column += kLanes) {
      Vector squares = splat(0);
      for (int64_t row = 0; row < depth_; ++row) {
        const Vector part = load(panel.queries + row * panel.columns + column);
        squares = hn::MulAdd(part, part, squares);
      }
      for (int64_t block = 1; block <= blocks_; ++block) {
        const Vector bound = squares * splat(packed[block * block_floats_ - 1]);
        if (!hn::AllTrue(Floats(), bound <= splat(kModestScore * kModestScore))) return false;
      }
    }
    return true;
  }

  Panel begin_panel(int64_t head, Range rows, float* memory, float* strip) const {
    const int64_t columns = round_up(rows.count, kLanes);
    float* const sums = memory + depth_ * columns;
    const Panel panel{
        rows, columns, memory, sums, sums + (width_ + 1) * columns, sums + width_ * columns};
    transpose_rows(a_.queries, head, rows, a_.in_pairs ? 1 : to_base_two_, panel.queries, columns,
                   strip);
    std::fill_n(panel.sums, (width_ + 1) * columns, 0.0F);
    std::fill_n(panel.largest, columns, std::numeric_limits<float>::lowest());
    return panel;
  }

  // To one vector of queries.
  HWY_NOINLINE void add_mask(int64_t head, Range queries, Range keys, float* scores, int64_t stride,
                             float* strip) const {
    const auto add = [&](Vector mask) POLYTRACE_INLINE {
      mask = hn::IfThenElse(mask < splat(kMasked), splat(kMasked), mask);
      store(hn::MulAdd(mask, splat(kLog2E), load(scores)), scores);
      scores += stride;
    };
    if (a_.causal) {
      const auto query = hn::Iota(Signed(), static_cast<int32_t>(queries.first - keys.first));
      for (int32_t key = 0; key < keys.count; ++key)
        add(hn::IfThenElseZero(hn::RebindMask(Floats(), query < hn::Set(Signed(), key)),
                               splat(kMasked)));
      return;
    }
    const bool is_shared = a_.mask.row_stride == 0;
    for (int64_t i = 0; i < (is_shared ? 1 : queries.count); ++i) {
      widen(row_of(a_.mask, a_.queries.heads, head, queries.first + i) + keys.first, keys.count,
            strip + i * strip_stride_);
    }
    if (!is_shared) return for_each_column(strip, strip_stride_, queries.count, keys.count, add);
    for (int64_t key = 0; key < keys.count; ++key) add(splat(strip[key]));
  }

  Vector add_block(int64_t head, const Panel& panel, Range own_keys, const float* block,
                   float* scores, float* strip) const {
    const int64_t keys = own_keys.count;
    const bool masks = a_.mask.data || (a_.causal && own_keys.end() > panel.rows.first + 1);
    Lookahead none(nullptr, 0);
    multiply({.rows = keys,
              .depth = words_in(depth_),
              .columns = panel.columns,
              .left = block,
              .left_stride = key_stride_,
              .panel = panel.queries,
              .out = scores,
              .out_stride = panel.columns,
              .words = words_,
              .factor = a_.in_pairs ? to_base_two_ : 1},
             none);
    Vector poison = splat(0);
    for (int64_t column = 0; column < panel.columns; column += kLanes) {
      if (masks) {
        add_mask(head, panel.rows.piece(panel.rows.first + column, kLanes), own_keys,
                 scores + column, panel.columns, strip);
      }
      if (panel.is_modest) {
        weigh_modestly(panel, column, keys, scores + column);
      } else {
        poison += weigh(panel, column, keys, scores + column);
      }
    }
    multiply({.rows = width_,
              .depth = words_in(keys),
              .columns = panel.columns,
              .left = block + block_ * key_stride_,
              .left_stride = value_stride_,
              .panel = scores,
              .out = panel.sums,
              .out_stride = panel.columns,
              .addend = panel.sums,
              .words = words_},
             none);
    return poison;
  }

  static HWY_NOINLINE void weigh_modestly(const Panel& panel, int64_t column, int64_t keys,
                                          float* scores) {
    const Vector total = map_rows(
        scores, keys, panel.columns, /*in_pairs=*/false,
        [](Vector score) POLYTRACE_INLINE { return modest_power_of_two(score, kModestScore); });
    store(load(panel.total + column) + total, panel.total + column);
  }

  // Turns one vector's scores into weights, and brings the earlier sums to the same scale.
  HWY_NOINLINE Vector weigh(const Panel& panel, int64_t column, int64_t keys, float* scores) const {
    constexpr int kChains = 4;
    const int64_t stride = panel.columns;
    const Vector before = load(panel.largest + column);
    Vector largest[kChains] = {before, before, before, before};
    Vector poison[kChains] = {splat(0), splat(0), splat(0), splat(0)};
    for (int64_t key = 0; key < keys; key += kChains) {
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) {
        const Vector score = load(scores + std::min(key + i, keys - 1) * stride);
        largest[i] = hn::Max(largest[i], score);
        poison[i] = hn::MulAdd(score, splat(0), poison[i]);
      }
    }
    const Vector now = hn::Max(hn::Max(largest[0], largest[1]), hn::Max(largest[2], largest[3]));
    const Vector total =
        map_rows(scores, keys, stride, a_.in_pairs,
                 [=](Vector score) POLYTRACE_INLINE { return power_of_two(score - now); });
    const Vector shrink = power_of_two(before - now);
    store(now, panel.largest + column);
    store(hn::MulAdd(load(panel.total + column), shrink, total), panel.total + column);
    float* sums = panel.sums + column;
    for (int64_t row = 0; row < width_; ++row, sums += stride) store(load(sums) * shrink, sums);
    return poison[0] + poison[1] + poison[2] + poison[3];
  }

  Vector end_panel(int64_t head, const Panel& panel) const {
    const auto is_far = [](float score) { return std::abs(score) > kFurthestMasked; };
    if (a_.mask.data && std::any_of(panel.largest, panel.largest + panel.rows.count, is_far))
      return splat(1);
    Vector poison = splat(0);
    for (int64_t column = 0; column < panel.columns; column += kLanes) {
      const Vector share = splat(1) / load(panel.total + column);
      float* sums = panel.sums + column;
      for (int64_t row = 0; row < width_; ++row, sums += panel.columns) {
        store(load(sums) * share, sums);
        poison = hn::MulAdd(load(sums), splat(0), poison);
      }
    }
    const int64_t heads = a_.queries.heads;
    const int64_t query = head / heads * a_.queries.length + panel.rows.first;
    with_type(a_.output + (query * heads + head % heads) * width_,
              [&](auto* first) POLYTRACE_INLINE {
                for (int64_t row = 0; row < width_; row += kLanes) {
                  auto* next = first + row;
                  for_each_column(panel.sums + row * panel.columns, panel.columns, width_ - row,
                                  panel.rows.count, [&](Vector part) POLYTRACE_INLINE {
                                    store(part, next, width_ - row);
                                    next += heads * width_;
                                  });
                }
              });
    return poison;
  }

  Attention a_;
  Words words_;
  float to_base_two_;
  int64_t depth_;
  int64_t width_;
  int64_t block_;  // keys
  int64_t blocks_;
  int64_t key_stride_;
  int64_t value_stride_;
  int64_t block_floats_;
  int64_t panel_floats_;
  int64_t strip_stride_;
  std::atomic<bool> finite_ = true;
};

}  // namespace

bool run_attention(const Attention& attention) { return Attender(attention).run(); }

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_attention);

bool attend(const Attention& attention) { return HWY_DYNAMIC_DISPATCH(run_attention)(attention); }

}  // namespace polytrace::cpu
#endif
