#include "torchscript/body.h"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <map>
#include <utility>

#include "torchscript/layouts.h"
#include "torchscript/syntax.h"

namespace polytrace::torchscript {
namespace {

using ir::Argument;
using ir::kNoValue;
using ir::ValueId;
using Origin = ir::Value::Origin;

std::string variable(ValueId id) { return c10::str("v", id); }

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

// Whether the operation has a twin that takes a plain number where `node` has a wrapped one.
bool has_scalar_twin(const ir::Node& node, size_t position) {
  const c10::OperatorName& name = node.op.operator_name();
  if (position != 1 || ir::is_wrapped_number(node.arguments[0].constant)) return false;
  const std::string twin = name.overload_name == "Tensor_mode" ? "Scalar_mode" : "Scalar";
  return c10::Dispatcher::singleton().findSchema({name.name, twin}).has_value();
}

// The tensor whose device is the model's: a weight, or else an input. Scalars often stay on the
// CPU.
ValueId anchor_of(const trace::Tape& tape) {
  const auto merit = [](const ir::Value& value) {
    if (value.origin == Origin::Result) return 0;
    return 1 + static_cast<int>(value.origin == Origin::State) + (value.rank() > 0 ? 2 : 0);
  };
  const auto best = std::ranges::max_element(tape.values, {}, merit);
  return best == tape.values.end() || merit(*best) == 0 ? kNoValue : best - tape.values.begin();
}

void refuse_modes(const trace::Tape& tape) {
  for (const ir::Modes& modes : tape.modes) {
    if (std::ranges::count(modes.autocast, true) != 0) {
      throw std::runtime_error("it runs under autocast, which a TorchScript file does not keep");
    }
    if (modes.default_dtype != at::kFloat) {
      throw std::runtime_error("the default dtype is not float32, as it is where a file is loaded");
    }
  }
}

std::vector<bool> nodes_behind_questions(const trace::Tape& tape) {
  std::vector<bool> nodes(tape.nodes.size());
  std::vector<bool> storages(tape.values.size());
  const auto is_needed = [&](ValueId id) -> bool { return storages[tape.values[id].storage]; };
  const auto outlives = [&](ValueId id) {
    return tape.values[tape.values[id].storage].origin != Origin::Result;
  };
  for (size_t index = nodes.size(); index-- > 0;) {
    const ir::Node& node = tape.nodes[index];
    bool needed = node.value_guard || std::ranges::any_of(node.written, is_needed);
    ir::for_each_value(node.results, [&](ValueId id) { needed = needed || is_needed(id); });
    if (!needed) continue;
    if (node.is(ir::kEffects) || std::ranges::any_of(node.written, outlives)) {
      throw std::runtime_error("it branches on a mask that it has written to");
    }
    nodes[index] = true;
    ir::for_each_value(node.arguments,
                       [&](ValueId id) { storages[tape.values[id].storage] = true; });
  }
  return nodes;
}

class BodyWriter {
 public:
  BodyWriter(const trace::Tape& tape, const trace::Generalization& general, Weights& weights)
      : tape_(tape),
        weights_(weights),
        symbols_(size_sources(tape)),
        anchor_(anchor_of(tape)),
        is_written_(tape.values.size()) {
    for (const trace::SizeUse& use : general.size_uses) {
      size_uses_[{use.node, use.argument, use.element}] = use.expr;
    }
    for (const trace::LayoutRead& read : required_layouts(general)) {
      // The inputs' are among the guards.
      if (std::cmp_greater_equal(read.value, tape.input_count)) {
        required_layouts_.emplace(read.value, read);
      }
    }
    for (const trace::LayoutRead& read : assumed_layouts(general)) {
      assumed_layouts_.emplace(read.value, read.format);
    }
    for (const ir::Node& node : tape.nodes) {
      for (const ValueId id : node.written) is_written_[tape.values[id].storage] = true;
    }
  }

