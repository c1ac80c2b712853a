// Which elements each thread works on. Compiled for the GPU, and for the CPU by the tests.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define POLYTRACE_DEVICE __device__ __forceinline__
#define POLYTRACE_UNROLL _Pragma("unroll")
#define POLYTRACE_UNROLL_4 _Pragma("unroll 4")
#else
#define POLYTRACE_DEVICE inline
#define POLYTRACE_UNROLL
#define POLYTRACE_UNROLL_4
#endif

namespace polytrace::cuda {

inline constexpr int kThreads = 256;   // in every block
inline constexpr int kPackBytes = 16;  // the widest load

struct Thread {
  int64_t block;
  int index;
  float* shared;
};

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Cuts a dense [batch, rows, width] array into blocks. A thread stays in one column of `pack`
// elements and walks down a chunk of one sample's rows, so its loop needs no division.
struct Tiling {
  int64_t batch;
  int64_t rows;
  int64_t width;
  int pack;
  int across;     // threads side by side
  int down;       // threads one below the other
  int64_t tiles;  // blocks side by side
  int64_t chunk_rows;
  int64_t chunks;

  // A thread's rows are first, first + down, ... below end.
  struct Share {
    int64_t sample;
    int64_t chunk;
    int64_t column;
    int64_t first;
    int64_t end;
  };

  // Chunks are at least `least_steps` long, and longer if that keeps to about `wanted_blocks`.
  static Tiling of(int64_t batch, int64_t rows, int64_t width, int pack,
                   int64_t wanted_blocks = 4096, int64_t least_steps = 2) {
    constexpr int64_t kMostAcross = 64;
    const int64_t tiles = divide_up(width / pack, kMostAcross);
    const auto across = static_cast<int>(divide_up(width / pack, tiles));
    const int down = kThreads / across;
    const int64_t steps = divide_up(divide_up(rows, down), divide_up(wanted_blocks, batch * tiles));
    const int64_t chunk_rows = (steps > least_steps ? steps : least_steps) * down;
    return {batch, rows, width, pack, across, down, tiles, chunk_rows, divide_up(rows, chunk_rows)};
  }

  int64_t blocks() const { return batch * chunks * tiles; }

  POLYTRACE_DEVICE int64_t rows_in(int64_t chunk) const {
    return chunk + 1 < chunks ? chunk_rows : rows - chunk * chunk_rows;
  }

  // A thread that is left over gets no rows.
  POLYTRACE_DEVICE Share share_of(const Thread& thread) const {
    const int64_t stripe = thread.block / tiles;
    const int64_t sample = stripe / chunks;
    const int64_t chunk = stripe - sample * chunks;
    const int64_t column =
        ((thread.block - stripe * tiles) * across + thread.index % across) * pack;
    const int level = thread.index / across;
    const int64_t top = chunk * chunk_rows;
    const bool works = level < down && column < width;
    return {sample, chunk, column, top + level, works ? top + rows_in(chunk) : top};
  }

  POLYTRACE_DEVICE int64_t offset(const Share& share, int64_t row) const {
    return (share.sample * rows + row) * width + share.column;
  }
};

// Gives each row of a dense [rows, width] array to one warp, for sums along rows.
struct RowTiling {
  static constexpr int kLanes = 32;

  int64_t rows;
  int64_t width;
  int pack;

  // A thread's columns are first, first + step, ... below width.
  struct Share {
    int64_t row;
    int64_t start;  // the row's offset
    int first;
    int step;
    int leader;  // the index of the row's first thread
  };

  int64_t blocks() const { return divide_up(rows, kThreads / kLanes); }

  POLYTRACE_DEVICE Share share_of(const Thread& thread) const {
    const int64_t row = thread.block * (kThreads / kLanes) + thread.index / kLanes;
    const int lane = thread.index % kLanes;
    return {row, row * width, lane * pack, kLanes * pack, thread.index - lane};
  }
};

}  // namespace polytrace::cuda
