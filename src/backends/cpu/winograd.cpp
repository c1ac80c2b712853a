// 3x3 convolutions by Winograd's algorithms, a chunk of tiles at a time.
//
// The chunk's input is transformed first, each frame once for all the samples that see it. Then,
// for each panel of filters, the weights are transformed one block of channels at a time and
// multiplied at every point, and the sums are transformed into pixels. Where several chunks need
// the same few weights, those are transformed once for all. Each of the three transforms also looks
// for outputs that must be computed directly.
#include <array>
#include <atomic>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "backends/cpu/algorithms.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"
#include "backends/cpu/tiling.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/doubts-inl.h"
#include "backends/cpu/multiply-inl.h"
#include "backends/cpu/operands-inl.h"
#include "backends/cpu/schemes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostTiles = 144;         // in a chunk
constexpr int64_t kMostChannels = 128;      // in a block
constexpr int64_t kChunkFloats = 6 << 20;   // of transformed input, over all workers
constexpr int64_t kWorkerFloats = 1 << 20;  // allowed to each, however many there are
constexpr int64_t kSharedFloats = 6 << 20;  // of transformed weights, which the last cache holds
constexpr int64_t kRunTiles = 8;            // side by side, whose pixels are read together
constexpr int64_t kPackedChannels = 16;     // whose weights are transposed together
constexpr int64_t kPackedFloats = 9 * kPackedChannels * kPanelWidth;
constexpr int64_t kLookaheadLines = 1 << 14;
constexpr int64_t kCachedFloats = 1 << 16;  // of an output that is not worth prefetching

template <class Scheme>
class Winograd {
 public:
  explicit Winograd(const Convolution& conv)
      : conv_(conv),
        tiling_(conv, kOutputs),
        tiles_(tiling_.tiles()),
        stack_(tiling_.stack()),
        shifts_(stack_ > 1 ? conv.time.taps : 1),
        frames_(stack_ + shifts_ - 1),
        frame_channels_(conv.channels / shifts_) {
    if constexpr (std::is_same_v<Scheme, WinogradUpsampled>) {
      conv_.upsampled = false;
      conv_.y.image = conv.y.source;
      conv_.x.image = conv.x.source;
    }
    // With few tiles the weights dominate, and a small block keeps a wide panel in the cache.
    const int64_t most = std::min(std::max(2 * tiles_, 2048 / kPanelWidth), kMostChannels);
    block_ = even_piece(frame_channels_, most, kLineFloats);
    frame_blocks_ = divide_up(frame_channels_, block_);
    blocks_ = shifts_ * frame_blocks_;
    row_stride_ = round_up(block_, kLanes);
    weight_plane_ = spread_stride(block_ * std::min(round_up(conv.filters, kLanes), kPanelWidth));
  }

  [[nodiscard]] double cycles() const {
    const auto tiles = static_cast<double>(tiles_);
    const auto chunks = static_cast<double>(divide_up(tiles_, kMostTiles));
    const auto filter_vectors = static_cast<double>(divide_up(conv_.filters, kLanes));
    const auto input_vectors =
        static_cast<double>(tiling_.spots() * frames_ * divide_up(frame_channels_, kLanes));
    const double weight_vectors = filter_vectors * static_cast<double>(conv_.channels);
    // Under four rows, a product waits on its own sums.
    return weight_vectors *
               (0.55 * kPlanes * std::max(tiles, 4.0) + chunks * (27 + 1.5 * kPlanes)) +
           input_vectors * (3 * kPlanes + kInputs * kStep * read_cycles(conv_)) +
           tiles * filter_vectors * 8 * kPlanes;
  }

