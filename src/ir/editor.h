// Changes a program without changing what it computes. It alone knows what may move or go.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "ir/program.h"

namespace polytrace::ir {

// Some nodes give way to others, which take the place of the first.
struct Edit {
  std::vector<const Node*> removed;
  std::vector<Node> added;
  std::vector<const Node*> repeated;  // they stay, and the new ones do their work again
  ValueId forwarded = kNoValue;       // in place of any node: the value that stands for the result
};

// The program has no nodes while its editor lives.
class Editor {
 public:
  explicit Editor(Program& program);
  ~Editor();
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;

  const Program& program() const { return program_; }
  // These give null at either end.
  const Node* first() const { return nodes_.empty() ? nullptr : &nodes_.front(); }
  const Node* before(const Node& node) const;
  const Node* after(const Node& node) const;
  // The first that the latest edit added, or else the one after those that it removed.
  const Node* last_edited() const { return last_edited_; }

  // Null for an input, a weight or a constant.
  const Node* producer(const Argument& argument) const;
  // Once for each use, in no order.
  std::span<const Node* const> users(ValueId id) const { return facts_[id].users; }
  bool precedes(const Node& a, const Node& b) const { return place_of(a) < place_of(b); }
  // It must have eager's strides and memory: the caller sees it, or a write or an operation that
  // depends on layout does. Every other value may be laid out as its producer likes.
  bool keeps_layout(ValueId id) const { return memory_of(id).keeps_layout; }

  // A value with memory of its own, for the next edit. It goes again if that is refused.
  ValueId add_value(Metadata metadata);
  // Returns false, and changes nothing, if anyone could tell the difference.
  bool apply(Edit edit);
  void discard_values();
  // Returns how many nodes went.
  int remove_dead_code();

 private:
  struct Placed : Node {
    double place = 0;  // rises along the program
    std::list<Placed>::iterator self;
  };
  struct Facts {
    const Node* producer = nullptr;
    c10::SmallVector<const Node*, 2> users;
    bool is_output = false;
    // The rest is of its memory, and is kept under the first value that lived there.
    bool keeps_layout = false;
    bool is_exposed = false;     // a barrier may hold it
    std::vector<double> writes;  // their places, in order
  };

  static double place_of(const Node& node) { return static_cast<const Placed&>(node).place; }
  const Facts& memory_of(ValueId id) const { return facts_[program_.values[id].storage]; }
  void insert(Node node, double place, std::list<Placed>::iterator before);
  void erase(const Node& node);
  void find_writes();
  void find_kept_layouts();

  bool is_unchanged(ValueId id, double from, double to) const;
  bool can_move(const Node& node, double place) const;
  bool is_legal(const Edit& edit) const;
  bool is_dead(const Node& node) const;

  Program& program_;
  std::list<Placed> nodes_;
  const Node* last_edited_ = nullptr;
  std::vector<Facts> facts_;  // one for each value but those of the pending edit
  // Places, in order.
  std::vector<double> barriers_;
  std::vector<double> effects_;
  std::vector<double> outside_writes_;
};

}  // namespace polytrace::ir
