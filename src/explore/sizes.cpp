#include <algorithm>

#include "explore/wording.h"
#include "polytrace/reports.h"

namespace polytrace {
namespace {

constexpr int64_t kLargestValue = (int64_t{1} << 31) - 1;

[[noreturn]] void refuse(const std::string& axis, const std::string& cause) {
  throw std::invalid_argument("the range of " + axis + " " + cause);
}

void check_bounds(const std::string& axis, int64_t count, int64_t least, int64_t most) {
  if (least < 0 || most > kLargestValue) refuse(axis, "must lie between 0 and 2**31 - 1");
  if (count > Axis::kMostValues)
    refuse(axis, "has more than " + std::to_string(Axis::kMostValues) + " values");
}

std::vector<int64_t> values_from(const std::string& axis, int64_t first, int64_t last,
                                 int64_t step) {
  if (step < 1 || last < first) refuse(axis, "is empty");
  check_bounds(axis, 0, first, last);
  const int64_t count = (last - first) / step + 1;
  check_bounds(axis, count, first, last);
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = first + i * step;
  return values;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Size& size) {
  return out << explore::size_name(size);
}

Axis::Axis(std::string name, int64_t first, int64_t last, int64_t step)
    : name(std::move(name)), values(values_from(this->name, first, last, step)), example(first) {}

Axis::Axis(std::string name, std::vector<int64_t> given)
    : name(std::move(name)), values(std::move(given)) {
  if (values.empty()) refuse(this->name, "is empty");
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  check_bounds(this->name, std::ssize(values), values.front(), values.back());
  example = values.front();
}

}  // namespace polytrace
