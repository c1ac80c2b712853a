// Sizes as PyTorch's SymInt, SymFloat and SymBool, over polytrace's expressions.
#pragma once

#include <c10/core/SymInt.h>
#include <c10/core/SymNodeImpl.h>

#include <atomic>
#include <memory>
#include <optional>

#include "guards/guard_set.h"

namespace polytrace::trace {

struct Pin {
  int symbol;
  std::string source;
};

struct PassGuards : guards::GuardSet {
  using GuardSet::GuardSet;

  bool has_data = false;              // the pass is a real call of C++ code
  std::atomic<bool> is_over = false;  // and its numbers are plain ones from now on
  std::vector<Pin> wanted_plain;      // which another pass may try
  std::optional<std::pair<std::string, guards::Expr>> plain_argument;  // see PlainArgument
};

// Shared, because the model may keep a size after the pass has ended.
using SharedGuards = std::shared_ptr<PassGuards>;

// A plain int if `size` is constant.
c10::SymInt to_sym_int(const guards::Expr& size, const SharedGuards& guards);

// Empty for a node that is someone else's.
std::optional<guards::Expr> expression_of(c10::SymNodeImpl& node);
// The code at `source` has failed on this number, and might not on a plain one.
void want_plain(c10::SymNodeImpl& node, const std::string& source);
// While it lives, the next operation's argument of this name stands for the number, though its
// schema has a plain `int` there. The number is pinned if no operation takes it.
class PlainArgument {
 public:
  PlainArgument(c10::SymNodeImpl& number, std::string name);
  ~PlainArgument();
  PlainArgument(const PlainArgument&) = delete;
  PlainArgument& operator=(const PlainArgument&) = delete;

  int64_t value() const { return std::get<int64_t>(guards_->peek(expr_)); }

 private:
  SharedGuards guards_;
  guards::Expr expr_;
};

// Its value in its own pass. Adds no guard.
std::optional<guards::Number> peek(c10::SymNodeImpl& node);

}  // namespace polytrace::trace
