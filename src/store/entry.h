// One specialization as bytes. The grammar is in entry.cpp.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "graph/specialization.h"
#include "store/wire.h"

namespace polytrace::store {

inline constexpr uint32_t kFormat = 2;
inline constexpr size_t kPreambleBytes = 36;

// Limits on one entry.
inline constexpr size_t kMaxEntryBytes = size_t{16} << 20;
inline constexpr size_t kMaxItems = size_t{1} << 21;  // in all the lists of a section together
inline constexpr size_t kMaxListDepth = 16;
inline constexpr size_t kMaxRank = 64;
inline constexpr size_t kMaxPrecedentBytes = size_t{4} << 20;  // all together, as written

struct NewerFormat : Damaged {
  explicit NewerFormat(uint32_t format);
  uint32_t format;
};

struct Entry {
  uint32_t format = kFormat;
  uint64_t key = 0;
  uint64_t id = 0;  // as it was when written, whatever id_of says today
  size_t operation_count = 0;
  size_t precedent_count = 0;
  graph::Specialization specialization;
};

// What a call can know of the entries that may serve it: equal for a concrete graph and its general
// one. Part of the format.
uint64_t key_of(std::string_view model, std::string_view torch_version, const graph::Graph& graph,
                uint32_t format = kFormat);
// The high half of every key of the model, from format 2 on.
uint32_t model_key_of(std::string_view model, std::string_view torch_version);

// How many of them an entry has room for.
size_t count_storable(const graph::Precedents& precedents);

// Leaves out the precedents that there is no room for, and in format 1 all of them. Checks no other
// limits: decode the result for that.
std::string encode(const graph::Specialization& specialization, uint32_t format = kFormat);

// These throw Damaged, and take the `start` of a file that has `file_size` bytes in all.

// How long a start decode_head needs.
size_t head_end(std::string_view start, uint64_t file_size);
// All but the precedents and the graph, of which only the inputs are filled in.
Entry decode_head(std::string_view start, uint64_t file_size);
Entry decode(std::string_view file);

}  // namespace polytrace::store
