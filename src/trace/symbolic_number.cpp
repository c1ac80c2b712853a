#include "trace/symbolic_number.h"

#include <limits>
#include <utility>

namespace polytrace::trace {
namespace {

using c10::SymNode;
using guards::Expr;
using guards::Op;
using guards::Type;

class SymbolicNumber final : public c10::SymNodeImpl {
 public:
  SymbolicNumber(Expr expr, SharedGuards guards)
      : expr_(std::move(expr)), guards_(std::move(guards)) {}

  const Expr& expr() const { return expr_; }
  const SharedGuards& guards() const { return guards_; }
  guards::Number value() const { return guards_->peek(expr_); }

  void want_plain(const Expr& part, const std::string& source) const {
    if (part.op() == Op::Symbol && !guards_->substitute(part).as_int())
      guards_->wanted_plain.push_back({part.symbol_index(), source});
    for (const Expr& operand : part.operands()) want_plain(operand, source);
  }

  bool is_int() override { return expr_.type() == Type::Int; }
  bool is_bool() override { return expr_.type() == Type::Bool; }
  bool is_float() override { return expr_.type() == Type::Float; }
  bool has_hint() override { return true; }
  std::optional<int64_t> constant_int() override {
    return guards_->is_over && is_int() ? std::optional(int_()) : std::nullopt;
  }

  SymNode add(const SymNode& other) override { return wrap(expr_ + of(other)); }
  SymNode sub(const SymNode& other) override { return wrap(expr_ - of(other)); }
  SymNode mul(const SymNode& other) override { return wrap(expr_ * of(other)); }
  SymNode truediv(const SymNode& other) override { return divide(Op::TrueDiv, other); }
  SymNode floordiv(const SymNode& other) override { return divide(Op::FloorDiv, other); }
  SymNode mod(const SymNode& other) override { return divide(Op::Mod, other); }
  SymNode pow(const SymNode& other) override { return make(Op::Pow, {expr_, of(other)}); }
  SymNode sym_min(const SymNode& other) override { return make(Op::Min, {expr_, of(other)}); }
  SymNode sym_max(const SymNode& other) override { return make(Op::Max, {expr_, of(other)}); }
  SymNode eq(const SymNode& other) override { return make(Op::Eq, {expr_, of(other)}); }
  SymNode ne(const SymNode& other) override { return make(Op::Ne, {expr_, of(other)}); }
  SymNode lt(const SymNode& other) override { return make(Op::Lt, {expr_, of(other)}); }
  SymNode le(const SymNode& other) override { return at_most(expr_, of(other)); }
  SymNode gt(const SymNode& other) override { return make(Op::Lt, {of(other), expr_}); }
  SymNode ge(const SymNode& other) override { return at_most(of(other), expr_); }
  SymNode sym_and(const SymNode& other) override { return make(Op::And, {expr_, of(other)}); }
  SymNode sym_or(const SymNode& other) override { return make(Op::Or, {expr_, of(other)}); }
  SymNode sym_not() override { return make(Op::Not, {expr_}); }
  SymNode neg() override { return wrap(-expr_); }
  SymNode floor() override { return make(Op::Floor, {expr_}); }
  SymNode ceil() override { return make(Op::Ceil, {expr_}); }
  SymNode sym_float() override { return make(Op::ToFloat, {expr_}); }
  SymNode clone() override { return wrap(expr_); }
  SymNode sym_ite(const SymNode& then, const SymNode& otherwise) override {
    return bool_() ? then : otherwise;
  }

  SymNode wrap_int(int64_t number) override { return wrap(number); }
  SymNode wrap_float(double number) override { return wrap(Expr::constant(number)); }
  SymNode wrap_bool(bool number) override { return wrap(Expr::constant(number)); }

  int64_t int_() override { return std::get<int64_t>(pin()); }
  bool bool_() override { return decide(is_bool() ? expr_ : Expr::make(Op::Ne, {expr_, 0})); }
  int64_t guard_int(const char* /*file*/, int64_t /*line*/) override { return int_(); }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  double guard_float(const char* /*file*/, int64_t /*line*/) override {
    return std::get<double>(pin());
  }

