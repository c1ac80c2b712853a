// A task owns some rows and some filters. For each block of the depth the rows stay cached,
// gathered or in place, while panel after panel of weights is packed and used.
#include "backends/cpu/linear.h"

#include <array>

#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"
#include "ops/formula.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/multiply-inl.h"
#include "backends/cpu/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kFewRows = 4;
// In a task, and in a block of the depth.
constexpr int64_t kMostRows = 384;
constexpr int64_t kMostFilters = 1024;
constexpr int64_t kMostWords = 768;
// These read the rows so often that it pays to bring a long row's pieces together.
constexpr bool kNarrowPanels = kPanelWidth < 64;
constexpr int64_t kLookaheadLines = (kMostWords / kLineFloats + 2) * kPanelWidth;

void run_epilogue(const Epilogue& epilogue, Strided sums, Range rows, Range filters) {
  std::array<Strided, ops::formula::kMostInputs> inputs{sums};
  for (int64_t row = rows.first; row < rows.end();) {
    const int64_t within = row % epilogue.sample_rows;
    const int64_t count = std::min(epilogue.sample_rows - within, rows.end() - row);
    for (size_t i = 1; i < epilogue.inputs.size(); ++i) {
      const Strided& input = inputs[i] = epilogue.inputs[i];
      inputs[i].data =
          input.data + (row / epilogue.sample_rows * epilogue.sample_strides[i] +
                        within * input.row_stride + filters.first * input.column_stride);
    }
    evaluate({epilogue.formula, epilogue.constants, inputs, count, filters.count,
              epilogue.output + (row * epilogue.output_stride + filters.first),
              epilogue.output_stride});
    inputs[0].data = inputs[0].data + count * sums.row_stride;
    row += count;
  }
}

class Multiplier {
 public:
  explicit Multiplier(const Linear& linear)
      : l_(linear),
        word_type_(l_.words == Words::kFloats          ? Element::kFloat32
                   : l_.words == Words::kBFloat16Pairs ? Element::kBFloat16
                   : l_.words == Words::kInt8Quads     ? Element::kInt8
                                                       : Element::kInt32),
        packing_(l_.words == Words::kInt16Pairs ? 2 : 4 / size_of(word_type_)),
        sums_in_output_(l_.epilogue.formula.size() == 1 && l_.epilogue.output.is_float()),
        block_(even_piece(l_.depth / packing_, kMostWords, kLineFloats)),
        gathers_(l_.input.type != word_type_ || (kNarrowPanels && block_ * packing_ < l_.depth)),
        row_stride_(gathers_ ? spread_stride(block_) : l_.depth / packing_) {}

  void run() const {
    if (l_.rows <= kFewRows && l_.depth >= 16 * kLanes && l_.input.type != Element::kInt8)
      return run_dot_products();
    const int64_t panels = divide_up(l_.filters.count, kPanelWidth);
    const auto vectors = static_cast<double>(l_.depth * divide_up(l_.filters.count, kLanes));
    const int64_t workers = workers_for(vectors * (0.55 * static_cast<double>(l_.rows) + 3));

    // Each part of the rows packs the weights again, and each part of the filters gathers the rows.
    int64_t row_parts = divide_up(l_.rows, kMostRows);
    int64_t filter_parts = divide_up(l_.filters.count, gathers_ ? kMostFilters : kMostFilters / 2);
    while (row_parts * filter_parts % workers != 0 && row_parts * filter_parts < 8 * workers) {
      const bool is_wide = l_.filters.count / filter_parts > l_.rows / row_parts;
      ++(is_wide && filter_parts < panels ? filter_parts : row_parts);
    }
    const int64_t most_rows = round_up(divide_up(l_.rows, row_parts), kBlockRows);
    const int64_t sum_stride = spread_stride(divide_up(panels, filter_parts) * kPanelWidth);
    const int64_t panel_floats = round_up((block_ + 1) * kPanelWidth, kLineFloats);
    const int64_t row_floats = gathers_ ? most_rows * row_stride_ : 0;
    const int64_t sum_floats = sums_in_output_ ? 0 : most_rows * sum_stride;
    const int64_t floats = panel_floats + row_floats + sum_floats + kLanes * strip_stride();
    const Scratch<float> scratch(workers * floats);
    for_each_task(row_parts * filter_parts, workers, [&](int64_t task, int64_t worker) {
      const Range rows = Range{0, l_.rows}.part(task % row_parts, row_parts, kBlockRows);
      float* const own = scratch.data() + worker * floats;
      float* const sums = own + panel_floats + row_floats;
      if (rows.count > 0) {
        run_task(rows, l_.filters.part(task / row_parts, filter_parts, kPanelWidth),
                 {own, own + panel_floats, sums, sum_stride, sums + sum_floats});
      }
    });
  }

