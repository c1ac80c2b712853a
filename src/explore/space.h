// How the sizes of a call's tensors follow from the axes. Guards speak of the former, the ranges
// are of the latter, and there are too many sizes to ask `inputs` about each.
//
// So it is asked along each axis alone, and at a few corners. Between those a tensor's size is
// taken to be multilinear and then rounded, which is exact for `8 * h`, `(h // 2) * (w // 2) +
// tokens` and `h * w // 4`. That is tested at random sizes. A size that fails is irregular, and
// always asked for.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "guards/interval.h"
#include "polytrace/reports.h"

namespace polytrace::explore {

inline constexpr size_t kMostAxes = 8;
using AxisSet = uint32_t;  // one bit for each

inline bool has_axis(AxisSet axes, size_t axis) { return (axes >> axis & 1) != 0; }

// What `inputs` gives at one size.
struct Probe {
  std::vector<int64_t> sizes;  // of all its tensors, in order
  std::string form;            // equal if the other arguments are
  int64_t elements = 0;
};
using Prober = std::function<Probe(const Size&)>;

// Its symbols are the tensors' sizes, and after them the axes.
class Space {
 public:
  // Throws std::invalid_argument for bad ranges, and what `prober` does if it fails everywhere.
  Space(const Ranges& ranges, Prober prober);

  // Without the values at which `inputs` raises, which `holes` names.
  const Ranges& axes() const { return axes_; }
  const std::vector<Hole>& holes() const { return holes_; }
  // Those that change an argument other than a tensor.
  AxisSet form_axes() const { return form_axes_; }
  // Whether such an argument changes even from one call at a size to the next.
  bool has_random_form() const { return has_random_form_; }

  size_t symbol_count() const { return laws_.size() + axes_.size(); }
  guards::Expr symbol_of(size_t axis) const;
  int64_t value_of(size_t symbol, const Size& size);
  std::vector<int64_t> symbols_at(const Size& size);

  // The same over the ranges, with as few symbols as can be. It may become a constant.
  guards::Expr restate(const guards::Expr& condition) const;
  AxisSet axes_of(const guards::Expr& expr) const;
  AxisSet irregular_axes_of(const guards::Expr& expr) const;
  // Makes irregular what a real call shows to be so. Returns whether that is anything.
  bool correct(const Size& size, std::span<const int64_t> actual);

 private:
  // One tensor size along one axis: 0 where it is as at the base, and 1 where as at the pivot.
  struct Line {
    size_t axis;
    int64_t pivot;
    std::vector<double> weights;  // one for each of the axis's values
  };
  struct Law {
    enum class Rounding : uint8_t { Down, Up, Irregular };

    std::vector<Line> lines;
    std::vector<double> corners;  // bit i of an index: at the pivot of line i, and not at the base
    Rounding rounding = Rounding::Down;
    AxisSet axes = 0;

    bool is_regular() const { return rounding != Rounding::Irregular; }
    int64_t blend(std::span<const double> weights) const;
  };
  using Table = std::vector<std::vector<int64_t>>;  // the tensor sizes at each of an axis's values

  // Null where `inputs` raises.
  const Probe* probe(const Size& size);
  void fit(const Ranges& ranges);
  std::optional<Table> extrapolate_along(size_t axis);
  Table probe_along(size_t axis);
  Law law_of(size_t symbol, std::span<const Table> tables);
  std::vector<Size> trial_sizes();
  void test_laws();
  void make_irregular(size_t symbol, const Size& exception);
  void summarize();

  Prober prober_;
  std::map<Size, std::optional<Probe>> probes_;
  std::map<Size, std::exception_ptr> errors_;
  Size base_;
  const Probe* at_base_ = nullptr;
  Ranges axes_;
  std::vector<Hole> holes_;
  AxisSet form_axes_ = 0;
  bool has_random_form_ = false;
  std::vector<Law> laws_;
  std::vector<guards::Expr> stand_ins_;  // for each tensor size: a constant, or the first equal one
  guards::KnownRanges bounds_;
};

// The indices of those in it, ascending.
std::vector<size_t> symbols_in(const guards::Expr& expr);

}  // namespace polytrace::explore