  Doubts run() {
    doubted_pixels_ = std::vector<std::atomic<TileMask>>(tiles_);
    doubted_panels_ = std::vector<std::atomic<bool>>(divide_up(conv_.filters, kPanelWidth));
    workers_ = workers_for(cycles());
    const bool apart = choose_chunks();
    const int64_t input_floats = frame_blocks_ * kPlanes * input_plane_;
    const int64_t floats =
        std::max(kInputs * kWindowRow, kPlanes * (weight_plane_ + sum_plane_) + kPackedFloats);
    const Scratch<float> inputs((apart ? workers_ : 1) * input_floats);
    const Scratch<float> scratch(workers_ * floats);
    const Scratch<const void*> lines(workers_ * kLookaheadLines);
    const auto workspace = [&](int64_t worker) {
      return Workspace{inputs.data() + (apart ? worker : 0) * input_floats,
                       scratch.data() + worker * floats, lines.data() + worker * kLookaheadLines};
    };
    share_weights_if_it_pays(workspace);
    if (apart) {
      run_apart(workspace);
    } else {
      run_together(workspace);
    }
    return {list_doubted_pixels(), list_doubted_filters()};
  }

 private:
  static constexpr int64_t kInputs = Scheme::kInputs;
  static constexpr int64_t kPoints = Scheme::kPoints;
  static constexpr int64_t kOutputs = Scheme::kOutputs;
  static constexpr int64_t kStep = Scheme::kStep;
  static constexpr int64_t kPlanes = kPoints * kPoints;
  static constexpr int64_t kWindowPixel = kMostChannels + kLineFloats;
  static constexpr int64_t kWindowColumns = (kRunTiles - 1) * kStep + kInputs;
  static constexpr int64_t kWindowRow = kWindowColumns * kWindowPixel;

  struct Workspace {
    float* inputs;  // [block, plane, frame, spot of the chunk, channel]
    float* scratch;
    const void** lines;
  };

  // The fewest spots whose tiles fill whole blocks of rows.
  [[nodiscard]] int64_t spot_multiple() const {
    return kBlockRows / std::gcd(int64_t{kBlockRows}, stack_);
  }

  // Returns whether each worker takes whole chunks, which needs more memory but no waiting. Chunks
  // do not affect a tile's arithmetic, so the result is the same for any number of workers.
  bool choose_chunks() {
    const int64_t tile_floats = kPlanes * frame_blocks_ * row_stride_ * frames_ / stack_;
    const int64_t fitting_apart = std::max(kChunkFloats / workers_, kWorkerFloats) / tile_floats;
    const bool apart =
        workers_ == 1 || (fitting_apart >= kMostTiles / 3 && tiles_ >= workers_ * kMostTiles);
    const int64_t fitting = apart ? fitting_apart : kChunkFloats / tile_floats;
    chunks_ = divide_up(tiles_, std::clamp<int64_t>(fitting, kBlockRows, kMostTiles));
    if (apart) chunks_ = round_up(chunks_, workers_);
    const int64_t most =
        std::min(round_up(divide_up(tiling_.spots(), chunks_), spot_multiple()), tiling_.spots());
    input_plane_ = spread_stride(most * frames_ * row_stride_);
    sum_plane_ =
        spread_stride(most * stack_ * std::min(round_up(conv_.filters, kLanes), kPanelWidth));
    return apart;
  }

  [[nodiscard]] Chunk chunk_at(int64_t index) const {
    return tiling_.chunk_of(Range{0, tiling_.spots()}.part(index, chunks_, spot_multiple()));
  }

  [[nodiscard]] float* shared_weights(int64_t panel, int64_t block) const {
    return shared_weights_->data() + (panel * blocks_ + block) * kPlanes * weight_plane_;
  }

  void share_weights_if_it_pays(const auto& workspace) {
    const int64_t floats = std::ssize(doubted_panels_) * blocks_ * kPlanes * weight_plane_;
    if (tiles_ <= 2 * kMostTiles || floats > kSharedFloats) return;
    shared_weights_ = std::make_unique<Scratch<float>>(floats);
    for_each_task(std::ssize(doubted_panels_), workers_, [&](int64_t panel, int64_t worker) {
      const Range filters = panel_filters(panel);
      FilterSurvey survey;
      for (int64_t block = 0; block < blocks_; ++block) {
        transform_weights(filters, block_channels(block), workspace(worker).scratch,
                          shared_weights(panel, block), survey);
      }
      doubted_panels_[panel] = survey.doubts_any(filters.count, conv_.channels);
    });
  }

