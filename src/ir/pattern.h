// Finds a small graph of operations in a program, and proposes what replaces it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/editor.h"

namespace polytrace::ir {

// What an argument must be.
struct Pattern {
  using Arguments = std::vector<std::pair<std::string_view, Pattern>>;

  // Any tensor. It is the same one wherever the name comes again.
  Pattern(const char* name) : name(name) {}
  // That number, or `kNone`.
  Pattern(int number) : number(number) {}
  Pattern(std::nullopt_t /*none*/) : is_none(true) {}
  // The result of any operator that has this trait.
  Pattern(Trait trait) : trait(trait) {}
  Pattern(std::string_view spellings, Arguments arguments);

  // Names it, and the node that makes it.
  Pattern as(std::string_view label) &&;

  // Whether the node has one of its operators.
  bool admits(const Node& node) const {
    return node.is(trait) || std::ranges::count(operators, node.op) != 0;
  }

  std::string_view name;
  std::optional<int> number;
  bool is_none = false;
  Traits trait = 0;
  std::vector<c10::OperatorHandle> operators;
  Arguments arguments;
};

inline constexpr std::nullopt_t kNone = std::nullopt;

// The result of one of `spellings`, as in "pad polytrace::linear mul.Tensor". The arguments go by
// their names in the schema. Those that are left out, or that a spelling lacks, may be anything.
inline Pattern op(std::string_view spellings, Pattern::Arguments arguments = {}) {
  return {spellings, std::move(arguments)};
}

// An argument of a new node.
struct Field {
  Field(std::string_view name, const Argument& argument)
      : name(name), argument(argument.is_none() ? Argument{} : argument) {}
  Field(std::string_view name, c10::IValue constant)
      : name(name), argument(Argument::of_constant(std::move(constant))) {}

  std::string_view name;
  Argument argument;
};
using Fields = std::initializer_list<Field>;

// A node without results. The arguments that are left out have their defaults, or are those of
// `base`.
Node make_node(std::string_view name, Fields fields);
Node with(Node base, Fields fields);

// The nodes that fit a pattern, all of which go if its edit is made.
class Match {
 public:
  using Accept = c10::function_ref<bool(Match&)>;

  // Hands `accept` each way in which `root` fits, until it takes one.
  static bool find(Editor& editor, const Pattern& pattern, const Node& root, Accept accept);

  const Editor& editor() const { return editor_; }
  const Program& program() const { return editor_.program(); }
  const Node& root() const { return *edit_.removed[0]; }
  const Argument& operator[](std::string_view name) const;
  const Node& node(std::string_view name) const { return *editor_.producer((*this)[name]); }
  const c10::DimVector& sizes(const Argument& tensor) const { return program()[tensor].sizes; }

  // Counts another node in.
  void absorb(const Node& node);
  // Puts `node` before the replacement, and gives its result: a new value like `result`.
  Argument add(Node node, Metadata result);
  // Each ends the proposal, and returns true. By default the node makes the root's first result.
  bool replace_with(Node node, std::vector<Argument> results = {});
  bool forward(const Argument& tensor);

  Edit& edit() { return edit_; }

 private:
  struct Goal {
    const Pattern* pattern;
    const Argument* argument;
  };

  Match(Editor& editor, Accept accept) : editor_(editor), accept_(accept) {}
  bool solve();
  bool solve(const Pattern& pattern, const Argument& argument);
  bool solve(const Pattern& pattern, const Node& node);

  Editor& editor_;
  Accept accept_;
  Edit edit_;
  c10::SmallVector<Goal, 8> goals_;
  c10::SmallVector<std::pair<std::string_view, const Argument*>, 8> names_;
};

}  // namespace polytrace::ir
