#include "sweeping/without_data.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <numeric>

#include "explore/wording.h"
#include "sweeping/skipped_work.h"
#include "sweeping/warm.h"
#include "trace/interception.h"

namespace polytrace::sweeping {
namespace {

using ir::ValueId;

thread_local const follow::Precedents* precedents_in_use = nullptr;
thread_local SkippedWork* skipped = nullptr;

// The most elements that an operation holds at once, given those of each value.
template <class ShapeOf>
double bulk_of(const ir::Node& node, ShapeOf&& shape_of) {
  const auto elements = [](std::span<const double> shape) {
    return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
  };
  double most = 0;
  const auto note = [&](ValueId id) { most = std::max(most, elements(shape_of(id))); };
  ir::for_each_value(node.results, note);
  const ir::Argument* query = node.find("query");
  const ir::Argument* key = node.find("key");
  if (query == nullptr || key == nullptr || key->value() == ir::kNoValue) return most;
  std::vector<double> scores = shape_of(query->value());
  const std::vector<double> keys = shape_of(key->value());
  if (keys.size() >= 2 && !scores.empty()) scores.back() = keys[keys.size() - 2];
  return std::max(most, elements(scores));
}

struct Bulk {
  double of_all = 0;
  double of_real = 0;  // the inputs, and what is not computed from them
};

// As if its guards held.
Bulk foreseen_bulk(const runtime::Derivation& derivation, std::span<const int64_t> symbols) {
  const trace::Tape& tape = derivation.tape;
  const auto shape_of = [&](ValueId id) {
    std::vector<double> shape;
    for (const guards::Expr& size : derivation.general.shapes[id])
      shape.push_back(static_cast<double>(std::get<int64_t>(size.evaluate(symbols))));
    return shape;
  };
  Bulk bulk;
  std::vector<bool> is_marked(tape.values.size());
  std::fill_n(is_marked.begin(), tape.input_count, true);
  try {
    for (size_t id = 0; id < tape.input_count; ++id) {
      const std::vector<double> shape = shape_of(id);
      bulk.of_real += std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
    }
    for (const ir::Node& node : tape.nodes) {
      bool marks = false;
      bool is_fixed = true;  // what is made of weights alone is no larger at any other size
      ir::for_each_value(node.arguments, [&](ValueId id) { marks = marks || is_marked[id]; });
      ir::for_each_value(node.results, [&](ValueId id) {
        is_marked[id] = marks;
        is_fixed = is_fixed && std::ranges::all_of(derivation.general.shapes[id], [](auto& size) {
                     return size.as_int().has_value();
                   });
      });
      if (is_fixed) continue;
      double& most = marks ? bulk.of_all : bulk.of_real;
      most = std::max(most, bulk_of(node, shape_of));
    }
  } catch (const std::domain_error&) {
    return {};  // Its shapes mean nothing at these sizes.
  }
  bulk.of_all = std::max(bulk.of_all, bulk.of_real);
  return bulk;
}

at::Tensor marked(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.key_set().has(kMark)) return tensor;
  return with_keys(tensor, tensor.key_set().add(kMark));
}

// A `reshape` that has to copy is foreseen by its rule alone.
follow::Prediction predict(const ir::Program& program, const ir::Node& node) {
  if (!node.is(ir::kCopiesIfItMust)) return follow::predict(program, node, *precedents_in_use);
  const ir::Value& source = program[node.arguments[0]];
  const auto sizes = follow::result_sizes(program, node);
  if (!sizes || at::detail::computeStride(source.sizes, source.strides, sizes->front())) return {};
  return {follow::Prediction::Kind::New,
          {{sizes->front(), c10::contiguous_strides(sizes->front()), source.dtype, source.device}}};
}

// Throws no c10::Error of its own, which would be taped as one that a real run raises too.
void answer(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const size_t base = stack.size() - op.schema().arguments().size();
  const auto arguments = std::span(stack).subspan(base);
  const auto give_up = [&](const char* cause) {
    throw std::runtime_error(ir::name_of(op) + cause);
  };
  ir::Program program;
  ir::Node node{op};
  double largest = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    node.arguments.push_back(ir::Argument::of(arguments[i], [&](const at::Tensor& tensor) {
      ir::Metadata metadata = ir::Metadata::of(tensor);
      metadata.keys = metadata.keys.remove(kMark);
      const ValueId id = program.add_value(std::move(metadata));
      if (tensor.key_set().has(kMark))
        largest = std::max(largest, static_cast<double>(tensor.numel()));
      if (ir::writes(op, arguments, i)) {
        if (!tensor.key_set().has(kMark)) give_up(" writes to a tensor that the model may keep");
        node.written.push_back(id);
      }
      return id;
    }));
  }
  node.modes = program.index_of(ir::Modes::current());
  node.traits = traits_of(program, node);

