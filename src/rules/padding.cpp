// Padding in every mode. A negative amount crops.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

// The amounts come in pairs, starting from the last dimension.
Shapes pad(const Query& query) {
  Shape result = query.shape(0);
  const auto amounts = query.numbers(1);
  for (size_t index = 0; index < amounts.size(); ++index) {
    Expr& length = result.at(result.size() - 1 - index / 2);
    length = length + amounts[index];
  }
  return {result};
}

}  // namespace

Rules padding_rules() {
  return {
      {pad,
       "pad constant_pad_nd _pad_circular reflection_pad1d reflection_pad2d reflection_pad3d "
       "replication_pad1d replication_pad2d replication_pad3d"},
  };
}

}  // namespace polytrace::rules
