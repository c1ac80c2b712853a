#include "ir/program.h"

#include <c10/core/Contiguity.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace polytrace::ir {
namespace {

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.device() != b.device() || a.sizes() != b.sizes()) return false;
  if (a.numel() == 0 || a.is_meta()) return true;
  const at::Tensor left = a.cpu().contiguous();
  const at::Tensor right = b.cpu().contiguous();
  return std::memcmp(left.const_data_ptr(), right.const_data_ptr(), left.nbytes()) == 0;
}

bool same_arguments(std::span<const Argument> a, std::span<const Argument> b) {
  return std::ranges::equal(a, b, [](const Argument& x, const Argument& y) {
    return x.kind == y.kind && x.values == y.values && same_constant(x.constant, y.constant);
  });
}

}  // namespace

std::vector<int64_t> Inputs::sizes() const {
  std::vector<int64_t> all;
  for (const at::Tensor& tensor : tensors) {
    all.insert(all.end(), tensor.sizes().begin(), tensor.sizes().end());
  }
  return all;
}

Metadata Metadata::of(const at::Tensor& tensor) {
  return {c10::DimVector(tensor.sizes()),
          c10::DimVector(tensor.strides()),
          tensor.scalar_type(),
          tensor.device(),
          tensor.key_set(),
          tensor.requires_grad()};
}

bool Metadata::describes(const at::Tensor& tensor) const {
  return keys == tensor.key_set() && dtype == tensor.scalar_type() && device == tensor.device() &&
         tensor.sizes().equals(sizes) && tensor.strides().equals(strides) &&
         requires_grad == tensor.requires_grad();
}

bool Metadata::is_dense() const {
  return element_count() == 0 || c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides);
}

bool Metadata::is_lazy() const {
  return keys.has_any(c10::DispatchKeySet{c10::DispatchKey::Negative, c10::DispatchKey::Conjugate,
                                          c10::DispatchKey::ZeroTensor});
}

Argument Argument::of(const c10::IValue& given,
                      c10::function_ref<ValueId(const at::Tensor&)> value_of) {
  if (!holds_tensors(given)) return of_constant(given.isList() ? given.toList().copy() : given);
  if (given.isTensor()) return of_value(value_of(given.toTensor()));
  Argument list{given.isTensorList() ? Kind::ValueList : Kind::OptionalValueList};
  for (const at::Tensor& tensor : tensors_in(given))
    list.values.push_back(tensor.defined() ? value_of(tensor) : kNoValue);
  return list;
}

bool Argument::is_none() const {
  return kind == Kind::Constant &&
         (constant.isNone() || (constant.isTensor() && !constant.toTensor().defined()));
}

std::optional<double> Argument::number() const {
  const auto held = kind == Kind::Constant ? number_in(constant) : std::nullopt;
  if (!held) return std::nullopt;
  return std::visit([](auto plain) { return static_cast<double>(plain); }, *held);
}

const Argument* Node::find(std::string_view name) const {
  const auto& formals = op.schema().arguments();
  const auto formal = std::ranges::find(formals, name, &c10::Argument::name);
  return formal == formals.end() ? nullptr : &arguments[formal - formals.begin()];
}

size_t Node::index_of(std::string_view name) const {
  const Argument* argument = find(name);
  TORCH_INTERNAL_ASSERT(argument != nullptr, name_of(op), " takes no ", name);
  return argument - arguments.data();
}

ValueId Program::add_value(Metadata metadata) {
  const auto id = static_cast<ValueId>(values.size());
  values.push_back({std::move(metadata), Value::Origin::Result, id, {}});
  return id;
}

uint16_t Program::index_of(const Modes& wanted) {
  const auto index = std::ranges::find(modes, wanted) - modes.begin();
  if (index == std::ssize(modes)) modes.push_back(wanted);
  return static_cast<uint16_t>(index);
}

bool Program::has(Traits any) const {
  return std::ranges::any_of(nodes, [&](const Node& node) { return node.is(any); });
}

std::string Program::answers() const {
  std::string all;
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    if (!node.value_guard) continue;
    // A list of values is guarded by comparing with a literal, which is made just before.
    for (const Argument& earlier : nodes[index - (index > 0 ? 1 : 0)].arguments) {
      if (earlier.kind != Argument::Kind::Literal) continue;
      const at::Tensor values = earlier.constant.toTensor().cpu().contiguous();
      all.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    }
    for (const Argument& result : node.results) all += c10::str(result.constant, ";");
    for_each_value(node.results,
                   [&](ValueId id) { all += c10::str(c10::IntArrayRef(values[id].sizes)); });
  }
  return all;
}

void Program::let_go_of_weights() {
  for (Value& value : values) {
    if (value.slot != kNoSlot) value.state.reset();
  }
}

