// Specializations to store, made without a model.
#pragma once

#include <string>

#include "graph/specialization.h"

namespace polytrace::store::testing {

using graph::Operand;
using guards::Expr;
using Kind = Operand::Kind;

inline Operand number(Expr value) { return {Kind::Number, 0, std::move(value)}; }

// Has every kind of operand. Its one input is a matrix, and `rows` stands for its first size.
inline graph::Graph sample_graph(const Expr& rows) {
  const graph::TensorType matrix{"float32", "cpu", 2};
  const Operand sizes{Kind::List, 0, {}, "", {number(rows * 2), number(-1)}};
  const Operand ratio = number(Expr::make(guards::Op::TrueDiv, {rows, 3}));
  return {{matrix},
          {{1, matrix}},
          {{"aten::mm", {{Kind::Value, 0}, {Kind::Value, 1}}, {{Kind::Value, 2}}},
           {"aten::view", {{Kind::Value, 2}, sizes}, {{Kind::Value, 3}}, "autocast"},
           {"test::all",
            {{},
             {Kind::Slot},
             {Kind::Literal},
             {Kind::Generator, -1},
             {Kind::Text, 0, {}, "nearest"},
             number(Expr::constant(true)),
             ratio},
            {},
            "",
            true}},
          {{Kind::Value, 3}},
          "tensor"};
}

// Admits the matrices whose rows leave `remainder` when divided by 100000.
inline graph::Specialization sample(int64_t remainder = 4, std::string model = "Net.forward") {
  const Expr rows = Expr::symbol(0);
  const auto graph = std::make_shared<const graph::Graph>(sample_graph(rows));
  return {std::move(model),
          "2.16.0",
          {"x"},
          {remainder, 8},
          {{eq(mod(rows, 100000), remainder), "net.py:7"},
           {le(max(floor_div(Expr::symbol(1), 2), 3), 512), "net.py:9"}},
          graph,
          hash(*graph),
          0,
          {{7, "seven"}, {uint64_t{1} << 63, std::string("\0\xff", 2)}}};
}

}  // namespace polytrace::store::testing