  // The model may ask about whole numbers, so those are computed.
  const auto is_float = [](const ir::Metadata& value) { return c10::isFloatingType(value.dtype); };
  const follow::Prediction prediction = predict(program, node);
  const bool returns_first = prediction.kind == follow::Prediction::Kind::FirstArgument;
  largest = std::max(largest, bulk_of(node, [&](ValueId id) {
                       const auto& sizes = program.values[id].sizes;
                       return std::vector<double>(sizes.begin(), sizes.end());
                     }));
  skipped->begin(op, arguments);
  const auto end = [&] {
    skipped->end(std::span(stack).subspan(base), largest > kMostElements && !node.is(ir::kView));
  };
  if (returns_first && is_float(program[node.arguments[0]])) {
    stack.resize(base + 1);
    return end();
  }
  if (prediction.kind == follow::Prediction::Kind::New &&
      std::ranges::all_of(prediction.results, is_float)) {
    stack.resize(base);
    try {
      for (const ir::Metadata& result : prediction.results) {
        stack.emplace_back(marked(at::empty_strided(
            result.sizes, result.strides, at::dtype(result.dtype).device(result.device))));
      }
    } catch (const c10::Error&) {
      give_up(" finds no memory for its result");
    }
    return end();
  }

  for (const auto& sizes : follow::result_sizes(program, node).value_or(follow::Sizes()))
    largest = std::max(largest, static_cast<double>(c10::multiply_integers(sizes)));
  if (largest > kMostElements && !node.is(ir::kView | ir::kReadsMetadata))
    give_up(" would have to be computed");
  try {
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    throw std::runtime_error(explore::gist_of(error));
  }
  for (c10::IValue& result : std::span(stack).subspan(base)) {
    if (result.isTensor()) result = marked(result.toTensor());
    if (!result.isTensorList()) continue;
    c10::List<at::Tensor> list = result.toTensorList();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, marked(list.get(i)));
  }
  end();
}

// Each operation comes by twice: on its way to the recorder, and when that has it performed.
void on_marked_operation(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  if (precedents_in_use == nullptr ||
      (trace::Interception::active() && !trace::Interception::hidden())) {
    return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMark),
                              stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard below(kMark);
  answer(op, *stack);
}

// For good, since a marked tensor may outlive the call.
void claim_mark() {
  static const torch::Library* const claimed = []() -> torch::Library* {
    auto library =
        std::make_unique<torch::Library>(torch::Library::IMPL, "_", kMark, __FILE__, __LINE__);
    try {
      library->fallback(torch::CppFunction::makeFromBoxedFunction<&on_marked_operation>());
    } catch (const c10::Error&) {
      return nullptr;
    }
    return library.release();
  }();
  if (claimed == nullptr) throw std::runtime_error("the dispatch key that it needs is taken");
}

}  // namespace

void Forecast::learn(const std::shared_ptr<runtime::Derivation>& derivation,
                     bool was_without_data) {
  derivations_.push_back(derivation);
  if (!was_without_data)
    follow::learn(derivation->tape, [](c10::Device) { return true; }, precedents_);
}

bool Forecast::is_huge(std::span<const int64_t> symbols) const {
  return std::ranges::any_of(derivations_, [&](const auto& derivation) {
    return foreseen_bulk(*derivation, symbols).of_all > kMostElements;
  });
}

runtime::WatchResult Forecast::watch_without_data(const Model& model, const Size& size,
                                                  std::span<const int64_t> symbols) const {
  for (const auto& derivation : derivations_) {
    if (foreseen_bulk(*derivation, symbols).of_real > kMostElements)
      throw std::runtime_error("its inputs, or what it makes beside them, would have to be real");
    if (derivation->tape.has(ir::kCommunicates)) throw std::runtime_error("it is sharded");
  }
  claim_mark();
  return settle([&] {
    const Call call = model.call_at(size);
    std::vector<at::Tensor> stand_ins;
    std::ranges::transform(call.tensors, std::back_inserter(stand_ins), marked);
    SkippedWork work;
    runtime::WatchResult found;
    std::optional<std::string> failure;  // the error itself would keep the model's tensors alive
    try {
      precedents_in_use = &precedents_;
      skipped = &work;
      const auto restore = c10::make_scope_exit([] {
        precedents_in_use = nullptr;
        skipped = nullptr;
      });
      found = call.watch(stand_ins);
    } catch (const std::exception& error) {
      failure = explore::gist_of(error);
    }
    work.make_up();
    if (failure) throw std::runtime_error(*failure);
    return found;
  });
}

}  // namespace polytrace::sweeping