 private:
  struct Workspace {
    float* panel;
    float* rows;
    float* sums;
    int64_t sum_stride;
    float* strip;  // a vector's worth of filters, on their way to the panel
  };

  [[nodiscard]] int64_t strip_stride() const { return spread_stride(block_ * packing_); }

  // Of the weights, counted through their matrix.
  [[nodiscard]] Range elements_of(int64_t filter, Range words) const {
    return {(filter - l_.filters.first) * l_.depth + words.first * packing_,
            words.count * packing_};
  }

  void to_words(Source from, int64_t count, float* to) const {
    if (l_.words == Words::kFloats) return widen(from, count, to);
    if (l_.words != Words::kInt16Pairs) return widen({from.bytes}, count / packing_, to);
    const hn::ScalableTag<int16_t> wide;
    const hn::Rebind<int8_t, decltype(wide)> bytes;
    const auto lanes = static_cast<int64_t>(hn::Lanes(wide));
    auto* const shorts = reinterpret_cast<int16_t*>(to);
    int64_t i = 0;
    for (; i + lanes <= count; i += lanes)
      hn::StoreU(hn::PromoteTo(wide, hn::LoadU(bytes, from.as<int8_t>() + i)), wide, shorts + i);
    std::copy(from.as<int8_t>() + i, from.as<int8_t>() + count, shorts + i);
  }

  // To [word, filter], the filters padded to whole vectors.
  HWY_NOINLINE void pack(Range filters, Range words, const Workspace& space) const {
    const Weights& weights = l_.weights;
    const bool in_place = !weights.scales && weights.codes.type == word_type_;
    const int64_t width = round_up(filters.count, kLanes);
    for (int64_t lane = 0; lane < filters.count; lane += kLanes) {
      const Range some = filters.piece(filters.first + lane, kLanes);
      for (int64_t i = 0; !in_place && i < some.count; ++i) {
        const Range elements = elements_of(some.first + i, words);
        float* const row = space.strip + i * strip_stride();
        if (l_.words == Words::kInt16Pairs) {
          to_words(locate(weights, elements.first), elements.count, row);
        } else if (l_.words == Words::kBFloat16Pairs) {
          read_weights(weights, elements, reinterpret_cast<c10::BFloat16*>(row));
        } else {
          read_weights(weights, elements, row);
        }
      }
      const Source first = locate(weights, elements_of(some.first, words).first);
      float* next = space.panel + lane;
      for_each_column(in_place ? first.as<float>() : space.strip,
                      in_place ? l_.depth / packing_ : strip_stride(), some.count, words.count,
                      [&](Vector column) POLYTRACE_INLINE {
                        store(column, next);
                        next += width;
                      });
    }
    if (l_.words == Words::kInt8Quads) append_surplus(space.panel, words.count, width);
  }

  void expect(Range filters, Range words, Lookahead& lookahead) const {
    for (int64_t filter = filters.first; filter < filters.end() && words.count > 0; ++filter) {
      const Range elements = elements_of(filter, words);
      const std::byte* first = locate(l_.weights, elements.first).bytes;
      lookahead.add({first, Element::kInt8},
                    locate(l_.weights, elements.end() - 1).bytes - first + 1);
    }
  }

  void run_task(Range rows, Range filters, const Workspace& space) const {
    const Range all_words{0, l_.depth / packing_};
    const int64_t corner = rows.first * l_.epilogue.output_stride + filters.first;
    float* const sums = sums_in_output_ ? l_.epilogue.output.as<float>() + corner : space.sums;
    const void* lines[kLookaheadLines];
    for (int64_t word = 0; word < all_words.count; word += block_) {
      const Range words = all_words.piece(word, block_);
      const Source input = l_.input + (rows.first * l_.depth + word * packing_);
      for (int64_t row = 0; gathers_ && row < rows.count; ++row)
        to_words(input + row * l_.depth, words.count * packing_, space.rows + row * row_stride_);
      for (int64_t column = 0; column < filters.count; column += kPanelWidth) {
        const Range panel = filters.piece(filters.first + column, kPanelWidth);
        pack(panel, words, space);

        Lookahead lookahead(lines, kLookaheadLines);
        if (panel.end() < filters.end()) {
          expect(filters.piece(panel.end(), kPanelWidth), words, lookahead);
        } else {
          expect(filters.piece(filters.first, kPanelWidth), all_words.piece(words.end(), block_),
                 lookahead);
        }
        lookahead.spread_over(lookahead_steps(rows.count, words.count));

        Product product{
            .rows = rows.count,
            .depth = words.count,
            .columns = panel.count,
            .left = gathers_ ? space.rows : input.as<float>(),
            .left_stride = row_stride_,
            .panel = space.panel,
            .out = sums + column,
            .out_stride = sums_in_output_ ? l_.epilogue.output_stride : space.sum_stride,
            .words = l_.words};
        if (word > 0) {
          product.addend = product.out;
        } else {
          if (l_.bias != nullptr) product.bias = l_.bias + panel.first;
          if (l_.residual != nullptr) product.addend = l_.residual + corner + column;
        }
        multiply(product, lookahead);
      }
    }
    if (!sums_in_output_) run_epilogue(l_.epilogue, {sums, space.sum_stride, 1}, rows, filters);
  }

