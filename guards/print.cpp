// Expressions as Python source.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "guards/normal_form.h"
#include "guards/polynomial.h"

namespace polytrace::guards {
namespace {

// Python's precedence, loosest first.
enum class Level : uint8_t { Or, And, Not, Comparison, Sum, Product, Sign, Power, Atom };

struct Text {
  std::string text;
  Level level = Level::Atom;

  std::string at(Level wanted) const { return level < wanted ? "(" + text + ")" : text; }
};

Level tighter(Level level) { return static_cast<Level>(static_cast<int>(level) + 1); }

Text infix(const Text& left, const std::string& sign, const Text& right, Level level) {
  return {left.at(level) + " " + sign + " " + right.at(tighter(level)), level};
}

Text literal(Number number) {
  if (const auto* truth = std::get_if<bool>(&number)) return {*truth ? "True" : "False"};
  std::string text;
  if (const auto* real = std::get_if<double>(&number)) {
    std::array<char, 32> digits{};
    text.assign(digits.data(), std::to_chars(digits.begin(), digits.end(), *real).ptr);
    if (!std::isfinite(*real)) return {"float('" + text + "')"};
    if (text.find_first_of(".e") == std::string::npos) text += ".0";
  } else {
    text = std::to_string(std::get<int64_t>(number));
  }
  return {text, text[0] == '-' ? Level::Sign : Level::Atom};
}

// Moves the negative terms out of `sum` and returns them with their signs flipped.
Polynomial take_negative_terms(Polynomial& sum) {
  const auto flips = [](const Term& term) {
    return term.coefficient < 0 && term.coefficient != std::numeric_limits<int64_t>::min();
  };
  Polynomial negative;
  std::ranges::copy_if(sum.terms, std::back_inserter(negative.terms), flips);
  std::erase_if(sum.terms, flips);
  negative.scale(-1);
  return negative;
}

class Printer {
 public:
  explicit Printer(std::span<const std::string> names) : names_(names) {}

  Text print(const Expr& expr) const {
    if (const auto constant = expr.as_constant()) return literal(*constant);
    const auto operands = expr.operands();
    const bool is_int = expr.type() == Type::Int;
    switch (expr.op()) {
      case Op::Symbol:
        return symbol(expr.symbol_index());
      case Op::Add:
        return is_int ? sum(Polynomial(expr)) : float_sum(expr);
      case Op::Mul:
        return is_int ? sum(Polynomial(expr)) : float_product(expr);
      case Op::FloorDiv:
        return arithmetic(expr, "//", Level::Product);
      case Op::Mod:
        return arithmetic(expr, "%", Level::Product);
      case Op::TrueDiv:
        return arithmetic(expr, "/", Level::Product);
      case Op::Pow:
        return {promoted(expr, 0).at(Level::Atom) + " ** " + promoted(expr, 1).at(Level::Sign),
                Level::Power};
      case Op::Min:
        return call("min", operands);
      case Op::Max:
        return call("max", operands);
      case Op::ToFloat:
        return call("float", operands);
      case Op::Floor:
        return call("floor", operands);
      case Op::Ceil:
        return call("ceil", operands);
      case Op::And:
        return junction(operands, "and", Level::And);
      case Op::Or:
        return junction(operands, "or", Level::Or);
      case Op::Not:
        return {"not " + print(operands[0]).at(Level::Not), Level::Not};
      default:
        return comparison(expr);
    }
  }

 private:
  Text symbol(size_t index) const {
    return {index < names_.size() ? names_[index] : "s" + std::to_string(index)};
  }

  Text call(const std::string& name, std::span<const Expr> operands) const {
    std::string text = name + "(" + print(operands[0]).text;
    for (const Expr& operand : operands.subspan(1)) text += ", " + print(operand).text;
    return {text + ")"};
  }

  Text junction(std::span<const Expr> operands, const std::string& word, Level level) const {
    Text text = print(operands[0]);
    for (const Expr& operand : operands.subspan(1)) text = infix(text, word, print(operand), level);
    return text;
  }

  // Leaves out `float(...)` where the other operand makes Python convert anyway.
  Text promoted(const Expr& expr, size_t index) const {
    const Expr& operand = expr.operands()[index];
    const bool implicit =
        operand.op() == Op::ToFloat && expr.operands()[1 - index].op() != Op::ToFloat;
    return print(implicit ? operand.operands()[0] : operand);
  }