  void run_apart(const auto& workspace) {
    for_each_task(chunks_, workers_, [&](int64_t index, int64_t worker) {
      const Chunk chunk = chunk_at(index);
      transform_inputs(chunk, {0, chunk.spots}, workspace(worker));
      if (is_wholly_doubted(chunk.tiles)) return;
      for (int64_t panel = 0; panel * kPanelWidth < conv_.filters; ++panel) {
        compute_panel(chunk, {0, std::ssize(chunk.tiles)}, panel, workspace(worker));
      }
    });
  }

  void run_together(const auto& workspace) {
    const int64_t panels = divide_up(conv_.filters, kPanelWidth);
    for (int64_t chunk_index = 0; chunk_index < chunks_; ++chunk_index) {
      const Chunk chunk = chunk_at(chunk_index);
      const int64_t runs = std::max(divide_up(chunk.spots, kRunTiles), workers_);
      for_each_task(runs, workers_, [&](int64_t index, int64_t worker) {
        transform_inputs(chunk, Range{0, chunk.spots}.part(index, runs), workspace(worker));
      });
      if (is_wholly_doubted(chunk.tiles)) continue;

      // Each part transforms the weights anew, so a panel is split only to get equal loads.
      const Range rows{0, std::ssize(chunk.tiles)};
      int64_t parts = 1;
      while (panels * parts % workers_ != 0 && panels * parts < 4 * workers_ &&
             (parts + 1) * 2 * kBlockRows <= rows.count) {
        ++parts;
      }
      for_each_task(panels * parts, workers_, [&](int64_t index, int64_t worker) {
        compute_panel(chunk, rows.part(index % parts, parts, kBlockRows), index / parts,
                      workspace(worker));
      });
    }
  }

  [[nodiscard]] bool is_wholly_doubted(Tiles tiles) const {
    return std::ranges::all_of(tiles, [&](const Place& place) {
      return doubted_pixels_[tiling_.index_of(place)] == kWholeTile<kOutputs>;
    });
  }

  void doubt(const Place& place, TileMask pixels) {
    if (pixels != 0) doubted_pixels_[tiling_.index_of(place)] |= pixels;
  }

