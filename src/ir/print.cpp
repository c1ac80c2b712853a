#include "ir/print.h"

#include <sstream>

namespace polytrace::ir {
namespace {

class Printer {
 public:
  Printer(const Program& program, std::string_view indent)
      : program_(program), indent_(indent), names_(program.values.size()) {}

  std::string print() && {
    std::vector<std::string> inputs;
    inputs.reserve(program_.input_count);
    for (ValueId id = 0; id < static_cast<ValueId>(program_.input_count); ++id)
      inputs.push_back(definition(id));
    out_ << indent_ << "take " << c10::Join(", ", inputs) << "\n";
    for (const Node& node : program_.nodes) print(node);
    std::vector<std::string> outputs;
    outputs.reserve(program_.outputs.size());
    for (const Argument& output : program_.outputs) outputs.push_back(text_of(output));
    out_ << indent_ << "return " << c10::Join(", ", outputs) << "\n";
    return out_.str();
  }

 private:
  std::string name(ValueId id) {
    if (id == kNoValue) return "None";
    if (names_[id].empty()) {
      const bool is_weight = program_.values[id].origin == Value::Origin::State;
      names_[id] = is_weight ? c10::str("w", weights_++) : c10::str("v", others_++);
    }
    return names_[id];
  }

  std::string definition(ValueId id) {
    if (id == kNoValue || !names_[id].empty()) return name(id);
    const Value& value = program_.values[id];
    return c10::str(name(id), ": ", c10::getDtypeNames(value.dtype).first,
                    c10::IntArrayRef(value.sizes), value.restores_layout ? "!" : "");
  }

  std::string text_of(const Argument& argument) {
    if (argument.kind == Argument::Kind::Value) return name(argument.value());
    if (argument.kind == Argument::Kind::Literal) return "literal";
    if (argument.kind == Argument::Kind::Generator || argument.constant.isGenerator())
      return "generator";
    if (argument.is_none()) return "None";
    if (is_wrapped_number(argument.constant))
      return c10::str(c10::IValue(argument.constant.toTensor().item()));
    if (argument.kind == Argument::Kind::Constant) return c10::str(argument.constant);
    std::vector<std::string> items;
    for (const ValueId id : argument.values) items.push_back(name(id));
    return "[" + c10::Join(", ", items) + "]";
  }

  void print(const Node& node) {
    std::vector<std::string> arguments;
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      const c10::Argument& formal = node.op.schema().arguments()[i];
      const Argument& argument = node.arguments[i];
      const auto& preset = formal.default_value();
      const std::string text = text_of(argument);
      if (preset && text == text_of(Argument::of_constant(*preset))) continue;
      arguments.push_back(preset ? formal.name() + "=" + text : text);
    }
    std::vector<std::string> results;
    for_each_value(node.results, [&](ValueId id) { results.push_back(definition(id)); });

    std::string op = name_of(node.op);
    if (op.starts_with("aten::")) op.erase(0, op.find_last_of(':') + 1);
    if (node.kernel != nullptr) op += c10::str("@", node.kernel->backend);
    out_ << indent_ << c10::Join(", ", results) << (results.empty() ? "" : " = ") << op << "("
         << c10::Join(", ", arguments) << ")";
    if (node.value_guard && results.empty()) out_ << " must be " << node.results[0].constant;
    if (node.value_guard && !results.empty()) out_ << " must have these sizes";
    if (node.error) out_ << " must raise";
    if (node.modes != 0)
      out_ << " with " << program_.modes[node.modes].difference_from(program_.modes[0]);
    out_ << "\n";
  }

  const Program& program_;
  std::string_view indent_;
  std::vector<std::string> names_;
  int weights_ = 0;
  int others_ = 0;
  std::ostringstream out_;
};

}  // namespace

std::string to_text(const Program& program, std::string_view indent) {
  return Printer(program, indent).print();
}

}  // namespace polytrace::ir
