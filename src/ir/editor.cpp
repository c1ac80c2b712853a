#include "ir/editor.h"

#include <algorithm>
#include <limits>

namespace polytrace::ir {
namespace {

// Rules hold references to values while they add others.
constexpr size_t kMostValuesInAnEdit = 16;

bool any_between(const std::vector<double>& places, double a, double b) {
  const auto next = std::ranges::upper_bound(places, std::min(a, b));
  return next != places.end() && *next < std::max(a, b);
}

bool holds_value(std::span<const Argument> arguments, ValueId id) {
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    return std::ranges::count(argument.values, id) != 0;
  });
}

}  // namespace

Editor::Editor(Program& program) : program_(program), facts_(program.values.size()) {
  for (Node& node : program.nodes) insert(std::move(node), std::ssize(nodes_) + 1, nodes_.end());
  program.nodes.clear();
  for_each_value(program.outputs, [&](ValueId id) { facts_[id].is_output = true; });
  find_writes();
  find_kept_layouts();
  discard_values();
}

Editor::~Editor() {
  for (Node& node : nodes_) program_.nodes.push_back(std::move(node));
}

const Node* Editor::before(const Node& node) const {
  return &node == first() ? nullptr : &*std::prev(static_cast<const Placed&>(node).self);
}

const Node* Editor::after(const Node& node) const {
  return &node == &nodes_.back() ? nullptr : &*std::next(static_cast<const Placed&>(node).self);
}

const Node* Editor::producer(const Argument& argument) const {
  return argument.value() == kNoValue ? nullptr : facts_[argument.value()].producer;
}

void Editor::insert(Node node, double place, std::list<Placed>::iterator before) {
  const auto placed = nodes_.insert(before, {std::move(node), place});
  placed->self = placed;
  for_each_value(placed->arguments, [&](ValueId id) { facts_[id].users.push_back(&*placed); });
  for_each_value(placed->results, [&](ValueId id) {
    if (facts_[id].producer == nullptr && !program_.values[id].is_outside())
      facts_[id].producer = &*placed;
  });
}

void Editor::erase(const Node& node) {
  for_each_value(node.arguments, [&](ValueId id) {
    // From the back, as dead code goes: a value may have thousands of users.
    auto& users = facts_[id].users;
    users.erase(std::prev(std::find(users.rbegin(), users.rend(), &node).base()));
  });
  for_each_value(node.results, [&](ValueId id) {
    if (facts_[id].producer == &node) facts_[id].producer = nullptr;
  });
  nodes_.erase(static_cast<const Placed&>(node).self);
}

void Editor::find_writes() {
  for (const Placed& node : nodes_) {
    if (node.is(kEffects)) effects_.push_back(node.place);
    if (node.is(kBarrier)) {
      barriers_.push_back(node.place);
      const auto expose = [&](ValueId id) {
        facts_[program_.values[id].storage].is_exposed = true;
      };
      for_each_value(node.arguments, expose);
      for_each_value(node.results, expose);
    }
    for (const ValueId id : node.written) {
      const ValueId storage = program_.values[id].storage;
      facts_[storage].keeps_layout = true;
      // Arguments and weights may overlap in ways that the program does not show.
      const bool is_shared = program_.values[storage].is_outside() || facts_[storage].is_exposed;
      (is_shared ? outside_writes_ : facts_[storage].writes).push_back(node.place);
    }
  }
}

void Editor::find_kept_layouts() {
  const auto keep = [&](ValueId id) { facts_[program_.values[id].storage].keeps_layout = true; };
  for_each_value(program_.outputs, keep);
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    bool needs_layout = !node->is(kIgnoresLayout);
    // A copy cannot give back strides with gaps or overlaps, so its arguments have to.
    for_each_value(node->results, [&](ValueId id) {
      const Value& value = program_.values[id];
      needs_layout |= value.storage == id && keeps_layout(id) && !value.is_dense();
    });
    if (needs_layout) for_each_value(node->arguments, keep);
  }
}

bool Editor::is_unchanged(ValueId id, double from, double to) const {
  const Facts& memory = memory_of(id);
  const bool is_shared =
      memory.is_exposed || program_.values[program_.values[id].storage].is_outside();
  return !any_between(memory.writes, from, to) &&
         !(is_shared &&
           (any_between(outside_writes_, from, to) || any_between(barriers_, from, to)));
}

bool Editor::can_move(const Node& node, double place) const {
  const double own = place_of(node);
  return node.written.empty() && !node.is(kBarrier) &&
         !any_between(node.is(kEffects) ? effects_ : barriers_, own, place) &&
         all_values(node.arguments, [&](ValueId id) { return is_unchanged(id, own, place); });
}

