#include "passes/passes.h"

#include <algorithm>

#include "ir/verifier.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

constexpr std::string_view kDeadCode = "remove_dead_code";
constexpr std::string_view kFunctional = "make_functional";
constexpr std::string_view kFilledSides = "stack_filled_sides";

const std::vector<Rewrites>& stages() {
  static const auto* const all =
      new std::vector{canonicalizing(),    communicating(),       recognizing(),
                      recognizing_pairs(), fusing_transformers(), fusing(),
                      joining_pointwise(), fusing_epilogues(),    laying_out()};
  return *all;
}

class Optimizer {
 public:
  Optimizer(Program& program, const Options& options, const BackendOf& backend_of)
      : program_(program), options_(options), backend_of_(backend_of) {}

  std::vector<std::string> run() && {
    count(kDeadCode, Editor(program_).remove_dead_code());
    if (!options_.exact) {
      count(kFunctional, make_functional(program_));
      count(kFilledSides, stack_filled_sides(program_));
      sensitive_ = find_rounding_sensitive(program_);
      Editor editor(program_);
      for (const Rewrites& stage : stages()) {
        while (sweep(editor, stage)) count(kDeadCode, editor.remove_dead_code());
      }
      if (!fired_.empty()) mark_layouts_to_restore(editor);
    }
    verify(program_);
    std::vector<std::string> fired;
    fired.reserve(fired_.size());
    for (const auto& [name, times] : fired_) fired.push_back(c10::str(name, " x", times));
    return fired;
  }

 private:
  void count(std::string_view name, int times) {
    if (times == 0) return;
    const auto known = std::ranges::find(fired_, name, &Fired::first);
    (known == fired_.end() ? fired_.emplace_back(name, 0) : *known).second += times;
  }

  // Goes on with a node's replacement, so that one sweep does most of the work.
  bool sweep(Editor& editor, const Rewrites& stage) {
    bool changed = false;
    for (const Node* node = editor.first(); node != nullptr;) {
      const auto fired = std::ranges::find_if(stage, [&](const Rewrite& rewrite) {
        return Match::find(editor, rewrite.pattern, *node,
                           [&](Match& match) { return apply(editor, rewrite, match); });
      });
      if (fired != stage.end()) count(fired->name, 1);
      changed |= fired != stage.end();
      node = fired == stage.end() ? editor.after(*node) : editor.last_edited();
    }
    return changed;
  }

  bool apply(Editor& editor, const Rewrite& rewrite, Match& match) const {
    const Node& root = match.root();
    const ops::Backend* backend =
        root.results.empty() ? nullptr : backend_of_(program_[root.results[0]].device);
    if (backend != nullptr && !ops::Backend::takes(program_, root)) backend = nullptr;
    const bool needs_backend = rewrite.scope == Scope::Backend;
    if ((needs_backend && backend == nullptr) ||
        !rewrite.propose(match, {backend, options_.precision, sensitive_})) {
      return false;
    }
    for (Node& node : match.edit().added) {
      node.kernel = backend == nullptr ? nullptr : backend->kernel_for(program_, node);
      if (needs_backend && node.is(kFused) && node.kernel == nullptr) return false;
    }
    return editor.apply(std::move(match.edit()));
  }

  // An operation that depends on layout gets eager's, and so gives it too.
  void mark_layouts_to_restore(const Editor& editor) {
    for (const Node* node = editor.first(); node != nullptr; node = editor.after(*node)) {
      for_each_value(node->results, [&](ValueId id) {
        Value& value = program_.values[id];
        value.restores_layout |= node->is(kIgnoresLayout) &&
                                 std::ranges::count(node->written, id) == 0 &&
                                 value.storage == id && !value.is_outside() &&
                                 editor.keeps_layout(id) && value.is_dense();
      });
    }
  }

  using Fired = std::pair<std::string_view, int>;

  Program& program_;
  const Options& options_;
  const BackendOf& backend_of_;
  std::vector<bool> sensitive_;
  std::vector<Fired> fired_;
};

}  // namespace

std::vector<std::string> optimize(Program& program, const Options& options,
                                  const BackendOf& backend_of) {
  // Both tie a value to its exact memory in ways that the editor does not follow.
  const auto raises = [](const Node& node) { return node.error != nullptr; };
  if (program.reshapes_in_place || std::ranges::any_of(program.nodes, raises)) return {};
  Options allowed = options;
  allowed.exact |= options.precision == Precision::Full &&
                   (program.feeds_unknown_code || quantizes_activations(program));
  return Optimizer(program, allowed, backend_of).run();
}

std::vector<std::string_view> rewrite_names() {
  std::vector<std::string_view> names{kDeadCode, kFunctional, kFilledSides};
  for (const Rewrites& stage : stages())
    std::ranges::transform(stage, std::back_inserter(names), &Rewrite::name);
  return names;
}

}  // namespace polytrace::passes
