// Rotary embeddings, which models spell as views of the pairs in a row, and their joining again.
#include <map>

#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

constexpr std::string_view kReshapes = "view _unsafe_view reshape unflatten.int flatten.using_ints";

// The first or the second element of each pair in some rows.
struct Side {
  ValueId rows;
  bool is_second;
  bool halves;

  bool is_first_to(const Side& other) const {
    return rows == other.rows && halves == other.halves && !is_second && other.is_second;
  }
};

// Counted from the end, so that the last is -1.
int64_t dim_of(const Node& node, int64_t rank) {
  const int64_t dim = node["dim"].constant.toInt();
  return dim < 0 ? dim : dim - rank;
}

// Autocast refuses to join tensors of the 16-bit type that is not its own.
bool can_join(const Program& program, const Node& node, const Value& part) {
  const Modes& modes = program.modes[node.modes];
  for (size_t i = 0; i < kDeviceTypes.size(); ++i) {
    if (modes.autocast[i] && part.dtype != at::kFloat && part.dtype != modes.autocast_dtype[i])
      return false;
  }
  return true;
}

// Whether `pairs` is `rows` with the last dimension split in two.
bool splits_rows(const Value& pairs, const Value& rows) {
  return pairs.rank() == rows.rank() + 1 && rows.rank() > 0 &&
         std::equal(rows.sizes.begin(), rows.sizes.end() - 1, pairs.sizes.begin());
}

std::optional<Side> sliced_side(const Program& program, const Node& node) {
  static const Pattern kSlice = op("slice.Tensor");
  if (!kSlice.admits(node) || node.results.empty() || node["self"].value() == kNoValue) return {};
  const Value& rows = program[node["self"]];
  const int64_t half = program[node.results[0]].sizes.back();
  if (dim_of(node, rows.rank()) != -1 || 2 * half != rows.sizes.back()) return {};
  auto start = static_cast<int64_t>(node["start"].number().value_or(0));
  if (start < 0) start += 2 * half;
  const bool halves = node["step"].is(1);
  if ((!halves && !node["step"].is(2)) || (start != 0 && start != (halves ? half : 1))) return {};
  return Side{node["self"].value(), start != 0, halves};
}

// The views stay, and go as dead code if nothing else needs them.
std::optional<Side> side_of(Match& match, const Argument& view) {
  static const Pattern kCut = op("chunk split.Tensor split_with_sizes");
  static const Pattern kPick = op("unbind.int select.int");
  static const Pattern kSplit = op(kReshapes);
  const Program& program = match.program();
  const Node* node = match.editor().producer(view);
  if (node == nullptr) return {};
  if (!kCut.admits(*node) && !kPick.admits(*node)) {
    const auto side = sliced_side(program, *node);
    if (side) match.edit().repeated.push_back(node);
    return side;
  }
  match.edit().repeated.push_back(node);
  const Value& source = program[node->arguments[0]];
  const int64_t dim = dim_of(*node, source.rank());
  const Argument* index = node->find("index");
  const bool is_second = index != nullptr ? index->constant.toInt() % 2 != 0
                                          : node->results[0].values[0] != view.value();
  if (kCut.admits(*node)) {
    if (dim != -1 || node->results[0].values.size() != 2 ||
        2 * match.sizes(view).back() != source.sizes.back()) {
      return {};
    }
    return Side{node->arguments[0].value(), is_second, true};
  }
  const Node* split = match.editor().producer(node->arguments[0]);
  if (dim < -2 || source.sizes.end()[dim] != 2 || split == nullptr || !kSplit.admits(*split) ||
      !splits_rows(source, program[split->arguments[0]])) {
    return {};
  }
  match.edit().repeated.push_back(split);
  return Side{split->arguments[0].value(), is_second, dim == -2};
}

struct Joined {
  Argument first;
  Argument second;
  bool halves;
};

