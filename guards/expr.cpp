#include "guards/expr.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "guards/arithmetic.h"
#include "guards/normal_form.h"

namespace polytrace::guards {
namespace {

uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ value) * 0x9e3779b97f4a7c15 + std::rotl(seed, 23);
  bits = (bits ^ (bits >> 31)) * 0xbf58476d1ce4e5b9;
  return bits ^ (bits >> 29);
}

uint64_t hash_head(Op op, Type type, int64_t value) {
  return mix(mix(static_cast<uint64_t>(op) + 1, static_cast<uint64_t>(type) << 8), value);
}

}  // namespace

// A leaf keeps its payload in Expr::value_: a symbol's index, or the bits of a constant.
struct Expr::Node {
  Op op;
  Type type;
  uint64_t hash;
  int last_symbol = -1;
  size_t nodes = 1;
  size_t depth = 1;
  std::vector<Expr> operands;
};

Expr Expr::constant(Number value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return *whole;
  const auto* real = std::get_if<double>(&value);
  const Type type = real != nullptr ? Type::Float : Type::Bool;
  Expr leaf(real != nullptr ? std::bit_cast<int64_t>(*real) : int64_t{std::get<bool>(value)});
  leaf.node_ =
      std::make_shared<Node>(Node{Op::Constant, type, hash_head(Op::Constant, type, leaf.value_)});
  return leaf;
}

Expr Expr::symbol(int index) {
  if (index < 0) throw std::invalid_argument("a symbol's index is negative");
  Expr leaf(index);
  leaf.node_ = std::make_shared<Node>(
      Node{Op::Symbol, Type::Int, hash_head(Op::Symbol, Type::Int, index), index});
  return leaf;
}

Expr assemble(Op op, Type type, std::vector<Expr> operands) {
  Expr::Node node{op, type, hash_head(op, type, 0)};
  for (const Expr& operand : operands) {
    node.hash = mix(node.hash, operand.hash());
    node.last_symbol = std::max(node.last_symbol, operand.last_symbol());
    node.nodes += operand.node_ ? operand.node_->nodes : 1;
    node.depth = std::max(node.depth, 1 + (operand.node_ ? operand.node_->depth : 1));
  }
  if (node.nodes > kMaxNodes) throw std::length_error("a size expression is too large");
  if (node.depth > kMaxDepth) throw std::length_error("a size expression is nested too deeply");
  node.operands = std::move(operands);
  Expr expr;
  expr.node_ = std::make_shared<Expr::Node>(std::move(node));
  return expr;
}

Op Expr::op() const { return node_ ? node_->op : Op::Constant; }
Type Expr::type() const { return node_ ? node_->type : Type::Int; }
int Expr::last_symbol() const { return node_ ? node_->last_symbol : -1; }

std::span<const Expr> Expr::operands() const {
  return node_ ? node_->operands : std::span<const Expr>();
}

std::optional<Number> Expr::as_constant() const {
  if (!node_) return value_;
  if (node_->op != Op::Constant) return std::nullopt;
  return node_->type == Type::Float ? Number(std::bit_cast<double>(value_)) : Number(value_ != 0);
}

std::optional<int64_t> Expr::as_int() const { return node_ ? std::nullopt : std::optional(value_); }

int Expr::symbol_index() const {
  if (op() != Op::Symbol) throw std::invalid_argument("the expression is not a symbol");
  return node_->last_symbol;
}

uint64_t Expr::hash() const {
  return node_ ? node_->hash : hash_head(Op::Constant, Type::Int, value_);
}

bool Expr::operator==(const Expr& other) const {
  if (value_ != other.value_) return false;
  if (node_ == other.node_) return true;
  return node_ && other.node_ && node_->hash == other.node_->hash && node_->op == other.node_->op &&
         node_->type == other.node_->type && node_->operands == other.node_->operands;
}

Number Expr::evaluate(std::span<const int64_t> sizes) const {
  if (const auto value = as_constant()) return *value;
  const Op op = node_->op;
  if (op == Op::Symbol) {
    if (value_ >= std::ssize(sizes)) throw std::domain_error("a symbol has no size");
    return sizes[value_];
  }
  Number result = node_->operands[0].evaluate(sizes);
  if (node_->operands.size() == 1) return compute(op, result);
  for (const Expr& operand : operands().subspan(1)) {
    result = compute(op, result, operand.evaluate(sizes));
  }
  return result;
}

std::strong_ordering order(const Expr& a, const Expr& b) {
  if (a == b) return std::strong_ordering::equal;
  const auto head = [](const Expr& e) {
    return std::tuple(e.last_symbol(), e.op(), e.type(), e.as_int());
  };
  if (const auto by_head = head(a) <=> head(b); std::is_neq(by_head)) return by_head;
  if (a.operands().empty()) return a.hash() <=> b.hash();
  return std::lexicographical_compare_three_way(a.operands().begin(), a.operands().end(),
                                                b.operands().begin(), b.operands().end(), order);
}

Expr transform(const Expr& expr, const std::function<Expr(const Expr&)>& rewrite) {
  if (expr.op() == Op::Constant) return expr;
  std::vector<Expr> operands;
  operands.reserve(expr.operands().size());
  for (const Expr& operand : expr.operands()) operands.push_back(transform(operand, rewrite));
  if (std::ranges::equal(operands, expr.operands())) return rewrite(expr);
  Expr rebuilt = Expr::make(expr.op(), std::move(operands));
  if (rebuilt.type() != expr.type()) throw std::domain_error("an integer power became a float");
  // A node that dissolved into another kind was made of operands that are rewritten already.
  return rebuilt.operands().empty() ? rebuilt : rewrite(rebuilt);
}

const Expr* find_node(const Expr& expr, const std::function<bool(const Expr&)>& test) {
  for (const Expr& operand : expr.operands()) {
    if (const Expr* found = find_node(operand, test)) return found;
  }
  return test(expr) ? &expr : nullptr;
}

}  // namespace polytrace::guards
