#include "torchscript/lowering.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/frontend/resolver.h>
#include <torch/csrc/jit/frontend/schema_matching.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/runtime/jit_exception.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>

#include "graph/hasher.h"
#include "runtime/cache.h"
#include "torchscript/archive.h"
#include "torchscript/dispatch.h"
#include "torchscript/syntax.h"

namespace polytrace::torchscript {
namespace {

namespace jit = torch::jit;

// Knows `annotate`, `RuntimeError`, and `ops_aten.add` for `aten::add` in any namespace.
struct OperatorResolver final : jit::NativeResolver {
  std::shared_ptr<jit::SugaredValue> resolveValue(const std::string& name,
                                                  jit::GraphFunction& owner,
                                                  const jit::SourceRange& where) override {
    if (name == "annotate") return jit::SpecialFormValue::create(c10::prim::annotate);
    if (name == "RuntimeError") return std::make_shared<jit::ExceptionValue>(name);
    if (name.starts_with("ops_")) return std::make_shared<jit::BuiltinModule>(name.substr(4));
    return NativeResolver::resolveValue(name, owner, where);
  }
};

template <class Work>
void lower(const std::string& model, Work&& work) {
  try {
    work();
  } catch (const std::exception& error) {
    throw std::runtime_error(model + " cannot become TorchScript: " + error.what());
  }
}

void check_weights(const Method& method) {
  for (const runtime::Branch& branch : method.branches) {
    for (const ir::Value& value : branch.derivation->tape.values) {
      if (value.state.defined() && !value.describes(value.state)) {
        throw std::runtime_error("a weight's type or layout has changed since its last call");
      }
    }
  }
}

Listing listing_of(const Method& method, const runtime::Branch& branch) {
  const runtime::Derivation& derivation = *branch.derivation;
  Listing listing{method.name, derivation.entry->specialization};
  graph::Specialization& known = listing.specialization;
  known.input_names = identifiers(method.input_names);
  known.guards = derivation.general.guards;
  known.graph = std::make_shared<const graph::Graph>(
      general_graph(derivation.tape, derivation.general,
                    trace::concrete_graph(derivation.tape, derivation.recipe.structure)));
  known.graph_hash = hash(*known.graph);
  known.example_sizes.clear();
  for (const ir::Value& input :
       std::span(derivation.tape.values).first(derivation.tape.input_count)) {
    known.example_sizes.insert(known.example_sizes.end(), input.sizes.begin(), input.sizes.end());
  }
  if (branch.only_confirmed)
    listing.only_at.assign(branch.confirmed.begin(), branch.confirmed.end());
  return listing;
}

std::string manifest_of(const Method& method) {
  std::vector<Listing> listings;
  std::set<uint64_t> listed;
  for (const runtime::Branch& branch : method.branches) {
    Listing listing = listing_of(method, branch);
    if (branch.only_confirmed || listed.insert(id_of(listing.specialization)).second)
      listings.push_back(std::move(listing));
  }
  return encode_manifest(listings);
}

// A failure leaves an earlier file as it was.
void save_whole(const jit::Module& module, const std::filesystem::path& path) {
  const std::filesystem::path partial = c10::str(path.string(), ".", getpid(), ".partial");
  const auto clean_up = c10::make_scope_exit([&] { unlink(partial.c_str()); });
  std::ofstream file(partial, std::ios::binary);
  if (file) module.save(file);
  file.close();
  if (!file || rename(partial.c_str(), path.c_str()) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

// A trace refers to the functions that it calls without owning them, so they last for the process.
jit::Function& function_defined_by(const std::string& source, const std::string& name) {
  static std::mutex mutex;
  static auto* const unit = new jit::CompilationUnit();
  const c10::QualifiedName scope("__torch__.polytrace.guarded_" +
                                 graph::to_hex(graph::hash_bytes(source)));
  const c10::QualifiedName full_name(scope, name);
  const std::scoped_lock lock(mutex);
  if (unit->find_function(full_name) == nullptr) {
    unit->define(scope, source, std::make_shared<OperatorResolver>(), nullptr);
  }
  return unit->get_function(full_name);
}

// A trace bakes in all of a result but its tensors, so that must be the same at every size.
bool gives_same_but_for_tensors(const runtime::Derivation& a, const runtime::Derivation& b) {
  const auto in_result = [&](const trace::SizeUse& use) { return use.node == a.tape.nodes.size(); };
  return a.recipe.same_as(b.recipe) && std::ranges::none_of(a.general.size_uses, in_result) &&
         std::ranges::equal(a.tape.outputs, b.tape.outputs, ir::same_constant,
                            &ir::Argument::constant, &ir::Argument::constant);
}

}  // namespace

c10::IValue module_of(std::span<const Method> methods) {
  if (methods.empty()) throw std::runtime_error("there is no method to export");
  const std::string owner = methods[0].model.substr(0, methods[0].model.find('.'));
  jit::Module module("__torch__.polytrace." + identifiers({&owner, 1})[0]);
  module.register_attribute("training", c10::BoolType::get(), false);
  Weights weights("self.weight_", "");
  for (const Method& method : methods) {
    lower(method.model, [&] {
      check_weights(method);
      const size_t held = weights.tensors().size();
      const std::string source =
          dispatch_source(method, {"self", "self.", ""}, manifest_of(method), weights);
      for (size_t i = held; i < weights.tensors().size(); ++i) {
        module.register_buffer(c10::str("weight_", i), weights.tensors()[i].detach());
      }
      module.define(source, std::make_shared<OperatorResolver>());
    });
  }
  return module._ivalue();
}

void export_file(std::span<const Method> methods, const std::filesystem::path& path) {
  save_whole(module_of(methods).toModule(), path);
}

c10::IValue load_export(const std::filesystem::path& path, std::optional<c10::Device> device) {
  read_manifest(path);
  return open_module(path, device)._ivalue();
}

c10::IValue run_method(const c10::IValue& module, const std::string& name,
                       std::vector<c10::IValue> arguments) {
  const auto method = module.toModule().find_method(name);
  if (!method) throw std::runtime_error("the file has no method " + name);
  try {
    return (*method)(std::move(arguments));
  } catch (const jit::JITException& error) {
    throw std::runtime_error(explore::gist_of(error));
  }
}

bool is_tracing() { return jit::tracer::isTracing(); }

void without_tracing(c10::function_ref<void()> work) {
  const auto resume = c10::make_scope_exit(jit::tracer::pauseTracing());
  work();
}

void trace_call(Method method, const runtime::Derivation& taken, std::span<const at::Tensor> inputs,
                std::span<const c10::IValue> outputs) {
  Weights weights("_weights[", "]");
  jit::Function* function = nullptr;
  without_tracing([&] {
    lower(method.model, [&] {
      if (!gives_same_but_for_tensors(taken, taken)) {
        throw std::runtime_error("it returns a size as a number, which a trace would bake in");
      }
      std::erase_if(method.branches, [&](const runtime::Branch& branch) {
        return !gives_same_but_for_tensors(*branch.derivation, taken);
      });
      function =
          &function_defined_by(dispatch_source(method, {"_weights: List[Tensor]", "", "_weights, "},
                                               manifest_of(method), weights),
                               method.name);
    });
  });

  jit::Graph& graph = *jit::tracer::getTracingState()->graph;
  std::vector<jit::Value*> held;
  for (const at::Tensor& weight : weights.tensors()) {
    held.push_back(jit::tracer::getValueTrace(weight));
  }
  std::vector<jit::NamedValue> arguments{
      graph.insertNode(graph.createList(c10::TensorType::get(), held))->output()};
  for (const at::Tensor& input : inputs) arguments.emplace_back(jit::tracer::getValueTrace(input));
  jit::Value* result = graph.insertFunctionCall(
      function, jit::matchSchema(function->getSchema(), {}, graph, arguments, {}));
  const bool is_tuple = result->type()->kind() == c10::TypeKind::TupleType;
  jit::Node* results =
      is_tuple ? graph.insertNode(graph.createTupleUnpack(result)) : result->node();
  size_t next = 0;
  for (const c10::IValue& output : outputs) {
    if (output.isTensor()) {
      jit::tracer::setValueTrace(output, results->output(next++));
    }
  }
}

}  // namespace polytrace::torchscript