  std::string write(std::span<const size_t> outputs) && {
    for (size_t id = 0; id < tape_.input_count; ++id) restore_layout(id);
    for (; index_ < tape_.nodes.size(); ++index_) write_node(tape_.nodes[index_]);
    std::vector<std::string> results;
    for (const size_t output : outputs) results.push_back(tensor(tape_.outputs[output].value()));
    line("return " + joined(results));
    return std::move(text_);
  }

  std::string write_questions(size_t passed) && {
    const std::vector<bool> is_needed = nodes_behind_questions(tape_);
    for (size_t id = 0; id < tape_.input_count && !tape_.answers().empty(); ++id)
      restore_layout(id);
    for (; index_ < tape_.nodes.size(); ++index_) {
      const ir::Node& node = tape_.nodes[index_];
      if (is_needed[index_]) write_node(node);
      if (!node.value_guard) continue;
      const c10::IValue& answer = node.results[0].constant;
      if (answer.isNone()) {
        throw std::runtime_error("a result's size depends on a tensor's values: " +
                                 ir::name_of(node.op));
      }
      line(c10::str("if int(", call(node), ") != ", answer.toScalar().toLong(), ":"));
      line(c10::str("  return ", passed++, ", \"",
                    answer.isBool() ? "a mask for which the model's test is "
                                    : "a tensor from which the model reads ",
                    answer, "\""));
    }
    return std::move(text_);
  }

 private:
  void line(const std::string& statement) { text_ += "  " + statement + "\n"; }

  std::string tensor(ValueId id) {
    if (id == kNoValue) return "None";
    const ir::Value& value = tape_.values[id];
    return value.origin == Origin::State ? weights_.of_state(value) : variable(id);
  }

  // `contiguous()` leaves no operation when it has nothing to do, but at other sizes it may have.
  void restore_layout(ValueId id) {
    const auto assumed = assumed_layouts_.extract(id);
    if (assumed.empty()) return;
    const std::string arguments =
        c10::str("(", variable(id), ", memory_format=", static_cast<int>(assumed.mapped()), ")");
    if (!is_written_[tape_.values[id].storage]) {
      return line(variable(id) + " = torch.contiguous" + arguments);
    }
    line("if not torch.is_contiguous" + arguments + ":");
    line(
        "  raise RuntimeError(\"a tensor that the model writes in place was contiguous when it "
        "was recorded, and is not now\")");
  }

  void check_layout(ValueId id) {
    while (const auto required = required_layouts_.extract(id)) {
      const trace::LayoutRead& read = required.mapped();
      line("if not " + layout_condition(read, variable(id)) + ":");
      line("  raise RuntimeError(" +
           string_literal("the model branches on layouts, and the recorded side needs " +
                          layout_wording(read, "t") + " of a tensor t that it computes") +
           ")");
    }
  }

  // TorchScript drops an operation whose result is unused, which would shift every later draw.
  void keep_draw(const ir::Node& node) {
    ValueId drawn = node.written.empty() ? kNoValue : node.written[0];
    ir::for_each_value(node.results, [&](ValueId id) { drawn = id; });
    if (drawn == kNoValue) return;
    line("if " + tensor(drawn) + ".numel() < 0:");
    line("  raise RuntimeError(\"this test only keeps a random draw\")");
  }

  std::string device(const c10::Device& taped) {
    if (anchor_ != kNoValue) {
      const c10::Device& own = tape_.values[anchor_].device;
      if (taped == own || (!taped.has_index() && taped.type() == own.type())) {
        return tensor(anchor_) + ".device";
      }
    }
    return "torch.device(" + string_literal(taped.str()) + ")";
  }

  std::string number(guards::Number taped, size_t position, size_t element) const {
    const auto use = size_uses_.find({index_, position, element});
    if (use == size_uses_.end()) return spelled(taped);
    const std::string source = spelled(use->second, symbols_);
    return std::holds_alternative<double>(taped) ? "float(" + source + ")" : source;
  }

