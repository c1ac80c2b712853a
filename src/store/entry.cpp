// Formats 1 and 2. What is in [brackets] is not in format 1.
//
//   file      = "PLYTRACE" format:u32 head_size:u32 body_size:u32 head_sum:u64 body_sum:u64
//               head body
//   head      = key:u64 id:u64 graph_hash:u64 model:text torch_version:text operation_count:nat
//               list(input) list(guard) [reordered_from:u64 precedent_count:nat]
//   input     = name:text type example_size:nat*rank
//   type      = dtype:text device:text rank:nat
//   guard     = expr source:text
//   body      = list(weight) list(operation) outputs:list(operand) result_structure:text
//               [precedent*precedent_count]
//   precedent = key:u64 text, with rising keys
//   weight    = value:nat type
//   operation = name:text operands:list(operand) results:list(operand) modes:text raises:nat
//   operand   = 0 (none) | 1 value:nat | 2 expr | 3 (slot) | 4 (literal) | 5 generator_plus_1:nat
//             | 6 text | 7 list(operand)
//   expr      = 0 int | 1 float_bits:u64 | 2 bool:nat | 3 symbol:nat
//             | (4 + place in kOps) list(expr)
//   list(x)   = count:nat x*count
//   text      = size:nat byte*size
//
// u32 and u64 are little-endian, nat and the tags are LEB128, and int is a zigzag nat. Each sum is
// the XXH3-64 of its section, so that guards can be tested without reading the body. Every format
// starts with the same magic and `format`.
#include "store/entry.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <ranges>

#include "graph/hasher.h"

namespace polytrace::store {
namespace {

using graph::Operand;
using guards::Expr;
using guards::Op;
using Kind = Operand::Kind;

constexpr std::string_view kMagic = "PLYTRACE";

// The format's own numbering, so that the enums are free to change. Only ever append.
constexpr std::array kKinds{Kind::None,    Kind::Value,     Kind::Number, Kind::Slot,
                            Kind::Literal, Kind::Generator, Kind::Text,   Kind::List};
constexpr std::array kOps{Op::Add,     Op::Mul, Op::FloorDiv, Op::Mod,   Op::Min,  Op::Max,
                          Op::TrueDiv, Op::Pow, Op::ToFloat,  Op::Floor, Op::Ceil, Op::Eq,
                          Op::Ne,      Op::Lt,  Op::Le,       Op::And,   Op::Or,   Op::Not};
enum ExprTag : uint8_t { kInt, kFloat, kBool, kSymbol, kFirstOp };

size_t place_of(const auto& table, auto value) {
  return std::ranges::find(table, value) - table.begin();
}

class Encoder : public Writer {
 public:
  void list(const auto& items) {
    natural(items.size());
    for (const auto& item : items) put(item);
  }

  void put(const Expr& expr) {
    const auto constant = expr.as_constant();
    if (expr.op() == Op::Symbol) {
      natural(kSymbol);
      natural(expr.symbol_index());
    } else if (!constant) {
      natural(kFirstOp + place_of(kOps, expr.op()));
      list(expr.operands());
    } else if (const auto* whole = std::get_if<int64_t>(&*constant)) {
      natural(kInt);
      integer(*whole);
    } else if (const auto* real = std::get_if<double>(&*constant)) {
      natural(kFloat);
      fixed(std::bit_cast<uint64_t>(*real), 8);
    } else {
      natural(kBool);
      natural(std::get<bool>(*constant));
    }
  }

  void put(const Operand& operand) {
    natural(place_of(kKinds, operand.kind));
    if (operand.kind == Kind::Value) natural(operand.index);
    if (operand.kind == Kind::Number) put(operand.number);
    if (operand.kind == Kind::Generator) natural(int64_t{operand.index} + 1);
    if (operand.kind == Kind::Text) text(operand.text);
    if (operand.kind == Kind::List) list(operand.items);
  }

  void put(const graph::TensorType& type) {
    text(type.dtype);
    text(type.device);
    natural(type.rank);
  }

  void put(const graph::Weight& weight) {
    natural(weight.value);
    put(weight.type);
  }

  void put(const graph::Operation& operation) {
    text(operation.name);
    list(operation.operands);
    list(operation.results);
    text(operation.modes);
    natural(operation.raises);
  }

  void put(const guards::Guard& guard) {
    put(guard.condition);
    text(guard.source);
  }

  void put(const graph::Precedents::value_type& precedent) {
    fixed(precedent.first, 8);
    text(precedent.second);
  }
};

class Decoder : Reader {
 public:
  Decoder(std::string_view section, uint64_t sum) : Reader(section) {
    if (graph::hash_bytes(section) != sum) throw Damaged("its checksum does not match");
  }

