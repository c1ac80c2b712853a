#include "alignment.h"

#include <algorithm>
#include <unordered_map>

namespace polytrace::cli {
namespace {

// reach[edits][deletions] is how far into the first sequence such a path gets.
using Reach = std::vector<std::vector<int>>;

bool ends_in_insertion(const Reach& reach, int edits, int deletions) {
  if (deletions == 0 || deletions == edits) return deletions == 0;
  return reach[edits - 1][deletions - 1] < reach[edits - 1][deletions];
}

// Where the path stands just after its last edit.
int after_edit(const Reach& reach, int edits, int deletions) {
  if (edits == 0) return 0;
  return ends_in_insertion(reach, edits, deletions) ? reach[edits - 1][deletions]
                                                    : reach[edits - 1][deletions - 1] + 1;
}

Alignment trace_back(const Reach& reach, int edits, int deletions) {
  Alignment result;
  for (; edits >= 0; --edits) {
    const int start = after_edit(reach, edits, deletions);
    for (int x = reach[edits][deletions]; x-- > start;) {
      result.pairs.emplace_back(x, x + edits - 2 * deletions);
    }
    if (!ends_in_insertion(reach, edits, deletions)) --deletions;
  }
  std::ranges::reverse(result.pairs);
  return result;
}

Alignment common_ends(const std::vector<int>& a, const std::vector<int>& b) {
  Alignment result{{}, false};
  const int start = std::ranges::mismatch(a, b).in1 - a.begin();
  const int end =
      std::mismatch(a.rbegin(), a.rend() - start, b.rbegin(), b.rend() - start).first - a.rbegin();
  for (int i = 0; i < start; ++i) result.pairs.emplace_back(i, i);
  for (int i = end; i > 0; --i) result.pairs.emplace_back(a.size() - i, b.size() - i);
  return result;
}

}  // namespace

Alignment align(std::span<const std::string> first, std::span<const std::string> second) {
  std::unordered_map<std::string_view, int> codes;
  const auto encode = [&](std::span<const std::string> lines) {
    std::vector<int> coded;
    for (const auto& line : lines) coded.push_back(codes.emplace(line, codes.size()).first->second);
    return coded;
  };
  const std::vector<int> a = encode(first);
  const std::vector<int> b = encode(second);

  Reach reach;
  for (int edits = 0; edits <= kMaxEdits; ++edits) {
    reach.emplace_back(edits + 1);
    for (int deletions = 0; deletions <= edits; ++deletions) {
      int x = after_edit(reach, edits, deletions);
      int y = x + edits - 2 * deletions;
      for (; x < std::ssize(a) && y < std::ssize(b) && a[x] == b[y]; ++y) ++x;
      reach[edits][deletions] = x;
      if (x >= std::ssize(a) && y >= std::ssize(b)) return trace_back(reach, edits, deletions);
    }
  }
  return common_ends(a, b);
}

}  // namespace polytrace::cli
