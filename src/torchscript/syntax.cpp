#include "torchscript/syntax.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>

namespace polytrace::torchscript {
namespace {

using guards::Expr;
using guards::Op;

// Python's keywords, and the names that a saved file's own code needs.
constexpr std::string_view kReserved =
    " and as assert break class continue def del elif else except for from global if import in is "
    "lambda not or pass raise return try while with None True False Ellipsis NoneType self torch "
    "ops annotate aten prim inf nan CONSTANTS RuntimeError _result _weights ";

std::string infix(std::span<const std::string> operands, const std::string& sign) {
  return "(" + joined(operands, " " + sign + " ") + ")";
}

std::string folded(const std::string& function, std::span<const std::string> operands) {
  if (operands.size() == 1) return operands[0];
  return function + "(" + folded(function, operands.first(operands.size() - 1)) + ", " +
         operands.back() + ")";
}

// TorchScript's own `%` and `//` round floats differently from Python's.
std::string float_remainder(const std::string& a, const std::string& b) {
  const std::string rest = "torch.fmod(" + a + ", " + b + ")";
  return "(" + rest + " + (" + b + " if " + rest + " * " + b + " < 0.0 else 0.0))";
}

}  // namespace

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') literal += '\\';
    if (c >= ' ' && c <= '~') {
      literal += c;
    } else {
      literal += c == '\n' ? "\\n" : "?";  // TorchScript's literals hold only ASCII
    }
  }
  return literal + '"';
}

std::string spelled(guards::Number number) {
  if (const bool* flag = std::get_if<bool>(&number)) return *flag ? "True" : "False";
  if (const int64_t* whole = std::get_if<int64_t>(&number)) return std::to_string(*whole);
  const double value = std::get<double>(number);
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  if (!std::isfinite(value)) return "float(" + string_literal(text) + ")";
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string spelled(const Expr& expr, std::span<const std::string> symbols) {
  if (const auto constant = expr.as_constant()) return "(" + spelled(*constant) + ")";
  const auto is_float = [](const Expr& part) { return part.type() == guards::Type::Float; };
  const bool in_floats = expr.op() == Op::TrueDiv || expr.op() == Op::Pow ||
                         std::ranges::any_of(expr.operands(), is_float);
  std::vector<std::string> parts;
  for (const Expr& operand : expr.operands()) {
    const std::string part = spelled(operand, symbols);
    parts.push_back(in_floats && !is_float(operand) ? "float(" + part + ")" : part);
  }
  switch (expr.op()) {
    case Op::Constant:
    case Op::Symbol:
      break;
    case Op::Add:
      return infix(parts, "+");
    case Op::Mul:
      return infix(parts, "*");
    case Op::FloorDiv:
      if (!in_floats) return infix(parts, "//");
      return "torch.round((" + parts[0] + " - " + float_remainder(parts[0], parts[1]) + ") / " +
             parts[1] + ")";
    case Op::Mod:
      return in_floats ? float_remainder(parts[0], parts[1]) : infix(parts, "%");
    case Op::Min:
      return folded("min", parts);
    case Op::Max:
      return folded("max", parts);
    case Op::TrueDiv:
      return infix(parts, "/");
    case Op::Pow:
      return (is_float(expr) ? "" : "int") + infix(parts, "**");
    case Op::ToFloat:
      return "float(" + parts[0] + ")";
    case Op::Floor:
      return "torch.floor(" + parts[0] + ")";
    case Op::Ceil:
      return "torch.ceil(" + parts[0] + ")";
    case Op::Eq:
      return infix(parts, "==");
    case Op::Ne:
      return infix(parts, "!=");
    case Op::Lt:
      return infix(parts, "<");
    case Op::Le:
      return infix(parts, "<=");
    case Op::And:
      return infix(parts, "and");
    case Op::Or:
      return infix(parts, "or");
    case Op::Not:
      return "(not " + parts[0] + ")";
  }
  return symbols[expr.symbol_index()];
}

std::vector<std::string> identifiers(std::span<const std::string> paths) {
  std::vector<std::string> names;
  for (const std::string& path : paths) {
    std::string name = path.substr(path.rfind('.') + 1);
    std::erase(name, ']');
    std::ranges::replace_if(
        name, [](unsigned char c) { return c > '~' || std::isalnum(c) == 0; }, '_');
    if (name.empty() || std::isdigit(name[0]) != 0) name.insert(0, "input_");
    while (kReserved.find(" " + name + " ") != std::string_view::npos ||
           std::ranges::count(names, name) != 0) {
      name += '_';
    }
    names.push_back(std::move(name));
  }
  return names;
}

}  // namespace polytrace::torchscript
