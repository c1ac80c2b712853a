// Convolution as one matrix product of patches and weights, for any kernel and stride.
//
// A task owns some pixels and some filters. For each block of channels it gathers the patches,
// which then stay in the second-level cache while panel after panel of weights is packed and used.
#include <cstring>
#include <span>

#include "backends/cpu/algorithms.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/direct.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/multiply-inl.h"
#include "backends/cpu/operands-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostPixels = 192;
constexpr int64_t kMostDepth = kPanelWidth > 16 ? 640 : 1280;  // a wide panel takes more cache
constexpr int64_t kLookaheadLines = kMostDepth * kPanelWidth / kLineFloats + kPanelWidth;

// A pixel of the output.
struct Place {
  int64_t sample;
  int64_t y;
  int64_t x;
};

Place locate(const Convolution& conv, int64_t pixel) {
  const int64_t row = pixel / conv.x.output;
  return {row / conv.y.output, row % conv.y.output, pixel % conv.x.output};
}

// One row of [tap, channel].
HWY_INLINE void gather_patch(const Convolution& conv, const Place& place, Range channels,
                             float* to) {
  for (int64_t row = 0; row < conv.y.kernel; ++row) {
    read_pixels(conv, place.sample, place.y * conv.y.stride - conv.y.padding + row,
                {place.x * conv.x.stride - conv.x.padding, conv.x.kernel}, channels,
                to + row * conv.x.kernel * channels.count, channels.count);
  }
}

// The patches of `pixels`, which count through `listed` if that is given, or else the output.
void gather_patches(const Convolution& conv, const Place* listed, Range pixels, Range channels,
                    float* to, int64_t to_stride) {
  Place next = locate(conv, pixels.first);
  for (int64_t pixel = pixels.first; pixel < pixels.end(); ++pixel, to += to_stride) {
    gather_patch(conv, listed != nullptr ? listed[pixel] : next, channels, to);
    if (++next.x < conv.x.output) continue;
    next.x = 0;
    if (++next.y < conv.y.output) continue;
    next = {next.sample + 1, 0, 0};
  }
}

// The input pixel under one tap of a patch, or null in the padding.
const void* pixel_under(const Convolution& conv, const Place& place, int64_t moment, int64_t row,
                        int64_t column) {
  const int64_t y = place.y * conv.y.stride - conv.y.padding + row;
  const int64_t x = place.x * conv.x.stride - conv.x.padding + column;
  if (y < 0 || y >= conv.y.image || x < 0 || x >= conv.x.image) return nullptr;
  const int halving = conv.upsampled ? 1 : 0;
  const int64_t pixel = (y >> halving) * conv.x.source + (x >> halving);
  return (conv.frame(place.sample, moment) + pixel * conv.frame_channels()).bytes;
}

bool have_equal_patches(const Convolution& conv, const Place& one, const Place& other) {
  if (one.sample != other.sample) return false;
  const size_t bytes = conv.frame_channels() * size_of(conv.input.type);
  for (int64_t moment = 0; moment < conv.time.taps; ++moment) {
    for (int64_t tap = 0; tap < conv.taps(); ++tap) {
      const void* a = pixel_under(conv, one, moment, tap / conv.x.kernel, tap % conv.x.kernel);
      const void* b = pixel_under(conv, other, moment, tap / conv.x.kernel, tap % conv.x.kernel);
      if (a == b) continue;
      if (a == nullptr || b == nullptr || std::memcmp(a, b, bytes) != 0) return false;
    }
  }
  return true;
}