// The two sides that `node` makes rows of.
std::optional<Joined> sides_joined_by(Match& match, const Node* node) {
  static const Pattern kCat = op("cat");
  static const Pattern kStack = op("stack");
  static const Pattern kFlatten = op(kReshapes);
  if (node == nullptr || !(kCat.admits(*node) || kFlatten.admits(*node))) return {};
  const Value& rows = match.program()[node->results[0]];
  const bool is_cat = kCat.admits(*node);
  const Node* join = is_cat ? node : match.editor().producer(node->arguments[0]);
  if (join == nullptr || !(is_cat || kStack.admits(*join))) return {};
  const Value& whole = match.program()[join->results[0]];
  const auto& sides = (*join)["tensors"].values;
  const int64_t dim = dim_of(*join, whole.rank());
  if (sides.size() != 2 || (is_cat ? dim != -1 : dim < -2 || !splits_rows(whole, rows))) return {};
  match.absorb(*node);
  match.absorb(*join);
  return Joined{Argument::of_value(sides[0]), Argument::of_value(sides[1]), is_cat || dim == -2};
}

bool replace_with_rotary(Match& match, const Context& context, const Side& side,
                         const Argument& cosines, const Argument& sines) {
  const Value& rows = match.program().values[side.rows];
  const Value& result = match.program()[match.root().results[0]];
  return rows.sizes == result.sizes && rows.rank() >= 2 && rows.rank() <= 4 &&
         !context.is_rounding_sensitive(match.root()) &&
         match.replace_with(make_node(
             "polytrace::rotary", {{"parts", Argument{Argument::Kind::ValueList, {}, {side.rows}}},
                                   {"cosines", cosines},
                                   {"sines", sines},
                                   {"halves", c10::IValue(side.halves)},
                                   {"dtype", type_unless_like(result, rows)}}));
}

// x * cos + turned(x) * sin
bool recognize_turned_rows(Match& match, const Context& context) {
  static const Pattern kNegation = op("neg");
  const Node* turning = match.editor().producer(before_widening(match, match["turned"]));
  const auto turned = sides_joined_by(match, turning);
  const Node* negation = turned ? match.editor().producer(turned->first) : nullptr;
  if (!turned || negation == nullptr || !kNegation.admits(*negation)) return false;
  match.absorb(*negation);
  const auto first = side_of(match, turned->second);
  const auto second = side_of(match, negation->arguments[0]);
  if (!first || !second || !first->is_first_to(*second) || first->halves != turned->halves ||
      (first->rows != match["x"].value() &&
       first->rows != before_widening(match, match["x"]).value())) {
    return false;
  }
  // The cast of the turned rows goes with them.
  const Node& cast = match.node("turned");
  std::erase(match.edit().repeated, &cast);
  match.absorb(cast);
  return replace_with_rotary(match, context, *first, match["cos"], match["sin"]);
}

// A side times a table.
struct Term {
  Side side;
  Argument table;
};

// The two products of a sum or a difference.
std::optional<std::array<Term, 2>> terms_of(Match& match, const Argument& result,
                                            const Pattern& operation) {
  static const Pattern kProduct = op("mul.Tensor");
  const Node* sum = match.editor().producer(result);
  if (sum == nullptr || !operation.admits(*sum) || !(*sum)["alpha"].is(1)) return {};
  match.absorb(*sum);
  std::array<Term, 2> terms{};
  for (size_t i = 0; i < 2; ++i) {
    const Node* product = match.editor().producer(sum->arguments[i]);
    if (product == nullptr || !kProduct.admits(*product)) return {};
    match.absorb(*product);
    const auto& factors = product->arguments;
    if (factors[0].value() == kNoValue || factors[1].value() == kNoValue) return {};
    const size_t table = match.sizes(factors[0]) == match.sizes(result) ? 1 : 0;
    const auto side = side_of(match, factors[1 - table]);
    const auto& sizes = match.sizes(factors[table]);
    if (!side || !can_join(match.program(), *product, match.program()[factors[table]]) ||
        sizes.empty() || sizes.back() != match.sizes(result).back())
      return {};
    terms[i] = {*side, factors[table]};
  }
  return terms;
}

