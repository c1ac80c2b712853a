// 3x3 convolutions by Winograd's algorithms, a chunk of tiles at a time.
//
// The chunk's input is transformed first. Then, for each panel of filters, the weights are
// transformed one block of channels at a time and multiplied at every point, and the sums are
// transformed into pixels. Where several chunks need the same few weights, those are transformed
// once for all. Each of the three transforms also looks for outputs that must be computed directly.
#include <atomic>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "backends/cpu/algorithms.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"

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
        down_(divide_up(conv.y.output, kOutputs)),
        across_(divide_up(conv.x.output, kOutputs)),
        tiles_(conv.batch * down_ * across_) {
    if constexpr (std::is_same_v<Scheme, WinogradUpsampled>) {
      conv_.upsampled = false;
      conv_.y.image = conv.y.source;
      conv_.x.image = conv.x.source;
    }
    // With few tiles the weights dominate, and a small block keeps a wide panel in the cache.
    const int64_t most = std::min(std::max(2 * tiles_, 2048 / kPanelWidth), kMostChannels);
    block_ = even_piece(conv.channels, most, kLineFloats);
    blocks_ = divide_up(conv.channels, block_);
    row_stride_ = round_up(block_, kLanes);
    weight_plane_ = spread_stride(block_ * std::min(round_up(conv.filters, kLanes), kPanelWidth));
  }

  [[nodiscard]] double cycles() const {
    const auto tiles = static_cast<double>(tiles_);
    const auto chunks = static_cast<double>(divide_up(tiles_, kMostTiles));
    const auto filter_vectors = static_cast<double>(divide_up(conv_.filters, kLanes));
    const auto channel_vectors = static_cast<double>(divide_up(conv_.channels, kLanes));
    const double weight_vectors = filter_vectors * static_cast<double>(conv_.channels);
    // Under four rows, a product waits on its own sums.
    return weight_vectors *
               (0.55 * kPlanes * std::max(tiles, 4.0) + chunks * (27 + 1.5 * kPlanes)) +
           tiles * channel_vectors * (3 * kPlanes + kInputs * kStep * read_cycles(conv_)) +
           tiles * filter_vectors * 8 * kPlanes;
  }

  Doubts run() {
    doubted_pixels_ = std::vector<std::atomic<TileMask>>(tiles_);
    doubted_panels_ = std::vector<std::atomic<bool>>(divide_up(conv_.filters, kPanelWidth));
    workers_ = workers_for(cycles());
    const bool apart = choose_chunks();
    const int64_t input_floats = blocks_ * kPlanes * input_plane_;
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
    float* inputs;  // [block, plane, tile of the chunk, channel]
    float* scratch;
    const void** lines;
  };

  // Returns whether each worker takes whole chunks, which needs more memory but no waiting. Chunks
  // do not affect a tile's arithmetic, so the result is the same for any number of workers.
  bool choose_chunks() {
    const int64_t tile_floats = kPlanes * blocks_ * row_stride_;
    const int64_t fitting_apart = std::max(kChunkFloats / workers_, kWorkerFloats) / tile_floats;
    const bool apart =
        workers_ == 1 || (fitting_apart >= kMostTiles / 3 && tiles_ >= workers_ * kMostTiles);
    const int64_t fitting = apart ? fitting_apart : kChunkFloats / tile_floats;
    chunks_ = divide_up(tiles_, std::clamp<int64_t>(fitting, kBlockRows, kMostTiles));
    if (apart) chunks_ = round_up(chunks_, workers_);
    const int64_t most = std::min(round_up(divide_up(tiles_, chunks_), kBlockRows), tiles_);
    input_plane_ = spread_stride(most * row_stride_);
    sum_plane_ = spread_stride(most * std::min(round_up(conv_.filters, kLanes), kPanelWidth));
    return apart;
  }

  [[nodiscard]] Range chunk_tiles(int64_t index) const {
    return Range{0, tiles_}.part(index, chunks_, kBlockRows);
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
      const Range chunk = chunk_tiles(index);
      transform_inputs(chunk, chunk, workspace(worker));
      if (is_wholly_doubted(chunk)) return;
      for (int64_t panel = 0; panel * kPanelWidth < conv_.filters; ++panel) {
        compute_panel(chunk, chunk, panel, workspace(worker));
      }
    });
  }

  void run_together(const auto& workspace) {
    const int64_t panels = divide_up(conv_.filters, kPanelWidth);
    for (int64_t chunk_index = 0; chunk_index < chunks_; ++chunk_index) {
      const Range chunk = chunk_tiles(chunk_index);
      const int64_t runs = std::max(divide_up(chunk.count, kRunTiles), workers_);
      for_each_task(runs, workers_, [&](int64_t index, int64_t worker) {
        transform_inputs(chunk, chunk.part(index, runs), workspace(worker));
      });
      if (is_wholly_doubted(chunk)) continue;

      // Each part transforms the weights anew, so a panel is split only to get equal loads.
      int64_t parts = 1;
      while (panels * parts % workers_ != 0 && panels * parts < 4 * workers_ &&
             (parts + 1) * 2 * kBlockRows <= chunk.count) {
        ++parts;
      }
      for_each_task(panels * parts, workers_, [&](int64_t index, int64_t worker) {
        compute_panel(chunk, chunk.part(index % parts, parts, kBlockRows), index / parts,
                      workspace(worker));
      });
    }
  }

  // Counted in tiles.
  struct Place {
    int64_t sample;
    int64_t y;
    int64_t x;
  };

  [[nodiscard]] Place locate(int64_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_, tile % across_};
  }

  void advance(Place& place) const {
    if (++place.x < across_) return;
    place.x = 0;
    if (++place.y < down_) return;
    place = {place.sample + 1, 0, 0};
  }

  // The part of a tile that lies within the output.
  struct Footprint {
    int64_t offset;
    int64_t rows;
    int64_t columns;
  };

  [[nodiscard]] Footprint footprint(const Place& place) const {
    const int64_t y = place.y * kOutputs;
    const int64_t x = place.x * kOutputs;
    return {((place.sample * conv_.y.output + y) * conv_.x.output + x) * conv_.filters,
            std::min(kOutputs, conv_.y.output - y), std::min(kOutputs, conv_.x.output - x)};
  }

  [[nodiscard]] bool is_wholly_doubted(Range tiles) const {
    const auto first = doubted_pixels_.begin() + tiles.first;
    return std::all_of(first, first + tiles.count,
                       [](TileMask mask) { return mask == kWholeTile<kOutputs>; });
  }

  void doubt(int64_t tile, TileMask pixels) {
    if (pixels != 0) doubted_pixels_[tile] |= pixels;
  }

  [[nodiscard]] std::vector<int64_t> list_doubted_pixels() const {
    std::vector<int64_t> pixels;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const TileMask mask = doubted_pixels_[tile];
      if (mask == 0) continue;
      const Footprint inside = footprint(locate(tile));
      const int64_t corner = inside.offset / conv_.filters;
      for (int64_t row = 0; row < inside.rows; ++row) {
        for (int64_t column = 0; column < inside.columns; ++column) {
          if ((mask >> (row * kOutputs + column) & 1) != 0)
            pixels.push_back(corner + row * conv_.x.output + column);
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
    return Range{0, conv_.channels}.piece(block * block_, block_);
  }

  void transform_inputs(Range chunk, Range tiles, const Workspace& space) {
    for (int64_t tile = tiles.first; tile < tiles.end();) {
      const Place place = locate(tile);
      const int64_t run = std::min({kRunTiles, across_ - place.x, tiles.end() - tile});
      const Range columns{place.x * kStep - conv_.x.padding, (run - 1) * kStep + kInputs};
      PixelSummary summaries[kInputs * kWindowColumns];
      for (int64_t block = 0; block < blocks_; ++block) {
        const Range channels = block_channels(block);
        for (int64_t row = 0; row < kInputs; ++row) {
          float* pixels = space.scratch + row * kWindowRow;
          read_pixels(conv_, place.sample, place.y * kStep - conv_.y.padding + row, columns,
                      channels, pixels, kWindowPixel);
          summarize_pixels(conv_.input.type, pixels, kWindowPixel, columns.count, channels.count,
                           summaries + row * kWindowColumns);
        }
        float* to =
            space.inputs + block * kPlanes * input_plane_ + (tile - chunk.first) * row_stride_;
        for (int64_t i = 0; i < run; ++i) {
          transform_input(space.scratch + i * kStep * kWindowPixel, channels.count,
                          to + i * row_stride_, input_plane_);
        }
      }
      for (int64_t i = 0; i < run; ++i, ++tile) {
        doubt(tile, doubt_windows<Scheme>(summaries + i * kStep, kWindowColumns));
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

  void expect_outputs(Range tiles, Range filters, Lookahead& lookahead) const {
    if (conv_.output_pixels() * conv_.filters <= kCachedFloats) return;
    Place place = locate(tiles.first);
    for (int64_t tile = 0; tile < tiles.count; ++tile, advance(place)) {
      const Footprint inside = footprint(place);
      for (int64_t row = 0; row < inside.rows; ++row) {
        for (int64_t column = 0; column < inside.columns; ++column) {
          const int64_t at =
              inside.offset + (row * conv_.x.output + column) * conv_.filters + filters.first;
          lookahead.add({(conv_.output + at).bytes, conv_.output.type}, filters.count);
          if (conv_.residual) lookahead.add(conv_.residual + at, filters.count);
        }
      }
    }
  }

  // Some tiles and one panel of filters.
  struct Task {
    Range tiles;
    int64_t panel;
    Range filters;
    const float* inputs;  // of the first tile
    float* sums;
  };

  void add_product(const Task& task, int64_t block, int64_t plane, const float* weights,
                   const float* next_weights, Lookahead& lookahead) const {
    const int64_t width = round_up(task.filters.count, kLanes);
    float* out = task.sums + plane * sum_plane_;
    multiply({.rows = task.tiles.count,
              .depth = block_channels(block).count,
              .columns = width,
              .left = task.inputs + (block * kPlanes + plane) * input_plane_,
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
    lookahead.spread_over(kPlanes * lookahead_steps(task.tiles.count, conv_.channels));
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
      lookahead.spread_over(kPlanes * lookahead_steps(task.tiles.count, channels.count));
      for (int64_t plane = 0; plane < kPlanes; ++plane) {
        const float* weights = space.scratch + plane * weight_plane_;
        add_product(task, block, plane, weights, weights + weight_plane_, lookahead);
      }
    }
    if (survey.doubts_any(task.filters.count, conv_.channels)) doubted_panels_[task.panel] = true;
  }

  void compute_panel(Range chunk, Range tiles, int64_t panel, const Workspace& space) {
    if (doubted_panels_[panel]) return;
    const Task task{tiles, panel, panel_filters(panel),
                    space.inputs + (tiles.first - chunk.first) * row_stride_,
                    space.scratch + kPlanes * weight_plane_};
    if (shared_weights_) {
      sum_with_shared_weights(task, space);
    } else {
      sum_with_own_weights(task, space);
    }
    if (doubted_panels_[panel]) return;
    with_type(conv_.output, [&](auto* output) POLYTRACE_INLINE {
      transform_outputs(tiles, task.filters, task.sums, output);
    });
  }

  // Writes one vector of filters for one tile, and returns the pixels in doubt.
  template <bool kWhole, class T>
  HWY_INLINE TileMask transform_output(const float* sums, Vector bias, const Footprint& inside,
                                       Range filters, T* image) const {
    const int64_t plane = sum_plane_;
    const int64_t pixel_stride = conv_.filters;
    const int64_t row_stride = conv_.x.output * pixel_stride;
    const int64_t corner = inside.offset + filters.first;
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
  HWY_NOINLINE void transform_outputs(Range tiles, Range filters, const float* sums, T* image) {
    Place place = locate(tiles.first);
    for (int64_t tile = 0; tile < tiles.count; ++tile, advance(place)) {
      const Footprint inside = footprint(place);
      for (int64_t filter = filters.first; filter < filters.end(); filter += kLanes) {
        const Range lanes = filters.piece(filter, kLanes);
        Vector bias = conv_.bias != nullptr ? load(conv_.bias + filter, lanes.count) : splat(0);
        if (conv_.sample_bias != nullptr) {
          bias += load(conv_.sample_bias + place.sample * conv_.sample_bias_stride + filter,
                       lanes.count);
        }
        const bool whole =
            inside.rows * inside.columns * lanes.count == kOutputs * kOutputs * kLanes;
        doubt(tiles.first + tile, whole
                                      ? transform_output<true>(sums, bias, inside, lanes, image)
                                      : transform_output<false>(sums, bias, inside, lanes, image));
        sums += kLanes;
      }
    }
  }

  Convolution conv_;
  int64_t down_;
  int64_t across_;
  int64_t tiles_;
  int64_t block_;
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