  std::string constant(const c10::IValue& value, size_t position, size_t element = 0) {
    if (const auto taped = ir::number_in(value)) return number(*taped, position, element);
    if (value.isComplexDouble() || ir::is_wrapped_number(value)) {
      const auto z =
          (value.isTensor() ? value.toTensor().item() : value.toScalar()).toComplexDouble();
      return "complex(" + spelled(guards::Number(z.real())) + ", " +
             spelled(guards::Number(z.imag())) + ")";
    }
    if (value.isString()) return string_literal(value.toStringRef());
    if (value.isDevice()) return device(value.toDevice());
    if (!value.isList()) return "None";
    std::vector<std::string> items;
    for (const c10::IValue& item : value.toListRef()) {
      items.push_back(constant(item, position, items.size()));
    }
    return "[" + joined(items) + "]";
  }

  std::string wrapped_number(const ir::Node& node, size_t position) {
    const c10::IValue& value = node.arguments[position].constant;
    std::string source = constant(value, position);
    c10::ScalarType dtype = value.toTensor().scalar_type();
    const ValueId first = node.arguments[0].value();
    const ValueId result = node.results.empty() ? kNoValue : node.results[0].value();
    const bool computes = result != kNoValue && tape_.values[result].dtype != at::kBool;
    // TorchScript deletes `* 1` and `+ 0`, even where they change the type.
    const bool promotes =
        computes && first != kNoValue && tape_.values[first].dtype != tape_.values[result].dtype;
    if (dtype == at::kBool) {
      source = "int(" + source + ")";
    } else if (!promotes && has_scalar_twin(node, position)) {
      return source;
    } else if (computes) {
      dtype = tape_.values[result].dtype;
    }
    return c10::str("torch.scalar_tensor(", source, ", dtype=", static_cast<int>(dtype), ")");
  }

  // TorchScript takes no bool for a Scalar, so it gets an int and the result is cast back.
  static bool is_bool_scalar(const ir::Node& node, size_t position) {
    return node.arguments[position].constant.isBool() &&
           without_optional(node.op.schema().arguments()[position].type())->kind() ==
               c10::TypeKind::NumberType;
  }

  std::string argument(const ir::Node& node, size_t position) {
    const Argument& taped = node.arguments[position];
    const c10::TypePtr type = without_optional(node.op.schema().arguments()[position].type());
    if (taped.kind == Argument::Kind::Generator || taped.constant.isGenerator()) {
      throw std::runtime_error("it draws from a torch.Generator, which a file cannot hold");
    }
    if (taped.kind == Argument::Kind::Value) return tensor(taped.value());
    if (ir::is_wrapped_number(taped.constant)) return wrapped_number(node, position);
    if (is_bool_scalar(node, position)) return "int(" + constant(taped.constant, position) + ")";
    if (type->kind() == c10::TypeKind::DeviceObjType && taped.constant.isNone() &&
        std::ranges::all_of(node.arguments, [](const Argument& a) { return a.values.empty(); })) {
      return device(at::kCPU);
    }
    std::string source;
    if (taped.kind == Argument::Kind::Constant) {
      source = constant(taped.constant, position);
    } else {
      std::vector<std::string> items;
      for (const ValueId id : taped.values) items.push_back(tensor(id));
      source = "[" + joined(items) + "]";
    }
    const bool needs_type = source == "[]" || taped.kind == Argument::Kind::OptionalValueList;
    return needs_type ? "annotate(" + type->annotation_str() + ", " + source + ")" : source;
  }

  std::string call(const ir::Node& node) {
    if (!node.arguments.empty() && node.arguments[0].kind == Argument::Kind::Literal) {
      return "torch.clone(" + weights_.of_literal(node.arguments[0].constant.toTensor()) + ")";
    }
    if (const auto& name = node.op.operator_name();
        name.name.starts_with("aten::view") && name.overload_name == "dtype") {
      throw std::runtime_error("it views a tensor as another type, which TorchScript cannot say");
    }
    std::vector<std::string> arguments;
    for (const c10::Argument& formal : node.op.schema().arguments()) {
      const std::string source = argument(node, arguments.size());
      arguments.push_back(formal.kwarg_only() ? formal.name() + "=" + source : source);
    }
    std::string name = node.op.operator_name().name;
    name.replace(name.find("::"), 2, ".");
    return "ops_" + name + "(" + joined(arguments) + ")";
  }

