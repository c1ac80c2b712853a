#include "ir/pattern.h"

#include <algorithm>
#include <sstream>

namespace polytrace::ir {
Pattern::Pattern(std::string_view spellings, Arguments arguments)
    : arguments(std::move(arguments)) {
  std::istringstream words{std::string(spellings)};
  for (std::string word; words >> word;) operators.push_back(find_operator(word));
}

Pattern Pattern::as(std::string_view label) && {
  name = label;
  return std::move(*this);
}

Node make_node(std::string_view name, Fields fields) {
  Node node{find_operator(name)};
  for (const c10::Argument& formal : node.op.schema().arguments())
    node.arguments.push_back(Argument::of_constant(formal.default_value().value_or(c10::IValue())));
  return with(std::move(node), fields);
}

Node with(Node base, Fields fields) {
  for (const Field& field : fields) base.arguments[base.index_of(field.name)] = field.argument;
  return base;
}

bool Match::find(Editor& editor, const Pattern& pattern, const Node& root, Accept accept) {
  return pattern.admits(root) && Match(editor, accept).solve(pattern, root);
}

bool Match::solve() {
  if (goals_.empty()) {
    Match proposal = *this;
    if (accept_(proposal)) return true;
    editor_.discard_values();
    return false;
  }
  const Goal goal = goals_.pop_back_val();
  const size_t names = names_.size();
  if (solve(*goal.pattern, *goal.argument)) return true;
  names_.resize(names);
  goals_.push_back(goal);
  return false;
}

bool Match::solve(const Pattern& pattern, const Argument& argument) {
  if (pattern.is_none) return argument.is_none() && solve();
  if (pattern.number) return argument.is(*pattern.number) && solve();
  if (argument.value() == kNoValue) return false;
  for (const auto& [name, bound] : names_) {
    if (name == pattern.name) return bound->value() == argument.value() && solve();
  }
  if (!pattern.name.empty()) names_.emplace_back(pattern.name, &argument);
  if (pattern.operators.empty()) return solve();
  const Node* producer = editor_.producer(argument);
  return producer != nullptr && pattern.admits(*producer) && solve(pattern, *producer);
}

bool Match::solve(const Pattern& pattern, const Node& node) {
  const size_t nodes = edit_.removed.size();
  const size_t goals = goals_.size();
  absorb(node);
  // The later operand is tried first: fusing the other would keep its input alive for longer.
  const bool commutes = node.is(kCommutes);
  bool swapped = commutes && node.arguments[1].value() > node.arguments[0].value();
  for (int order = 0; order < (commutes ? 2 : 1); ++order, swapped = !swapped) {
    for (const auto& [name, inner] : pattern.arguments) {
      const Argument* argument = node.find(name);
      if (argument == nullptr) continue;
      const auto index = argument - node.arguments.data();
      goals_.push_back({&inner, swapped && index < 2 ? &node.arguments[1 - index] : argument});
    }
    if (solve()) return true;
    goals_.resize(goals);
  }
  edit_.removed.resize(nodes);
  return false;
}

const Argument& Match::operator[](std::string_view name) const {
  const auto bound = std::ranges::find(names_, name, [](const auto& pair) { return pair.first; });
  TORCH_INTERNAL_ASSERT(bound != names_.end(), "the pattern has no ", name);
  return *bound->second;
}

void Match::absorb(const Node& node) {
  if (std::ranges::count(edit_.removed, &node) == 0) edit_.removed.push_back(&node);
}

Argument Match::add(Node node, Metadata result) {
  Argument made = Argument::of_value(editor_.add_value(std::move(result)));
  replace_with(std::move(node), {made});
  return made;
}

bool Match::replace_with(Node node, std::vector<Argument> results) {
  node.results = std::move(results);
  if (node.results.empty() && !root().results.empty()) node.results.push_back(root().results[0]);
  node.modes = root().modes;
  node.traits = traits_of(program(), node);
  edit_.added.push_back(std::move(node));
  return true;
}

bool Match::forward(const Argument& tensor) {
  edit_.forwarded = tensor.value();
  return true;
}

}  // namespace polytrace::ir