  Entry head(uint32_t format) {
    Entry entry{format};
    graph::Specialization& result = entry.specialization;
    entry.key = fixed(8);
    entry.id = fixed(8);
    result.graph_hash = fixed(8);
    result.model = text();
    result.torch_version = text();
    entry.operation_count = below(kMaxItems, "the number of operations");
    auto inputs = list([&] {
      result.input_names.push_back(text());
      graph::TensorType input = type();
      spend(input.rank);
      for (int dim = 0; dim < input.rank; ++dim) {
        result.example_sizes.push_back(below(std::numeric_limits<int64_t>::max(), "a size"));
      }
      return input;
    });
    result.graph = std::make_shared<graph::Graph>(graph::Graph{std::move(inputs)});
    symbols_ = result.example_sizes.size();
    result.guards = list([&] { return guard(); });
    if (format > 1) {
      result.reordered_from = fixed(8);
      entry.precedent_count = below(kMaxItems, "the number of precedents");
    }
    finish();
    return entry;
  }

  // Completes an entry of which the head has been read.
  void body(Entry& entry) {
    graph::Specialization& whole = entry.specialization;
    symbols_ = whole.example_sizes.size();
    graph::Graph result{whole.graph->inputs};
    result.weights = list([&] { return graph::Weight{value(), type()}; });
    result.operations = list([&] {
      return graph::Operation{text(), operands(1), operands(1), text(), below(2, "a flag") == 1};
    });
    result.outputs = operands(1);
    result.result_structure = text();
    whole.precedents = precedents(entry.precedent_count);
    finish();
    // Tensors are numbered without gaps, and each is an input or is mentioned in the body.
    if (values_ > result.inputs.size() + mentions_) throw Damaged("a value is out of range");
    whole.graph = std::make_shared<graph::Graph>(std::move(result));
  }

 private:
  void finish() const {
    if (remaining() != 0) throw Damaged("a section has bytes after its end");
  }

  void spend(uint64_t items) {
    if (items > budget_) throw Damaged("it has more than " + std::to_string(kMaxItems) + " items");
    budget_ -= items;
  }

  template <typename Read>
  std::vector<std::invoke_result_t<Read>> list(Read read) {
    const uint64_t count = below(remaining(), "a list's length");
    spend(count);
    std::vector<std::invoke_result_t<Read>> items;
    items.reserve(count);
    while (items.size() < count) items.push_back(read());
    return items;
  }

  graph::Precedents precedents(size_t count) {
    if (remaining() > kMaxPrecedentBytes) {
      throw Damaged("its precedents are larger than " + std::to_string(kMaxPrecedentBytes >> 20) +
                    " MiB");
    }
    graph::Precedents result;
    while (result.size() < count) {
      const uint64_t key = fixed(8);
      if (!result.empty() && key <= result.rbegin()->first) {
        throw Damaged("its precedents are out of order");
      }
      result.emplace_hint(result.end(), key, text());
    }
    return result;
  }

  graph::TensorType type() {
    return {text(), text(), static_cast<int32_t>(below(kMaxRank + 1, "a rank"))};
  }

  int32_t value() {
    const uint64_t index = below(kMaxItems, "a value");
    values_ = std::max(values_, index + 1);
    ++mentions_;
    return static_cast<int32_t>(index);
  }

  guards::Guard guard() {
    guards::Guard result{expr(1), text()};
    if (result.condition.type() != guards::Type::Bool) throw Damaged("a guard is no condition");
    return result;
  }

  Expr expr(size_t depth) {
    if (depth == 1) nodes_ = 0;
    if (depth > guards::kMaxDepth || ++nodes_ > guards::kMaxNodes) {
      throw Damaged("an expression is too large");
    }
    const uint64_t tag = below(kFirstOp + kOps.size(), "an operator");
    if (tag == kInt) return integer();
    if (tag == kFloat) return Expr::constant(std::bit_cast<double>(fixed(8)));
    if (tag == kBool) return Expr::constant(below(2, "a flag") == 1);
    if (tag == kSymbol) return Expr::symbol(static_cast<int>(below(symbols_, "a symbol")));
    auto parts = list([&] { return expr(depth + 1); });
    try {
      return Expr::make(kOps[tag - kFirstOp], std::move(parts));
    } catch (const std::logic_error& error) {
      throw Damaged(std::string("an expression is invalid: ") + error.what());
    }
  }

  std::vector<Operand> operands(size_t depth) {
    if (depth > kMaxListDepth) throw Damaged("its lists are nested too deeply");
    return list([&] {
      Operand operand{kKinds[below(kKinds.size(), "an operand's kind")]};
      if (operand.kind == Kind::Value) operand.index = value();
      if (operand.kind == Kind::Number) operand.number = expr(1);
      if (operand.kind == Kind::Generator) {
        operand.index = static_cast<int32_t>(below(kMaxItems, "a generator")) - 1;
      }
      if (operand.kind == Kind::Text) operand.text = text();
      if (operand.kind == Kind::List) operand.items = operands(depth + 1);
      return operand;
    });
  }

