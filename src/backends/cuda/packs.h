// Loads and stores of N neighbouring elements at once. All arithmetic is in float.
#pragma once

#include "backends/cuda/indexing.h"
#include "ops/element.h"

namespace polytrace::cuda {

using ops::Element;

template <int N>
struct Floats {
  float at[N];

  POLYTRACE_DEVICE void operator+=(const Floats& other) {
    POLYTRACE_UNROLL
    for (int i = 0; i < N; ++i) at[i] += other.at[i];
  }
};

template <class T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  T at[N];
};

template <class T, int N>
POLYTRACE_DEVICE Floats<N> load(const void* array, int64_t offset) {
  const auto pack = *reinterpret_cast<const Pack<T, N>*>(static_cast<const T*>(array) + offset);
  Floats<N> values;
  POLYTRACE_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] = static_cast<float>(pack.at[i]);
  return values;
}

// For an operand that may be null.
template <class T, int N>
POLYTRACE_DEVICE Floats<N> load_or(float absent, const void* array, int64_t offset) {
  if (array != nullptr) return load<T, N>(array, offset);
  Floats<N> values;
  POLYTRACE_UNROLL
  for (int i = 0; i < N; ++i) values.at[i] = absent;
  return values;
}

template <class T, int N>
POLYTRACE_DEVICE void store(void* array, int64_t offset, const Floats<N>& values) {
  Pack<T, N> pack;
  POLYTRACE_UNROLL
  for (int i = 0; i < N; ++i) pack.at[i] = T(values.at[i]);
  *reinterpret_cast<Pack<T, N>*>(static_cast<T*>(array) + offset) = pack;
}

// An array whose type is not the kernel's own.
struct Operand {
  const void* data;
  Element type;

  template <class Types, int N>
  POLYTRACE_DEVICE Floats<N> at(int64_t offset) const {
    if (type == Element::kBFloat16) return load<typename Types::BFloat16, N>(data, offset);
    if (type == Element::kFloat16) return load<typename Types::Float16, N>(data, offset);
    return type == Element::kInt32 ? load<int32_t, N>(data, offset) : load<float, N>(data, offset);
  }
};

POLYTRACE_DEVICE float sum_of(const float* values, int count) {
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i];
  return sum;
}

// What is added to every pixel of a sample. Either array may be null.
struct Biases {
  const void* channel;
  const void* sample;
  int64_t sample_stride;  // 0 if the samples share it

  template <class T, int N>
  POLYTRACE_DEVICE Floats<N> at(int64_t index, int64_t column) const {
    Floats<N> sum = load_or<T, N>(0, channel, column);
    sum += load_or<T, N>(0, sample, index * sample_stride + column);
    return sum;
  }
};

}  // namespace polytrace::cuda
