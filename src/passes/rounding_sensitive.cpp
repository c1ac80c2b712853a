#include "passes/rounding_sensitive.h"

#include <algorithm>
#include <array>

#include "passes/analysis.h"

namespace polytrace::passes {
namespace {

constexpr auto kSteepOrStepped = std::to_array<std::string_view>(
    {"reciprocal", "log",       "log2",         "log10",     "logit", "sqrt",      "rsqrt",
     "sign",       "sgn",       "round",        "floor",     "ceil",  "trunc",     "frac",
     "fmod",       "remainder", "floor_divide", "heaviside", "atan2", "threshold", "eq",
     "ne",         "lt",        "le",           "gt",        "ge"});

// Besides views and what PyTorch tags as pointwise.
constexpr auto kMovesElements = std::to_array<std::string_view>(
    {"to", "type_as", "contiguous", "reshape", "flatten", "cat", "stack", "repeat", "pad", "copy",
     "where", "rsub", "clamp", "upsample_nearest2d", "max_pool2d", "all_gather"});

// "div" for `aten::div` and `aten::div_`.
std::string_view bare_name(const Node& node) {
  std::string_view name = node.op.operator_name().name;
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

bool raises_to_less_than_one(const Node& node) {
  const auto exponent = ir::number_in(node.arguments[1].constant);
  return !exponent ||
         std::visit([](auto value) { return static_cast<double>(value) < 1; }, *exponent);
}

}  // namespace

std::vector<bool> find_rounding_sensitive(const Tape& tape) {
  std::vector<bool> sensitive(tape.values.size());
  const auto mark = [&](ValueId id) { sensitive[id] = true; };
  for (auto node = tape.nodes.rbegin(); node != tape.nodes.rend(); ++node) {
    const std::string_view name = bare_name(*node);
    const auto is_in = [&](const auto& names) {
      return std::ranges::find(names, name) != names.end();
    };
    bool passes_on = false;
    bool discretizes = false;
    ir::for_each_value(node->results, [&](ValueId id) {
      discretizes |= c10::isIntegralType(tape.values[id].dtype, /*includeBool=*/true);
      passes_on |= sensitive[id] && (tape.values[id].storage != id || is_in(kMovesElements) ||
                                     node->op.hasTag(at::Tag::pointwise));
    });
    if (passes_on || discretizes || is_in(kSteepOrStepped) ||
        (name == "pow" && raises_to_less_than_one(*node))) {
      ir::for_each_value(node->arguments, mark);
    } else if (name == "div" || name == "true_divide" || name == "divide") {
      ir::for_each_value(std::span(node->arguments).subspan(1), mark);
    }
  }
  return sensitive;
}

}  // namespace polytrace::passes
