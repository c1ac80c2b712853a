#include "torchscript/dispatch.h"

#include <algorithm>
#include <utility>

#include "runtime/cache.h"
#include "torchscript/layouts.h"
#include "torchscript/syntax.h"

namespace polytrace::torchscript {
namespace {

std::vector<std::string> size_names(const trace::Tape& tape, std::span<const std::string> inputs) {
  std::vector<std::string> names;
  for (size_t id = 0; id < tape.input_count; ++id) {
    for (int64_t dim = 0; dim < tape.values[id].rank(); ++dim) {
      names.push_back(c10::str(inputs[id], ".size(", dim, ")"));
    }
  }
  return names;
}

// Statements that return how many requirements a call meets, and the next, or an empty string.
std::string requirements_of(const runtime::Branch& branch, std::span<const std::string> inputs,
                            Weights& weights) {
  const trace::Tape& tape = branch.derivation->tape;
  const trace::Generalization& general = branch.derivation->general;
  std::string text;
  size_t count = 0;
  const auto require = [&](const std::string& condition, const std::string& wording) {
    text += c10::str(text.empty() ? "  if" : "  elif", " not ", condition, ":\n    broken = (",
                     count++, ", ", string_literal(wording), ")\n");
  };
  for (size_t id = 0; id < tape.input_count; ++id) {
    const ir::Value& input = tape.values[id];
    require(c10::str("v", id, ".dim() == ", input.rank()),
            c10::str(inputs[id], ".dim() == ", input.rank()));
    require(c10::str("v", id, ".dtype == ", static_cast<int>(input.dtype)),
            c10::str(inputs[id], ".dtype == torch.", c10::getDtypeNames(input.dtype).first));
    for (int64_t dim = 0; dim < input.rank(); ++dim) {
      if (general.read_strides) {
        const std::string stride = c10::str(".stride(", dim, ") == ", input.strides[dim]);
        require(c10::str("v", id, stride), inputs[id] + stride);
      }
      const std::string filled = c10::str(".size(", dim, ") >= 1");
      if (input.sizes[dim] != 0) require(c10::str("v", id, filled), inputs[id] + filled);
    }
  }
  const std::vector<std::string> sources = size_sources(tape);
  const std::vector<std::string> names = size_names(tape, inputs);
  for (const guards::Guard& guard : general.guards) {
    require(spelled(guard.condition, sources), guards::to_string(guard, names));
  }
  for (const trace::LayoutRead& read : required_layouts(general)) {
    if (std::cmp_greater_equal(read.value, tape.input_count)) continue;
    require(layout_condition(read, c10::str("v", read.value)),
            layout_wording(read, inputs[read.value]) + ", since the model branches on layouts");
  }
  if (branch.only_confirmed) {
    std::vector<std::string> confirmed;
    confirmed.reserve(branch.confirmed.size());
    for (const auto& sizes : branch.confirmed) {
      confirmed.push_back(string_literal(c10::str(c10::IntArrayRef(sizes))));
    }
    require(c10::str("(str(annotate(List[int], [", joined(sources), "])) in annotate(List[str], [",
                     joined(confirmed), "]))"),
            "sizes at which it was confirmed, since another call contradicted its guards");
  }
  return "  broken = (0, \"\")\n" + text + "  if broken[1] != \"\":\n    return broken\n" +
         questions_of(tape, general, count, weights) + "  return broken\n";
}

std::vector<size_t> outputs_of(const Method& method, const runtime::Derivation& derivation) {
  const auto& outputs = derivation.tape.outputs;
  std::vector<size_t> chosen;
  if (method.select) {
    chosen = method.select(derivation.recipe);
  } else {
    for (size_t i = 0; i < outputs.size(); ++i) chosen.push_back(i);
  }
  std::erase_if(chosen, [&](size_t i) { return outputs[i].value() == ir::kNoValue; });
  if (chosen.empty()) throw std::runtime_error("it returns no tensor");
  return chosen;
}

template <class Item>
size_t intern(std::vector<Item>& items, Item item) {
  const size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(std::move(item));
  return index;
}

}  // namespace

std::string dispatch_source(const Method& method, const Convention& convention,
                            const std::string& listing, Weights& weights) {
  weights.slots = method.weights;
  const std::vector<std::string> names = identifiers(method.input_names);
  std::vector<std::string> bodies;
  std::vector<std::pair<std::string, size_t>> cases;  // requirements, and the body behind them
  std::optional<size_t> result_count;
  for (const runtime::Branch& branch : method.branches) {
    const runtime::Derivation& derivation = *branch.derivation;
    const std::vector<size_t> outputs = outputs_of(method, derivation);
    if (result_count.value_or(outputs.size()) != outputs.size()) {
      throw std::runtime_error("the number of tensors that it returns depends on the sizes");
    }
    if (derivation.recipe.structure != method.branches[0].derivation->recipe.structure) {
      throw std::runtime_error("how its result is put together depends on the sizes");
    }
    result_count = outputs.size();
    const size_t body =
        intern(bodies, body_of(derivation.tape, derivation.general, outputs, weights));
    intern(cases, {requirements_of(branch, names, weights), body});
  }

  std::vector<std::string> variables;
  std::vector<std::string> described;
  std::string sizes;
  for (const std::string& name : names) {
    variables.push_back(c10::str("v", variables.size()));
    described.push_back(name + "={}");
    sizes += (sizes.empty() ? "" : ", ") + variables.back() + ".size()";
  }
  const auto define = [&](const std::string& name, std::span<const std::string> parameters) {
    return c10::str("def ", name, "(", convention.parameter, parameters.empty() ? "" : ", ",
                    joined(parameters), "):\n");
  };
  const auto call = [&](const std::string& name, std::span<const std::string> arguments) {
    return c10::str(convention.prefix, name, "(", convention.passed, joined(arguments), ")");
  };
  const auto helper = [&](const char* role, const auto& number) {
    return c10::str("_", method.name, "_", role, number);
  };

  std::string source;
  for (size_t i = 0; i < bodies.size(); ++i) {
    source += define(helper("graph", i), variables) + bodies[i];
  }
  // The first case replaces the listing, which the compiler cannot know, so it is saved.
  std::string refusal = c10::str(define(helper("refusal", ""), variables), "  nearest = (-1, ",
                                 string_literal(listing), ")\n");
  // TorchScript prints each frame of an error twice, so the method raises it itself.
  std::string choice = define(method.name, names);
  for (size_t i = 0; i < cases.size(); ++i) {
    source += define(helper("guards", i), variables) + cases[i].first;
    choice += c10::str(
        i == 0 ? "  if " : "  elif ", call(helper("guards", i), names),
        "[1] == \"\":\n    _result = ", call(helper("graph", cases[i].second), names), "\n");
    refusal += c10::str("  broken = ", call(helper("guards", i), variables),
                        "\n  if broken[0] > nearest[0]:\n    nearest = broken\n");
  }
  refusal += c10::str("  return ", string_literal(method.model + " has no specialization for "),
                      " + ", string_literal(joined(described) + ": the nearest one needs "),
                      ".format(", sizes, ") + nearest[1]\n");
  return c10::str(source, refusal, choice, "  else:\n    raise RuntimeError(",
                  call(helper("refusal", ""), names), ")\n  return _result\n");
}

}  // namespace polytrace::torchscript