  [[nodiscard]] std::vector<int64_t> list_doubted_pixels() const {
    std::vector<int64_t> pixels;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const TileMask mask = doubted_pixels_[tile];
      if (mask == 0) continue;
      const Footprint inside = tiling_.footprint(tiling_.locate(tile));
      for (int64_t row = 0; row < inside.rows; ++row) {
        for (int64_t column = 0; column < inside.columns; ++column) {
          if ((mask >> (row * kOutputs + column) & 1) != 0)
            pixels.push_back(inside.pixel + row * conv_.x.output + column);
        }
      }
    }
    return pixels;
  }

  [[nodiscard]] std::vector<Range> list_doubted_filters() const {
    std::vector<Range> runs;
    for (int64_t panel = 0; panel < std::ssize(doubted_panels_); ++panel) {
      if (!doubted_panels_[panel]) continue;
      const Range filters = panel_filters(panel);
      if (runs.empty() || runs.back().end() != filters.first) runs.push_back({filters.first, 0});
      runs.back().count += filters.count;
    }
    return runs;
  }

  [[nodiscard]] Range panel_filters(int64_t panel) const {
    return Range{0, conv_.filters}.piece(panel * kPanelWidth, kPanelWidth);
  }

  [[nodiscard]] Range block_channels(int64_t block) const {
    const Range frame{block / frame_blocks_ * frame_channels_, frame_channels_};
    return frame.piece(frame.first + block % frame_blocks_ * block_, block_);
  }

  using Summaries = std::array<PixelSummary, kInputs * kWindowColumns>;

  // `spots` counts from the chunk's first.
  void transform_inputs(const Chunk& chunk, Range spots, const Workspace& space) {
    std::vector<Summaries> seen(frames_);  // of each frame, and then of all that its sample sees
    for (Range run{spots.first, 0}; run.end() < spots.end();) {
      run =
          spots.piece(run.end(), std::min(kRunTiles, tiling_.across() - chunk.tiles[run.end()].x));
      for (int64_t frame = 0; frame < frames_; ++frame)
        transform_frame(chunk, run, frame, space, seen[frame]);
      for (int64_t level = 0; level < stack_; ++level) {
        for (int64_t shift = 1; shift < shifts_; ++shift)
          std::ranges::transform(seen[level], seen[level + shift], seen[level].begin(), joined);
        for (int64_t i = 0; i < run.count; ++i) {
          doubt(chunk.tiles[level * chunk.spots + run.first + i],
                doubt_windows<Scheme>(seen[level].data() + i * kStep, kWindowColumns));
        }
      }
    }
  }

  // A frame is read as the first tap of a sample, or as a later one of the stack's last.
  void transform_frame(const Chunk& chunk, Range run, int64_t frame, const Workspace& space,
                       Summaries& summaries) const {
    const int64_t level = std::min(frame, stack_ - 1);
    const Place& place = chunk.tiles[level * chunk.spots + run.first];
    const Range columns{place.x * kStep - conv_.x.padding, (run.count - 1) * kStep + kInputs};
    summaries.fill({});
    for (int64_t block = 0; block < frame_blocks_; ++block) {
      const Range channels = block_channels((frame - level) * frame_blocks_ + block);
      for (int64_t row = 0; row < kInputs; ++row) {
        float* pixels = space.scratch + row * kWindowRow;
        read_pixels(conv_, place.sample, place.y * kStep - conv_.y.padding + row, columns, channels,
                    pixels, kWindowPixel);
        summarize_pixels(conv_.input.type, pixels, kWindowPixel, columns.count, channels.count,
                         summaries.data() + row * kWindowColumns);
      }
      float* to = space.inputs + block * kPlanes * input_plane_ +
                  (frame * chunk.spots + run.first) * row_stride_;
      for (int64_t i = 0; i < run.count; ++i) {
        transform_input(space.scratch + i * kStep * kWindowPixel, channels.count,
                        to + i * row_stride_, input_plane_);
      }
    }
  }

  static HWY_NOINLINE void transform_input(const float* window, int64_t channels, float* to,
                                           int64_t plane) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      float* next = to + c;
      transform_tile<kInputs, kPoints, Scheme::input, false>(
          [&](int64_t row, int64_t column) POLYTRACE_INLINE {
            return load(window + row * kWindowRow + column * kWindowPixel + c);
          },
          [&](int64_t /*row*/, int64_t /*column*/, Vector value) POLYTRACE_INLINE {
            store(value, next);
            next = opaque(next + plane);
          });
    }
  }

  // To [plane, channel, filter].
  HWY_NOINLINE void transform_weights(Range filters, Range channels, float* packed, float* to,
                                      FilterSurvey& survey) const {
    const int64_t width = round_up(filters.count, kLanes);
    const int64_t plane = weight_plane_;
    for (int64_t channel = channels.first; channel < channels.end(); channel += kPackedChannels) {
      const Range some = channels.piece(channel, kPackedChannels);
      pack_weights(conv_, filters, some, packed);
      const int64_t tap = some.count * width;
      for (int64_t i = 0, filter = 0; i < tap; i += kLanes, to += kLanes) {
        survey.add(packed + i, tap, filter);
        filter = filter + kLanes < width ? filter + kLanes : 0;
        float* next = to;
        transform_tile<3, kPoints, Scheme::weight, false>(
            [&](int64_t row, int64_t column)
                POLYTRACE_INLINE { return load(packed + (row * 3 + column) * tap + i); },
            [&](int64_t /*row*/, int64_t /*column*/, Vector value) POLYTRACE_INLINE {
              store(value, next);
              next = opaque(next + plane);
            });
      }
    }
  }

  void expect_outputs(Tiles tiles, Range filters, Lookahead& lookahead) const {
    if (conv_.output_pixels() * conv_.filters <= kCachedFloats) return;
    for (const Place& place : tiles) {
      const Footprint inside = tiling_.footprint(place);
      for (int64_t row = 0; row < inside.rows; ++row) {
        for (int64_t column = 0; column < inside.columns; ++column) {
          const int64_t at =
              (inside.pixel + row * conv_.x.output + column) * conv_.filters + filters.first;
          lookahead.add({(conv_.output + at).bytes, conv_.output.type}, filters.count);
          if (conv_.residual) lookahead.add(conv_.residual + at, filters.count);
        }
      }
    }
  }

  // Some tiles and one panel of filters.
  struct Task {
    Tiles tiles;
    int64_t panel;
    Range filters;
    const float* inputs;   // of the first tile
    int64_t frame_stride;  // of those
    float* sums;
  };

  void add_product(const Task& task, int64_t block, int64_t plane, const float* weights,
                   const float* next_weights, Lookahead& lookahead) const {
    const int64_t width = round_up(task.filters.count, kLanes);
    float* out = task.sums + plane * sum_plane_;
    multiply({.rows = std::ssize(task.tiles),
              .depth = block_channels(block).count,
              .columns = width,
              .left = task.inputs + block / frame_blocks_ * task.frame_stride +
                      (block % frame_blocks_ * kPlanes + plane) * input_plane_,
              .left_stride = row_stride_,
              .panel = weights,
              .out = out,
              .out_stride = width,
              .addend = block > 0 ? out : nullptr,
              .next_panel = next_weights},
             lookahead);
  }

  // Plane by plane, so that the sums stay cached from one block to the next.
  void sum_with_shared_weights(const Task& task, const Workspace& space) const {
    Lookahead lookahead(space.lines, kLookaheadLines);
    expect_outputs(task.tiles, task.filters, lookahead);
    lookahead.spread_over(kPlanes * lookahead_steps(std::ssize(task.tiles), conv_.channels));
    const auto weights = [&](int64_t step) {
      return shared_weights(task.panel, step % blocks_) + step / blocks_ % kPlanes * weight_plane_;
    };
    for (int64_t step = 0; step < kPlanes * blocks_; ++step)
      add_product(task, step % blocks_, step / blocks_, weights(step), weights(step + 1),
                  lookahead);
  }

  // Block by block, each transformed just before its use.
  void sum_with_own_weights(const Task& task, const Workspace& space) {
    float* const packed = task.sums + kPlanes * sum_plane_;
    FilterSurvey survey;
    for (int64_t block = 0; block < blocks_; ++block) {
      const Range channels = block_channels(block);
      transform_weights(task.filters, channels, packed, space.scratch, survey);
      Lookahead lookahead(space.lines, kLookaheadLines);
      if (block + 1 < blocks_) {
        expect_weights(conv_, task.filters, block_channels(block + 1), lookahead);
      } else {
        expect_outputs(task.tiles, task.filters, lookahead);
      }
      lookahead.spread_over(kPlanes * lookahead_steps(std::ssize(task.tiles), channels.count));
      for (int64_t plane = 0; plane < kPlanes; ++plane) {
        const float* weights = space.scratch + plane * weight_plane_;
        add_product(task, block, plane, weights, weights + weight_plane_, lookahead);
      }
    }
    if (survey.doubts_any(task.filters.count, conv_.channels)) doubted_panels_[task.panel] = true;
  }

  void compute_panel(const Chunk& chunk, Range rows, int64_t panel, const Workspace& space) {
    if (doubted_panels_[panel]) return;
    const Task task{Tiles(chunk.tiles).subspan(rows.first, rows.count),
                    panel,
                    panel_filters(panel),
                    space.inputs + rows.first * row_stride_,
                    chunk.spots * row_stride_,
                    space.scratch + kPlanes * weight_plane_};
    if (shared_weights_) {
      sum_with_shared_weights(task, space);
    } else {
      sum_with_own_weights(task, space);
    }
    if (doubted_panels_[panel]) return;
    with_type(conv_.output, [&](auto* output) POLYTRACE_INLINE {
      transform_outputs(task.tiles, task.filters, task.sums, output);
    });
  }

  // Writes one vector of filters for one tile, and returns the pixels in doubt.
  template <bool kWhole, class T>
  HWY_INLINE TileMask transform_output(const float* sums, Vector bias, const Footprint& inside,
                                       Range filters, T* image) const {
    const int64_t plane = sum_plane_;
    const int64_t pixel_stride = conv_.filters;
    const int64_t row_stride = conv_.x.output * pixel_stride;
    const int64_t corner = inside.pixel * pixel_stride + filters.first;
    const int64_t lanes = kWhole ? kLanes : filters.count;
    T* const output = image + corner;
    const T* const residual = conv_.residual ? conv_.residual.as<T>() + corner : nullptr;
    const auto write = [&](int64_t row, int64_t column, Vector value) POLYTRACE_INLINE {
      const int64_t at = row * row_stride + column * pixel_stride;
      value += bias;
      if (residual != nullptr) value += load(residual + at, lanes);
      store(value, output + at, lanes);
    };

    Vector pixels[kOutputs][kOutputs];
    transform_tile<kPoints, kOutputs, Scheme::output, true>(
        [&](int64_t /*row*/, int64_t /*column*/)
            POLYTRACE_INLINE { return load(std::exchange(sums, opaque(sums + plane))); },
        [&](int64_t row, int64_t column, Vector value) POLYTRACE_INLINE {
          pixels[row][column] = value;
          if constexpr (kWhole) write(row, column, value);
        });
    for (int64_t row = 0; !kWhole && row < inside.rows; ++row) {
      for (int64_t column = 0; column < inside.columns; ++column)
        write(row, column, pixels[row][column]);
    }
    return doubt_results<kOutputs>(pixels, kWhole ? kOutputs : inside.rows,
                                   kWhole ? kOutputs : inside.columns, lanes);
  }

  template <class T>
  HWY_NOINLINE void transform_outputs(Tiles tiles, Range filters, const float* sums, T* image) {
    for (const Place& place : tiles) {
      const Footprint inside = tiling_.footprint(place);
      for (int64_t filter = filters.first; filter < filters.end(); filter += kLanes) {
        const Range lanes = filters.piece(filter, kLanes);
        Vector bias = conv_.bias != nullptr ? load(conv_.bias + filter, lanes.count) : splat(0);
        if (conv_.sample_bias != nullptr) {
          bias += load(conv_.sample_bias + place.sample * conv_.sample_bias_stride + filter,
                       lanes.count);
        }
        const bool whole =
            inside.rows * inside.columns * lanes.count == kOutputs * kOutputs * kLanes;
        doubt(place, whole ? transform_output<true>(sums, bias, inside, lanes, image)
                           : transform_output<false>(sums, bias, inside, lanes, image));
        sums += kLanes;
      }
    }
  }

  Convolution conv_;
  Tiling tiling_;
  int64_t tiles_;
  int64_t stack_;   // samples in each
  int64_t shifts_;  // the taps in time, if there are stacks
  int64_t frames_;  // that a stack sees
  int64_t frame_channels_;
  int64_t block_;
  int64_t frame_blocks_;
  int64_t blocks_;
  int64_t row_stride_;
  int64_t weight_plane_;
  int64_t workers_ = 1;
  int64_t chunks_ = 1;
  int64_t input_plane_ = 0;
  int64_t sum_plane_ = 0;
  std::unique_ptr<Scratch<float>> shared_weights_;     // [panel, block, plane, channel, filter]
  std::vector<std::atomic<TileMask>> doubted_pixels_;  // for each tile
  std::vector<std::atomic<bool>> doubted_panels_;
};

template <class Use>
auto with_scheme(const Convolution& conv, Algorithm algorithm, const Use& use) {
  if (algorithm == Algorithm::kWinograd2x2) return use(Winograd<Winograd2>(conv));
  if (algorithm == Algorithm::kWinograd4x4) return use(Winograd<Winograd4>(conv));
  return use(Winograd<WinogradUpsampled>(conv));
}

}  // namespace

double estimate_winograd(const Convolution& conv, Algorithm algorithm) {
  return with_scheme(conv, algorithm, [](auto&& winograd) { return winograd.cycles(); });
}

Doubts run_winograd(const Convolution& conv, Algorithm algorithm) {
  return with_scheme(conv, algorithm, [](auto&& winograd) { return winograd.run(); });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(estimate_winograd);
HWY_EXPORT(run_winograd);

double winograd_cycles(const Convolution& conv, Algorithm algorithm) {
  return HWY_DYNAMIC_DISPATCH(estimate_winograd)(conv, algorithm);
}

Doubts convolve_by_winograd(const Convolution& conv, Algorithm algorithm) {
  return HWY_DYNAMIC_DISPATCH(run_winograd)(conv, algorithm);
}

}  // namespace polytrace::cpu
#endif