bool is_wrapped_number(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

bool holds_tensors(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().defined() && !is_wrapped_number(value);
  return value.isTensorList() || value.isOptionalTensorList();
}

bool is_plain_constant(const c10::IValue& value) {
  if (value.isList()) return std::ranges::all_of(value.toListRef(), is_plain_constant);
  return value.isNone() || value.isInt() || value.isDouble() || value.isBool() ||
         value.isComplexDouble() || value.isString() || value.isDevice();
}

std::optional<guards::Number> number_in(const c10::IValue& value) {
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isBool()) return value.toBool();
  if (!is_wrapped_number(value)) return std::nullopt;
  const at::Tensor& tensor = value.toTensor();
  if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
  if (tensor.scalar_type() == at::kBool) return *tensor.const_data_ptr<bool>();
  return std::nullopt;
}

bool same_constant(const c10::IValue& a, const c10::IValue& b) {
  if (a.isTensor() && b.isTensor()) {
    const at::Tensor& x = a.toTensor();
    const at::Tensor& y = b.toTensor();
    return x.is_same(y) || (x.defined() && y.defined() && same_bytes(x, y));
  }
  if (a.isList() && b.isList()) {
    return std::ranges::equal(a.toListRef(), b.toListRef(), same_constant);
  }
  if (a.isDouble() && b.isDouble()) {
    return std::bit_cast<uint64_t>(a.toDouble()) == std::bit_cast<uint64_t>(b.toDouble());
  }
  if (a.isGenerator() && b.isGenerator()) return a.toGenerator() == b.toGenerator();
  if (a.isTensor() || b.isTensor()) return false;
  return a.isDouble() == b.isDouble() && a.isBool() == b.isBool() && a == b;
}

bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_same(b) ||
         (a.defined() && b.defined() && a.has_storage() && b.has_storage() && a.is_alias_of(b) &&
          a.storage_offset() == b.storage_offset() && Metadata::of(a).describes(b));
}

at::Tensor span_of(const at::Tensor& tensor) {
  int64_t length = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    length += (tensor.size(dim) - 1) * tensor.stride(dim);
  return tensor.as_strided({tensor.numel() == 0 ? 0 : length}, {1});
}

const char* unsupported_kind(const at::Tensor& tensor) {
  const c10::DispatchKeySet keys = tensor.key_set();
  if (keys.has(c10::DispatchKey::Python)) return "a subclass with its own dispatch";
  if (tensor.is_nested()) return "a nested tensor";
  if (tensor.is_quantized()) return "a quantized tensor";
  if (tensor.layout() != at::kStrided) return "a tensor that is not strided";
  if (!tensor.has_storage() || keys.has(c10::DispatchKey::Functionalize)) {
    return "a tensor that belongs to a transform";
  }
  if (tensor._fw_grad(0).defined()) return "a tensor with a forward gradient";
  if (std::ranges::find(kDeviceTypes, tensor.device().type()) == kDeviceTypes.end()) {
    return "a tensor on a device other than cpu, cuda, xpu or mps";
  }
  return nullptr;
}

std::string name_of(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  return name.overload_name.empty() ? name.name : name.name + "." + name.overload_name;
}

c10::OperatorHandle find_operator(std::string_view name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const std::string base =
      c10::str(name.find("::") == name.npos ? "aten::" : "", name.substr(0, dot));
  const std::string overload(name.substr(std::min(dot + 1, name.size())));
  return c10::Dispatcher::singleton().findSchemaOrThrow(base.c_str(), overload.c_str());
}

bool same_program(const Program& a, const Program& b) {
  const auto same_value = [](const Value& x, const Value& y) {
    return x.origin == y.origin && x.dtype == y.dtype && x.rank() == y.rank() && x.slot == y.slot &&
           (x.slot != kNoSlot || same_view(x.state, y.state));
  };
  const auto same_node = [&](const Node& x, const Node& y) {
    return x.op == y.op && a.modes[x.modes] == b.modes[y.modes] && !x.error == !y.error &&
           same_arguments(x.arguments, y.arguments) && same_arguments(x.results, y.results);
  };
  return std::ranges::equal(a.values, b.values, same_value) &&
         std::ranges::equal(a.nodes, b.nodes, same_node) && same_arguments(a.outputs, b.outputs);
}

c10::SmallVector<at::Tensor, 2> tensors_in(const c10::IValue& value) {
  c10::SmallVector<at::Tensor, 2> tensors;
  if (value.isTensor()) {
    tensors.push_back(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const c10::IValue& item : value.toListRef()) {
      tensors.push_back(item.isTensor() ? item.toTensor() : at::Tensor());
    }
  }
  return tensors;
}

}  // namespace polytrace::ir