  std::string target(ValueId id) const {
    return id == kNoValue || tape_.values[id].origin == Origin::State ? "_" : variable(id);
  }

  void write_node(const ir::Node& node) {
    const auto is_constant = [](const Argument& a) { return a.kind == Argument::Kind::Constant; };
    // What raised, or only answered a question, has had its say in the guards.
    if (node.error || (!node.has_effect() && std::ranges::all_of(node.results, is_constant)))
      return;
    std::vector<std::string> targets;
    for (const Argument& result : node.results) {
      std::string list;
      for (const ValueId id : result.values) list += target(id) + ",";
      const bool is_list = result.kind != Argument::Kind::Value && !list.empty();
      targets.push_back(is_list ? "(" + list + ")" : target(result.value()));
    }
    line((targets.empty() ? "" : joined(targets) + " = ") + call(node));

    bool took_bool = false;
    for (size_t i = 0; i < node.arguments.size(); ++i) took_bool |= is_bool_scalar(node, i);
    ir::for_each_value(node.results, [&](ValueId id) {
      if (tape_.values[id].origin == Origin::State) return;
      if (took_bool) {
        line(c10::str(variable(id), " = torch.to(", variable(id), ", ",
                      static_cast<int>(tape_.values[id].dtype), ")"));
      }
      restore_layout(id);
      check_layout(id);
    });
    if (node.is(ir::kDraws | ir::kBarrier)) keep_draw(node);
  }

  const trace::Tape& tape_;
  Weights& weights_;
  std::vector<std::string> symbols_;
  ValueId anchor_;
  std::vector<bool> is_written_;  // for each storage
  std::map<std::array<size_t, 3>, guards::Expr> size_uses_;
  std::map<ValueId, c10::MemoryFormat> assumed_layouts_;
  std::multimap<ValueId, trace::LayoutRead> required_layouts_;
  size_t index_ = 0;  // of the node being written
  std::string text_;
};

}  // namespace

Weights::Weights(std::string before, std::string after)
    : before_(std::move(before)), after_(std::move(after)) {}

std::string Weights::source_of(size_t index) const { return c10::str(before_, index, after_); }

std::string Weights::of_state(const ir::Value& weight) {
  const at::Tensor& tensor = weight.state.defined() ? weight.state : slots[weight.slot];
  const auto is_it = [&](const at::Tensor& held) { return ir::same_view(held, tensor); };
  const size_t index = std::ranges::find_if(tensors_, is_it) - tensors_.begin();
  if (index == tensors_.size()) tensors_.push_back(tensor);
  return source_of(index);
}

std::string Weights::of_literal(const at::Tensor& tensor) {
  for (const size_t index : literals_) {
    if (ir::same_constant(tensors_[index], tensor)) return source_of(index);
  }
  literals_.push_back(tensors_.size());
  tensors_.push_back(tensor);
  return source_of(literals_.back());
}

std::vector<std::string> size_sources(const trace::Tape& tape) {
  std::vector<std::string> sources;
  for (size_t id = 0; id < tape.input_count; ++id) {
    for (int64_t dim = 0; dim < tape.values[id].rank(); ++dim) {
      sources.push_back(c10::str(variable(id), ".size(", dim, ")"));
    }
  }
  return sources;
}

std::string questions_of(const trace::Tape& tape, const trace::Generalization& general,
                         size_t passed, Weights& weights) {
  return BodyWriter(tape, general, weights).write_questions(passed);
}

std::string body_of(const trace::Tape& tape, const trace::Generalization& general,
                    std::span<const size_t> outputs, Weights& weights) {
  refuse_modes(tape);
  return BodyWriter(tape, general, weights).write(outputs);
}

}  // namespace polytrace::torchscript