  // Formatting is a way to look at a size, so it pins it and gives what a plain int would.
  std::string str() override { return guards::to_string(Expr::constant(pin()), {}); }

 private:
  guards::Number pin() const { return guards_->is_over ? value() : guards_->pin(expr_); }

  bool decide(const Expr& condition) const {
    return guards_->is_over ? std::get<bool>(guards_->peek(condition)) : guards_->decide(condition);
  }

  Expr of(const SymNode& node) const {
    // The model may have kept a number from another call, whose symbols had other values.
    const auto* other = dynamic_cast<const SymbolicNumber*>(node.get());
    if (other != nullptr && other->guards_ != guards_) return Expr::constant(other->pin());
    auto expr = expression_of(*node);
    TORCH_CHECK(expr, "polytrace's sizes cannot be mixed with other symbolic numbers");
    return *std::move(expr);
  }

  SymNode wrap(Expr expr) const {
    return c10::make_intrusive<SymbolicNumber>(std::move(expr), guards_);
  }

  SymNode make(Op op, std::vector<Expr> operands) const {
    return wrap(Expr::make(op, std::move(operands)));
  }

  // Indexing writes an open end as the largest integer.
  SymNode at_most(const Expr& a, const Expr& b) const {
    const bool open_ended =
        a.type() == Type::Int && b.as_int() == std::numeric_limits<int64_t>::max();
    return open_ended ? wrap(Expr::constant(true)) : make(Op::Le, {a, b});
  }

  // The model would raise at a size that makes the divisor zero, whether or not the result is used.
  SymNode divide(Op op, const SymNode& other) const {
    const Expr divisor = of(other);
    TORCH_CHECK(decide(Expr::make(Op::Ne, {divisor, 0})), "symbolic division by zero");
    // C++ rounds a negative quotient in its own way.
    if (guards_->has_data && op != Op::TrueDiv &&
        !(decide(guards::le(0, expr_)) && decide(guards::le(0, divisor)))) {
      const c10::SymInt a = std::get<int64_t>(pin());
      const c10::SymInt b = other->guard_int(__FILE__, __LINE__);
      return wrap((op == Op::Mod ? a % b : a / b).expect_int());
    }
    return make(op, {expr_, divisor});
  }

  Expr expr_;
  SharedGuards guards_;
};

}  // namespace

c10::SymInt to_sym_int(const Expr& size, const SharedGuards& guards) {
  if (const auto constant = size.as_int()) return *constant;
  return c10::SymInt(SymNode(c10::make_intrusive<SymbolicNumber>(size, guards)));
}

void want_plain(c10::SymNodeImpl& node, const std::string& source) {
  if (const auto* ours = dynamic_cast<SymbolicNumber*>(&node))
    ours->want_plain(ours->expr(), source);
}

PlainArgument::PlainArgument(c10::SymNodeImpl& number, std::string name)
    : guards_(dynamic_cast<SymbolicNumber&>(number).guards()),
      expr_(dynamic_cast<SymbolicNumber&>(number).expr()) {
  guards_->plain_argument.emplace(std::move(name), expr_);
}

PlainArgument::~PlainArgument() {
  if (std::exchange(guards_->plain_argument, {})) guards_->pin(expr_);
}

std::optional<guards::Number> peek(c10::SymNodeImpl& node) {
  const auto* ours = dynamic_cast<SymbolicNumber*>(&node);
  return ours == nullptr ? std::nullopt : std::optional(ours->value());
}

std::optional<Expr> expression_of(c10::SymNodeImpl& node) {
  if (const auto* ours = dynamic_cast<SymbolicNumber*>(&node)) return ours->expr();
  if (const auto constant = node.constant_int()) return Expr(*constant);
  if (const auto constant = node.constant_bool()) return Expr::constant(*constant);
  return std::nullopt;
}

}  // namespace polytrace::trace