// join(a * cos - b * sin, a * sin + b * cos)
bool recognize_turned_sides(Match& match, const Context& context) {
  static const Pattern kDifference = op("sub.Tensor");
  static const Pattern kSum = op("add.Tensor");
  const auto joined = sides_joined_by(match, &match.root());
  if (!joined) return false;
  const auto minus = terms_of(match, joined->first, kDifference);
  auto plus = terms_of(match, joined->second, kSum);
  if (!minus || !plus) return false;
  if ((*plus)[0].side.is_second) std::swap((*plus)[0], (*plus)[1]);
  const auto& [cosine, sine] = *minus;
  if (!cosine.side.is_first_to(sine.side) || !cosine.side.is_first_to((*plus)[1].side) ||
      !(*plus)[0].side.is_first_to(sine.side) || cosine.side.halves != joined->halves ||
      (*plus)[0].table.value() != sine.table.value() ||
      (*plus)[1].table.value() != cosine.table.value() ||
      2 * match.sizes(joined->first).back() !=
          match.program().values[sine.side.rows].sizes.back()) {
    return false;
  }
  const auto for_both_sides = [&](const Argument& table) {
    const Value& half = match.program()[table];
    const Argument twice{Argument::Kind::ValueList, {}, {table.value(), table.value()}};
    return match.add(joined->halves ? make_node("cat", {{"tensors", twice}, {"dim", -1}})
                                    : make_node("repeat_interleave.self_int",
                                                {{"self", table}, {"repeats", 2}, {"dim", -1}}),
                     resized(half, half.rank() - 1, 2 * half.sizes.back()));
  };
  const Argument cosines = for_both_sides(cosine.table);
  return replace_with_rotary(match, context, cosine.side, cosines, for_both_sides(sine.table));
}

// The places of a blank tensor's two slices and of the copies into them, if those are its first
// uses.
std::optional<std::array<size_t, 4>> find_fills(const Program& program, size_t blank,
                                                const std::vector<std::vector<size_t>>& users,
                                                const std::vector<int>& writes) {
  static const Pattern kCopy = op("copy_");
  const Node& maker = program.nodes[blank];
  const Value& rows = program[maker.results[0]];
  const std::vector<size_t>& uses = users[maker.results[0].value()];
  if (uses.size() < 2 || !rows.is_dense() || rows.rank() == 0) return {};
  const auto one = sliced_side(program, program.nodes[uses[0]]);
  const auto other = sliced_side(program, program.nodes[uses[1]]);
  if (!one || !other || !(one->is_first_to(*other) || other->is_first_to(*one))) return {};
  std::array<size_t, 4> places{uses[one->is_second ? 1 : 0], uses[one->is_second ? 0 : 1]};
  for (size_t side = 0; side < 2; ++side) {
    const Argument& slice = program.nodes[places[side]].results[0];
    if (users[slice.value()].size() != 1) return {};
    const Node& copy = program.nodes[places[2 + side] = users[slice.value()][0]];
    if (!kCopy.admits(copy) || copy["self"].value() != slice.value() ||
        copy["src"].value() == kNoValue || copy.modes != maker.modes) {
      return {};
    }
    const Value& source = program[copy["src"]];
    if (source.sizes != program[slice].sizes || source.device != rows.device ||
        program.values[source.storage].is_outside() || writes[source.storage] > 0 ||
        !at::isFloatingType(source.dtype) || !can_join(program, copy, source) ||
        source.dtype != program[program.nodes[places[2]]["src"]].dtype) {
      return {};
    }
  }
  if (uses.size() > 2 && uses[2] <= std::max(places[2], places[3])) return {};
  return places;
}

}  // namespace