bool Editor::is_legal(const Edit& edit) const {
  const Node& root = *edit.removed[0];
  const double place = place_of(root);
  const auto stays = [&](const Node* node) { return std::ranges::count(edit.removed, node) == 0; };
  Traits lost_effects = 0;
  for (const Node* node : edit.removed) {
    if (node->modes != root.modes || !can_move(*node, place)) return false;
    lost_effects |= node->traits & kEffects;
  }
  for (const Node* node : edit.repeated) {
    const auto is_intact = [&](ValueId id) { return is_unchanged(id, place_of(*node), place); };
    if (node->modes != root.modes || node->has_effect() || !can_move(*node, place) ||
        !all_values(node->results, is_intact)) {
      return false;
    }
  }
  if (edit.forwarded != kNoValue) {
    const ValueId result = root.results[0].value();
    return lost_effects == 0 && edit.removed.size() == 1 && !keeps_layout(result) &&
           is_unchanged(edit.forwarded, place, std::numeric_limits<double>::infinity());
  }

  std::vector<Argument> made;
  Traits effects = 0;
  const auto is_there = [&](ValueId id) {
    if (holds_value(made, id)) return true;
    const Node* maker = id < std::ssize(facts_) ? facts_[id].producer : nullptr;
    return maker == nullptr ? program_.values[id].is_outside()
                            : stays(maker) && place_of(*maker) < place;
  };
  for (const Node& node : edit.added) {
    if (!all_values(node.arguments, is_there)) return false;
    made.insert(made.end(), node.results.begin(), node.results.end());
    effects |= node.traits & kEffects;
  }

  const auto is_served = [&](ValueId id) {
    const Facts& facts = facts_[id];
    const Value& value = program_.values[id];
    if (!holds_value(made, id)) return !facts.is_output && std::ranges::none_of(facts.users, stays);
    // Only dense memory of its own can be given eager's layout afterwards.
    return (!keeps_layout(id) || (value.storage == id && value.is_dense())) &&
           std::ranges::none_of(facts.users, [&](const Node* user) {
             return stays(user) && place_of(*user) < place;
           });
  };
  return effects == lost_effects && std::ranges::all_of(edit.removed, [&](const Node* node) {
           return all_values(node->results, is_served);
         });
}

ValueId Editor::add_value(Metadata metadata) {
  TORCH_INTERNAL_ASSERT(program_.values.size() < program_.values.capacity());
  return program_.add_value(std::move(metadata));
}

void Editor::discard_values() {
  std::vector<Value>& values = program_.values;
  values.resize(facts_.size());
  if (values.capacity() < values.size() + kMostValuesInAnEdit)
    values.reserve(values.size() * 3 / 2 + kMostValuesInAnEdit);
}

bool Editor::apply(Edit edit) {
  if (!is_legal(edit)) {
    discard_values();
    return false;
  }
  facts_.resize(program_.values.size());
  discard_values();
  const auto root = static_cast<const Placed*>(edit.removed[0])->self;
  if (edit.forwarded != kNoValue) {
    const ValueId result = root->results[0].value();
    for (const Node* user : std::exchange(facts_[result].users, {})) {
      Placed& node = *static_cast<const Placed*>(user)->self;
      for (Argument& argument : node.arguments)
        std::ranges::replace(argument.values, result, edit.forwarded);
      for (Argument& same : node.results) std::ranges::replace(same.values, result, edit.forwarded);
      facts_[edit.forwarded].users.push_back(user);
    }
  }

  const double last = root->place;
  const double room = last - (root == nodes_.begin() ? 0 : std::prev(root)->place);
  auto next = std::next(root);
  while (next != nodes_.end() && std::ranges::count(edit.removed, &*next) != 0) ++next;
  for (const Node* node : edit.removed) erase(*node);
  double left = static_cast<double>(edit.added.size());
  for (Node& node : edit.added) {
    const double place = last - room * --left / static_cast<double>(edit.added.size());
    if (node.is(kEffects)) effects_.insert(std::ranges::upper_bound(effects_, place), place);
    insert(std::move(node), place, next);
  }
  std::advance(next, -std::ssize(edit.added));
  last_edited_ = next == nodes_.end() ? nullptr : &*next;
  return true;
}

// An operation that returned its own argument, such as dropout in evaluation, is dead too.
bool Editor::is_dead(const Node& node) const {
  if (node.has_effect() || node.results.empty() || node.value_guard) return false;
  return std::ranges::all_of(node.results, [&](const Argument& result) {
    if (result.kind == Argument::Kind::Constant) return node.is(kReadsMetadata);
    return all_values({&result, 1}, [&](ValueId id) {
      if (holds_value(node.arguments, id)) return true;
      const bool never_fails = node.is(kNeverFails) || program_.values[id].storage != id;
      return never_fails && facts_[id].users.empty() && !facts_[id].is_output;
    });
  });
}

int Editor::remove_dead_code() {
  const size_t count = nodes_.size();
  for (const Node* node = nodes_.empty() ? nullptr : &nodes_.back(); node != nullptr;) {
    const Node& visited = *std::exchange(node, before(*node));
    if (is_dead(visited)) erase(visited);
  }
  return static_cast<int>(count - nodes_.size());
}

}  // namespace polytrace::ir