// From one pixel's sums, which may lie in the output already.
void finish_pixel(const Convolution& conv, int64_t pixel, Range filters, const float* sums) {
  const int64_t sample = pixel / (conv.y.output * conv.x.output);
  const float* bias = conv.sample_bias;
  if (bias != nullptr) bias += sample * conv.sample_bias_stride + filters.first;
  const int64_t at = pixel * conv.filters + filters.first;
  with_type(conv.output, [&]<class T>(T* output) POLYTRACE_INLINE {
    for_each_vector(filters.count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      Vector value = load(sums + i, lanes);
      if (conv.residual) value += load(conv.residual.as<T>() + at + i, lanes);
      if (bias != nullptr) value += load(bias + i, lanes);
      store(value, output + at + i, lanes);
    });
  });
}

struct Blocking {
  int64_t channels;  // in one block
  int64_t patch_stride;
  int64_t panel_floats;
};

Blocking choose_blocking(const Convolution& conv) {
  // Packing scatters the taps, which is slow in a large panel.
  const int64_t most = conv.taps() == 1 ? kMostDepth : divide_up(kMostDepth / 2, conv.taps());
  const int64_t multiple = most >= kLineFloats ? kLineFloats : 1;
  const int64_t channels = even_piece(conv.channels, most / multiple * multiple, multiple);
  const int64_t depth = channels * conv.taps();
  return {channels, spread_stride(depth + kLanes), round_up(depth * kPanelWidth, kLineFloats)};
}

// Into `sums`, which has a row of all the filters for each of `pixels`.
void sum_patches(const Convolution& conv, const Blocking& blocking, Range pixels, Range filters,
                 float* sums, float* scratch, const Place* listed = nullptr) {
  float* const panel = scratch;
  float* const patches = scratch + blocking.panel_floats;
  const void* lines[kLookaheadLines];
  const Range all_channels{0, conv.channels};
  for (int64_t channel = 0; channel < conv.channels; channel += blocking.channels) {
    const Range channels = all_channels.piece(channel, blocking.channels);
    const int64_t depth = channels.count * conv.taps();
    gather_patches(conv, listed, pixels, channels, patches, blocking.patch_stride);
    for (int64_t filter = filters.first; filter < filters.end(); filter += kPanelWidth) {
      const Range columns = filters.piece(filter, kPanelWidth);
      pack_weights(conv, columns, channels, panel);

      Lookahead lookahead(lines, kLookaheadLines);
      if (columns.end() < filters.end()) {
        expect_weights(conv, filters.piece(columns.end(), kPanelWidth), channels, lookahead);
      } else if (channels.end() < conv.channels) {
        expect_weights(conv, filters.piece(filters.first, kPanelWidth),
                       all_channels.piece(channels.end(), blocking.channels), lookahead);
      }
      lookahead.spread_over(lookahead_steps(pixels.count, depth));

      Product product{.rows = pixels.count,
                      .depth = depth,
                      .columns = columns.count,
                      .left = patches,
                      .left_stride = blocking.patch_stride,
                      .panel = panel,
                      .out = sums + filter,
                      .out_stride = conv.filters};
      if (channel > 0) {
        product.addend = product.out;
      } else if (conv.bias != nullptr) {
        product.bias = conv.bias + filter;
      }
      multiply(product, lookahead);
    }
  }
}

// Computes at most `kMostPixels` pixels into `sums`, and moves them to the output. A run of equal
// patches is computed once, which makes flat regions cheap.
void run_listed_task(const Convolution& conv, const Blocking& blocking,
                     std::span<const int64_t> pixels, Range filters, float* sums, float* scratch) {
  Place distinct[kMostPixels] = {};
  int64_t row_of[kMostPixels];
  int64_t rows = 0;
  for (size_t i = 0; i < pixels.size(); ++i) {
    const Place place = locate(conv, pixels[i]);
    if (rows == 0 || !have_equal_patches(conv, distinct[rows - 1], place)) distinct[rows++] = place;
    row_of[i] = rows - 1;
  }
  sum_patches(conv, blocking, {0, rows}, filters, sums, scratch, distinct);
  for (size_t i = 0; i < pixels.size(); ++i)
    finish_pixel(conv, pixels[i], filters, sums + row_of[i] * conv.filters + filters.first);
}