int stack_filled_sides(Program& program) {
  static const Pattern kBlank = op("empty_like zeros_like new_empty");
  if (std::ranges::none_of(program.nodes, [](const Node& node) { return kBlank.admits(node); }) ||
      program.has(kBarrier)) {
    return 0;
  }
  const size_t end = program.nodes.size();
  std::vector<std::vector<size_t>> users(program.values.size());
  std::vector<int> writes(program.values.size());
  for (size_t place = 0; place < end; ++place) {
    for_each_value(program.nodes[place].arguments, [&](ValueId id) { users[id].push_back(place); });
    for (const ValueId id : program.nodes[place].written) ++writes[program.values[id].storage];
  }
  for_each_value(program.outputs, [&](ValueId id) { users[id].insert(users[id].end(), 2, end); });

  std::map<size_t, std::vector<Node>> replacements;
  for (size_t blank = 0; blank < end; ++blank) {
    const Node& maker = program.nodes[blank];
    if (!kBlank.admits(maker) || users[maker.results[0].value()].size() < 3 ||
        users[maker.results[0].value()][1] == end) {
      continue;
    }
    const auto places = find_fills(program, blank, users, writes);
    if (!places) continue;
    const auto source = [&](size_t side) {
      return program.nodes[(*places)[2 + side]]["src"].value();
    };
    const bool halves = program.nodes[(*places)[0]]["step"].is(1);
    Metadata rows = program[maker.results[0]];
    const c10::ScalarType dtype = std::exchange(rows.dtype, program.values[source(0)].dtype);
    const int64_t width = rows.sizes.back();
    Metadata pairs = rows;
    pairs.sizes.back() = halves ? 2 : width / 2;
    pairs.sizes.push_back(1);
    pairs.strides.push_back(1);
    const Argument stacked =
        Argument::of_value(program.add_value(resized(pairs, rows.rank(), halves ? width / 2 : 2)));
    const Argument flat =
        dtype == rows.dtype
            ? maker.results[0]
            : Argument::of_value(program.add_value(resized(rows, rows.rank() - 1, width)));

    replacements[blank];
    for (const size_t place : *places) replacements[place];
    const auto add = [&](Node node, const Argument& result) {
      node.results = {result};
      node.modes = maker.modes;
      node.traits = traits_of(program, node);
      replacements[std::max((*places)[2], (*places)[3])].push_back(std::move(node));
    };
    const Argument sides{Argument::Kind::ValueList, {}, {source(0), source(1)}};
    add(make_node("stack", {{"tensors", sides}, {"dim", halves ? -2 : -1}}), stacked);
    add(make_node("flatten.using_ints", {{"self", stacked}, {"start_dim", -2}}), flat);
    if (dtype != rows.dtype)
      add(make_node("to.dtype", {{"self", flat}, {"dtype", dtype}}), maker.results[0]);
  }

  std::vector<Node> old = std::exchange(program.nodes, {});
  for (size_t place = 0; place < end; ++place) {
    if (const auto found = replacements.find(place); found != replacements.end()) {
      std::ranges::move(found->second, std::back_inserter(program.nodes));
    } else {
      program.nodes.push_back(std::move(old[place]));
    }
  }
  constexpr int kNodesInAFill = 5;
  return static_cast<int>(replacements.size()) / kNodesInAFill;
}

Rewrites recognizing_pairs() {
  const auto product = [](const char* a, const char* b) {
    return op("mul.Tensor", {{"self", a}, {"other", b}});
  };
  return {
      {"recognize_rotary",
       op("add.Tensor",
          {{"self", product("x", "cos")}, {"other", product("turned", "sin")}, {"alpha", 1}}),
       recognize_turned_rows},
      {"recognize_rotary", op("cat view _unsafe_view reshape flatten.using_ints"),
       recognize_turned_sides},
  };
}

}  // namespace polytrace::passes
