#include "api/value_tree.h"

#include <ATen/core/jit_type.h>

#include <sstream>

#include "trace/proxy.h"

namespace polytrace::api {
namespace {

// Null for a plain tuple. Also for one from a pass without data, whose copy nobody receives:
// asking for its type would read its tensors' sizes, and so pin them.
c10::TupleTypePtr named_type_of(const c10::IValue& tuple) {
  bool has_data = true;
  tuple.visit([&](const c10::IValue& item) {
    const trace::Proxy* proxy = item.isTensor() ? trace::Proxy::of(item.toTensor()) : nullptr;
    if (proxy != nullptr && !proxy->real().defined()) has_data = false;
    return !has_data;
  });
  if (!has_data) return nullptr;
  c10::TupleTypePtr type = tuple.toTupleRef().type();
  return type->name() ? type : nullptr;
}

}  // namespace

c10::IValue map_leaves(const c10::IValue& tree, std::string& structure, trace::Reason reason,
                       c10::function_ref<c10::IValue(const c10::IValue&)> replace) {
  const auto map = [&](const c10::IValue& item) {
    c10::IValue mapped = map_leaves(item, structure, reason, replace);
    structure += ',';
    return mapped;
  };
  if (tree.isTuple()) {
    structure += '(';
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : tree.toTupleRef().elements()) items.push_back(map(item));
    structure += ')';
    const auto type = named_type_of(tree);
    return type ? c10::ivalue::Tuple::createNamed(std::move(items), type)
                : c10::ivalue::Tuple::create(std::move(items));
  }
  if (tree.isList()) {
    structure += '[';
    c10::impl::GenericList list(tree.toList().elementType());
    for (const c10::IValue& item : tree.toListRef()) list.push_back(map(item));
    structure += ']';
    return list;
  }
  if (tree.isGenericDict()) {
    structure += '{';
    const auto source = tree.toGenericDict();
    c10::impl::GenericDict dict(source.keyType(), source.valueType());
    for (const auto& item : source) {
      if (item.key().isTensor()) throw trace::Refused(reason, "a dict whose keys are tensors");
      append_constant(structure, item.key());
      dict.insert(item.key(), map(item.value()));
    }
    structure += '}';
    return dict;
  }
  if (!tree.isTensor() && !tree.isScalar() && !tree.isNone() && !tree.isString() &&
      !tree.isDevice() && !tree.isGenerator() && !tree.isObject()) {
    throw trace::Refused(reason, "a " + tree.tagKind());
  }
  return replace(tree);
}

void append_constant(std::string& key, const c10::IValue& constant) {
  std::ostringstream text;
  if (constant.isDouble() || constant.isComplexDouble()) {
    const auto number = constant.toScalar().toComplexDouble();
    text << std::hexfloat << number.real() << ' ' << number.imag();
  } else if (constant.isString()) {
    text << constant.toStringRef().size() << ' ' << constant.toStringRef();
  } else if (!constant.isTensor()) {
    text << constant;
  }
  key += constant.tagKind() + ' ' + text.str() + ':';
}

}  // namespace polytrace::api