double cycles_for(const Convolution& conv, int64_t pixel_count, int64_t filters) {
  const auto pixels = static_cast<double>(pixel_count);
  const auto weight_vectors =
      static_cast<double>(conv.taps() * conv.channels * divide_up(filters, kLanes));
  const auto channel_vectors = static_cast<double>(divide_up(conv.channels, kLanes));
  const double patch = static_cast<double>(conv.taps()) * (8 + channel_vectors * read_cycles(conv));
  return weight_vectors * (0.55 * pixels + 3) + pixels * patch;
}

// Shares out some pixels and filters. It calls `run(pixels, filters, scratch)` for each task, with
// room for a panel and the patches after `extra_floats` of the task's own.
void for_each_part(const Convolution& conv, const Blocking& blocking, int64_t pixels, Range filters,
                   int64_t extra_floats, const auto& run) {
  const int64_t workers = workers_for(cycles_for(conv, pixels, filters.count));
  const int64_t panels = divide_up(filters.count, kPanelWidth);

  // Several tasks for each worker even out their speeds, if a task's filters still repay gathering.
  int64_t pixel_parts = divide_up(pixels, kMostPixels);
  int64_t filter_parts = 1;
  if (workers > 1) {
    filter_parts = std::clamp<int64_t>(filters.count / 256, 1, divide_up(4 * workers, pixel_parts));
    if (pixel_parts == 1 && filters.count > pixels) {
      filter_parts = std::min(round_up(filter_parts, workers), panels);
    }
    while (pixel_parts * filter_parts % workers != 0 && pixel_parts * filter_parts < 8 * workers) {
      ++pixel_parts;
    }
  }

  const int64_t most_pixels = round_up(divide_up(pixels, pixel_parts), kBlockRows);
  const int64_t floats = extra_floats + blocking.panel_floats + most_pixels * blocking.patch_stride;
  const Scratch<float> scratch(workers * floats);
  for_each_task(pixel_parts * filter_parts, workers, [&](int64_t task, int64_t worker) {
    const Range rows = Range{0, pixels}.part(task / filter_parts, pixel_parts, kBlockRows);
    const Range columns = filters.part(task % filter_parts, filter_parts, kPanelWidth);
    if (rows.count > 0) run(rows, columns, scratch.data() + worker * floats);
  });
}

// In the order of the weights.
void gather_narrow_patch(const Convolution& conv, int64_t pixel, float* spare, c10::BFloat16* to) {
  const int64_t taps = conv.taps();
  gather_patch(conv, locate(conv, pixel), {0, conv.channels}, spare);
  narrow(spare, taps * conv.channels,
         {conv.weight_channels_last ? static_cast<void*>(to) : spare, Element::kBFloat16});
  const auto* by_tap = reinterpret_cast<const c10::BFloat16*>(spare);
  for (int64_t tap = 0; tap < taps && !conv.weight_channels_last; ++tap) {
#pragma GCC unroll 4
    for (int64_t channel = 0; channel < conv.channels; ++channel)
      to[channel * taps + tap] = *by_tap++;
  }
}

}  // namespace

double estimate_pairs(const Convolution& conv) {
  const auto depth = static_cast<double>(conv.taps() * conv.channels);
  const auto pixels = static_cast<double>(conv.output_pixels());
  return depth * (static_cast<double>(divide_up(conv.filters, kLanes)) * (0.28 * pixels + 2) +
                  1.5 * pixels);
}