  // For a few long rows, packing would cost more than the arithmetic. This streams the weights.
  void run_dot_products() const {
    const Scratch<float> wide(l_.input.is_float() ? 1 : l_.rows * l_.depth);
    const float* const input = floats_of(l_.input, l_.rows * l_.depth, wide.data());
    const int64_t workers = workers_for(static_cast<double>(l_.filters.count * l_.depth));
    const int64_t tasks = workers > 1 ? 4 * workers : 1;
    const int64_t most = divide_up(l_.filters.count, tasks);
    const int64_t floats = round_up(l_.depth + l_.rows * most, kLineFloats);
    const Scratch<float> scratch(workers * floats);
    for_each_task(tasks, workers, [&](int64_t task, int64_t worker) HWY_ATTR {
      const Range filters = l_.filters.part(task, tasks);
      float* const row = scratch.data() + worker * floats;
      float* const sums = row + l_.depth;
      for (int64_t i = 0; i < filters.count; ++i) {
        const Range elements{(filters.first + i - l_.filters.first) * l_.depth, l_.depth};
        Source weights = locate(l_.weights, elements.first);
        if (l_.weights.scales || size_of(weights.type) == 1) {
          read_weights(l_.weights, elements, row);
          weights = row;
        }
        with_type(weights, [&](const auto* values) HWY_ATTR {
          for (int64_t r = 0; r < l_.rows; ++r)
            sums[r * most + i] = dot(values, input + r * l_.depth);
        });
        for (int64_t r = 0; r < l_.rows; ++r) {
          if (l_.bias != nullptr) sums[r * most + i] += l_.bias[filters.first + i];
          if (l_.residual != nullptr)
            sums[r * most + i] += l_.residual[r * l_.epilogue.output_stride + filters.first + i];
        }
      }
      if (filters.count > 0) run_epilogue(l_.epilogue, {sums, most, 1}, {0, l_.rows}, filters);
    });
  }

  template <class T>
  [[nodiscard]] float dot(const T* weights, const float* row) const {
    constexpr int64_t kChains = 4;
    constexpr int64_t kAhead = 2048 / sizeof(T);
    Vector sums[kChains] = {splat(0), splat(0), splat(0), splat(0)};
    int64_t i = 0;
    for (; i + kChains * kLanes <= l_.depth; i += kChains * kLanes) {
#pragma GCC unroll 4
      for (int64_t chain = 0; chain < kChains; ++chain) {
        const int64_t at = i + chain * kLanes;
        if (chain * kLanes * sizeof(T) % kLineBytes == 0) __builtin_prefetch(weights + at + kAhead);
        sums[chain] = hn::MulAdd(load(weights + at), load(row + at), sums[chain]);
      }
    }
    for (; i < l_.depth; i += kLanes)
      sums[0] = hn::MulAdd(load(weights + i, l_.depth - i), load(row + i, l_.depth - i), sums[0]);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  const Linear& l_;
  Element word_type_;  // of operands that are words as they lie
  int64_t packing_;    // elements in a word
  bool sums_in_output_;
  int64_t block_;  // words
  bool gathers_;   // or reads the input in place
  int64_t row_stride_;
};

}  // namespace

void run_linear(const Linear& linear) { Multiplier(linear).run(); }

void run_finish(const Epilogue& epilogue, Source sums, int64_t rows, Range filters) {
  for_each_row(rows, static_cast<double>(filters.count), [&](int64_t row) {
    run_epilogue(epilogue, {sums + row * filters.count, filters.count, 1}, {row, 1}, filters);
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_finish);
HWY_EXPORT(run_linear);

void multiply(const Linear& linear) { HWY_DYNAMIC_DISPATCH(run_linear)(linear); }

void finish(const Epilogue& epilogue, Source sums, int64_t rows, Range filters) {
  HWY_DYNAMIC_DISPATCH(run_finish)(epilogue, sums, rows, filters);
}

}  // namespace polytrace::cpu
#endif