  size_t budget_ = kMaxItems;
  size_t symbols_ = 0;
  size_t nodes_ = 0;
  uint64_t values_ = 0;
  uint64_t mentions_ = 0;
};

struct Preamble {
  uint32_t format;
  uint64_t head_size;
  uint64_t body_size;
  uint64_t head_sum;
  uint64_t body_sum;
};

Preamble read_preamble(std::string_view start, uint64_t file_size) {
  Reader in(start);
  if (in.take(kMagic.size()) != kMagic) throw Damaged("it is not a polytrace entry");
  const auto format = static_cast<uint32_t>(in.fixed(4));
  if (format > kFormat) throw NewerFormat(format);
  if (format == 0) throw Damaged("it has no format version");
  if (file_size > kMaxEntryBytes) {
    throw Damaged("it is larger than " + std::to_string(kMaxEntryBytes >> 20) + " MiB");
  }
  const Preamble preamble{format, in.fixed(4), in.fixed(4), in.fixed(8), in.fixed(8)};
  const uint64_t promised = kPreambleBytes + preamble.head_size + preamble.body_size;
  if (file_size < promised) throw Damaged("it is truncated");
  if (file_size > promised) throw Damaged("it has bytes after its end");
  return preamble;
}

}  // namespace

NewerFormat::NewerFormat(uint32_t format)
    : Damaged("it has the newer format " + std::to_string(format) +
              ", and this release reads up to " + std::to_string(kFormat)),
      format(format) {}

uint64_t key_of(std::string_view model, std::string_view torch_version, const graph::Graph& graph,
                uint32_t format) {
  Encoder out;
  out.text(model);
  out.text(torch_version);
  out.list(graph.inputs);
  for (const graph::Operation& operation : graph.operations) out.text(operation.name);
  const uint64_t whole = graph::hash_bytes(out.bytes);
  if (format == 1) return whole;
  return uint64_t{model_key_of(model, torch_version)} << 32 | static_cast<uint32_t>(whole);
}

uint32_t model_key_of(std::string_view model, std::string_view torch_version) {
  Writer out;
  out.text(model);
  out.text(torch_version);
  return static_cast<uint32_t>(graph::hash_bytes(out.bytes));
}

size_t count_storable(const graph::Precedents& precedents) {
  constexpr size_t kMostFraming = 8 + 4;  // the key, and a size of under 256 MiB
  size_t count = 0;
  size_t bytes = 0;
  for (const auto& [key, value] : precedents) {
    bytes += kMostFraming + value.size();
    if (bytes > kMaxPrecedentBytes) break;
    ++count;
  }
  return count;
}

std::string encode(const graph::Specialization& specialization, uint32_t format) {
  const graph::Graph& graph = *specialization.graph;
  const size_t precedent_count = format > 1 ? count_storable(specialization.precedents) : 0;
  Encoder head;
  head.fixed(key_of(specialization.model, specialization.torch_version, graph, format), 8);
  head.fixed(id_of(specialization), 8);
  head.fixed(specialization.graph_hash, 8);
  head.text(specialization.model);
  head.text(specialization.torch_version);
  head.natural(graph.operations.size());
  head.natural(graph.inputs.size());
  for (size_t input = 0, symbol = 0; input < graph.inputs.size(); ++input) {
    head.text(specialization.input_names.at(input));
    head.put(graph.inputs[input]);
    for (int dim = 0; dim < graph.inputs[input].rank; ++dim) {
      head.natural(specialization.example_sizes.at(symbol++));
    }
  }
  head.list(specialization.guards);
  if (format > 1) {
    head.fixed(specialization.reordered_from, 8);
    head.natural(precedent_count);
  }

  Encoder body;
  body.list(graph.weights);
  body.list(graph.operations);
  body.list(graph.outputs);
  body.text(graph.result_structure);
  for (const auto& precedent : specialization.precedents | std::views::take(precedent_count)) {
    body.put(precedent);
  }

  Writer file{std::string(kMagic)};
  file.fixed(format, 4);
  file.fixed(head.bytes.size(), 4);
  file.fixed(body.bytes.size(), 4);
  file.fixed(graph::hash_bytes(head.bytes), 8);
  file.fixed(graph::hash_bytes(body.bytes), 8);
  return file.bytes + head.bytes + body.bytes;
}

size_t head_end(std::string_view start, uint64_t file_size) {
  return kPreambleBytes + read_preamble(start, file_size).head_size;
}

Entry decode_head(std::string_view start, uint64_t file_size) {
  const Preamble preamble = read_preamble(start, file_size);
  Reader sections(start.substr(kPreambleBytes));
  return Decoder(sections.take(preamble.head_size), preamble.head_sum).head(preamble.format);
}

Entry decode(std::string_view file) {
  Entry entry = decode_head(file, file.size());
  const graph::Specialization& result = entry.specialization;
  const Preamble preamble = read_preamble(file, file.size());
  Decoder(file.substr(kPreambleBytes + preamble.head_size), preamble.body_sum).body(entry);
  if (entry.operation_count != result.graph->operations.size() ||
      entry.key != key_of(result.model, result.torch_version, *result.graph, entry.format)) {
    throw Damaged("its guards belong to another graph");
  }
  return entry;
}

}  // namespace polytrace::store