void run_pairs(const Convolution& conv) {
  const int64_t depth = conv.taps() * conv.channels;
  const Range all{0, conv.output_pixels()};
  // A last part of very few pixels would be summed in another order than its neighbours.
  const int64_t parts = divide_up(all.count, 2 * kMostPixels);
  const int64_t most = round_up(divide_up(all.count, parts), kBlockRows);
  const int64_t workers = workers_for(static_cast<double>(most * depth));
  const int64_t spare_floats = round_up(depth + kLanes, kLineFloats);
  const Scratch<float> spare(workers * spare_floats);
  const Scratch<c10::BFloat16> patches(most * depth);
  const Scratch<float> sums(most * conv.filters);
  for (int64_t part = 0; part < parts; ++part) {
    const Range pixels = all.part(part, parts, kBlockRows);
    const int64_t first = pixels.first;
    const int64_t rows = pixels.count;
    for_each_task(rows, workers, [&](int64_t row, int64_t worker) {
      gather_narrow_patch(conv, first + row, spare.data() + worker * spare_floats,
                          patches.data() + row * depth);
    });
    cpu::multiply({.rows = rows,
                   .depth = depth,
                   .filters = {0, conv.filters},
                   .words = Words::kBFloat16Pairs,
                   .input = {patches.data(), Element::kBFloat16},
                   .weights = {conv.weight, depth, depth},
                   .bias = conv.bias,
                   .epilogue = {.formula = "a",
                                .sample_rows = rows,
                                .output = sums.data(),
                                .output_stride = conv.filters}});
    for_each_row(rows, static_cast<double>(conv.filters), [&](int64_t row) {
      finish_pixel(conv, first + row, {0, conv.filters}, sums.data() + row * conv.filters);
    });
  }
}

double estimate_direct(const Convolution& conv) {
  return cycles_for(conv, conv.output_pixels(), conv.filters);
}

void run_direct(const Convolution& conv, Range filters) {
  const Blocking blocking = choose_blocking(conv);
  const bool in_output = conv.output.is_float() && !conv.residual && conv.sample_bias == nullptr;
  const int64_t sum_floats =
      in_output ? 0 : std::min(conv.output_pixels(), kMostPixels) * conv.filters;
  const int64_t extra_floats = round_up(sum_floats, kLineFloats);
  for_each_part(conv, blocking, conv.output_pixels(), filters, extra_floats,
                [&](Range rows, Range columns, float* scratch) {
                  float* const sums =
                      in_output ? conv.output.as<float>() + rows.first * conv.filters : scratch;
                  sum_patches(conv, blocking, rows, columns, sums, scratch + extra_floats);
                  for (int64_t i = 0; !in_output && i < rows.count; ++i)
                    finish_pixel(conv, rows.first + i, columns,
                                 sums + i * conv.filters + columns.first);
                });
}

void run_listed(const Convolution& conv, std::span<const int64_t> pixels) {
  const Blocking blocking = choose_blocking(conv);
  const int64_t sum_floats = kMostPixels * conv.filters;
  for_each_part(conv, blocking, std::ssize(pixels), {0, conv.filters}, sum_floats,
                [&](Range rows, Range columns, float* scratch) {
                  run_listed_task(conv, blocking, pixels.subspan(rows.first, rows.count), columns,
                                  scratch, scratch + sum_floats);
                });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(estimate_direct);
HWY_EXPORT(estimate_pairs);
HWY_EXPORT(run_direct);
HWY_EXPORT(run_pairs);
HWY_EXPORT(run_listed);

double direct_cycles(const Convolution& conv) {
  return HWY_DYNAMIC_DISPATCH(estimate_direct)(conv);
}

double pair_cycles(const Convolution& conv) { return HWY_DYNAMIC_DISPATCH(estimate_pairs)(conv); }

void convolve_in_pairs(const Convolution& conv) { HWY_DYNAMIC_DISPATCH(run_pairs)(conv); }

void convolve_directly(const Convolution& conv, Range filters) {
  HWY_DYNAMIC_DISPATCH(run_direct)(conv, filters);
}

void convolve_pixels_directly(const Convolution& conv, std::span<const int64_t> pixels) {
  HWY_DYNAMIC_DISPATCH(run_listed)(conv, pixels);
}

}  // namespace polytrace::cpu
#endif