  Text arithmetic(const Expr& expr, const std::string& sign, Level level) const {
    return infix(promoted(expr, 0), sign, promoted(expr, 1), level);
  }

  static bool is_float_negation(const Expr& expr) {
    return expr.op() == Op::Mul && expr.operands()[0] == Expr::constant(-1.0);
  }

  Text float_sum(const Expr& expr) const {
    const Expr& right = expr.operands()[1];
    const auto constant = right.as_constant();
    if (constant && std::get<double>(*constant) < 0) {
      return infix(promoted(expr, 0), "-", print(-right), Level::Sum);
    }
    if (!is_float_negation(right)) return arithmetic(expr, "+", Level::Sum);
    return infix(promoted(expr, 0), "-", print(right.operands()[1]), Level::Sum);
  }

  Text float_product(const Expr& expr) const {
    if (!is_float_negation(expr)) return arithmetic(expr, "*", Level::Product);
    return {"-" + print(expr.operands()[1]).at(Level::Power), Level::Sign};
  }

  Text product(const Term& term) const {
    const bool bare = term.coefficient == 1 || term.coefficient == -1;
    Text text = bare ? print(term.atoms[0]) : literal(term.coefficient);
    if (term.coefficient == -1) text = {"-" + text.at(Level::Power), Level::Sign};
    for (const Expr& atom : std::span(term.atoms).subspan(bare ? 1 : 0)) {
      text = infix(text, "*", print(atom), Level::Product);
    }
    return text;
  }

  // What is added comes before what is subtracted: `8 - h`, not `-h + 8`.
  Text sum(Polynomial added) const {
    if (added.terms.size() == 1 && added.constant == 0) return product(added.terms[0]);
    const Polynomial subtracted = take_negative_terms(added);
    std::optional<Text> text;
    const auto append = [&](const char* sign, const Text& part) {
      text = text ? infix(*text, sign, part, Level::Sum) : part;
    };
    for (const Term& term : added.terms) append("+", product(term));
    const bool constant_leads = !text && added.constant > 0;
    if (constant_leads) append("+", literal(added.constant));
    for (const Term& term : subtracted.terms) {
      append("-", product(text ? term : Term{-term.coefficient, term.atoms}));
    }
    if (added.constant != 0 && !constant_leads) {
      const std::string digits = std::to_string(added.constant);
      const bool subtract = text && added.constant < 0;
      append(subtract ? "-" : "+", subtract ? Text{digits.substr(1)} : literal(added.constant));
    }
    return text.value_or(Text{"0"});
  }

  Text comparison(const Expr& expr) const {
    const Op op = expr.op();
    const bool mirrored = expr.operands()[0].op() == Op::Constant;
    const Expr& left = expr.operands()[mirrored ? 1 : 0];
    const Expr& right = expr.operands()[mirrored ? 0 : 1];
    const auto join = [&](const Text& a, bool strict, const Text& b) {
      const std::string ordering = std::string(mirrored ? ">" : "<") + (strict ? "" : "=");
      return infix(a, op == Op::Eq ? "==" : op == Op::Ne ? "!=" : ordering, b, Level::Comparison);
    };
    const auto limit = right.as_int();
    if (!limit || left.type() != Type::Int) return join(print(left), op == Op::Lt, print(right));

    // A remainder is tested against 0, whichever bound the guard set made of that.
    if (op == Op::Le && mirrored && *limit == 1 && constant_divisor(left, Op::Mod) > 0) {
      return infix(print(left), "!=", {"0"}, Level::Comparison);
    }

    Polynomial near(left);
    Polynomial far = take_negative_terms(near);
    far.constant = *limit;
    // `<= 63` and `< 64` say the same: take the one that a person is likelier to have written.
    const int64_t step = mirrored ? -1 : 1;
    const bool rounder = (*limit % 2 != 0 || (mirrored && *limit == 2)) && *limit > 0 &&
                         *limit < std::numeric_limits<int64_t>::max();
    const bool strict = op == Op::Le && (far.terms.empty() ? rounder : *limit == -step);
    if (strict) far.constant += step;
    return join(sum(std::move(near)), strict, sum(std::move(far)));
  }

  std::span<const std::string> names_;
};

}  // namespace

std::string to_string(const Expr& expr, std::span<const std::string> symbol_names) {
  return Printer(symbol_names).print(expr).text;
}

}  // namespace polytrace::guards
