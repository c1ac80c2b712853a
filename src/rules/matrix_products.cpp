// Matrix products and einsum.
#include <algorithm>
#include <map>
#include <sstream>
#include <string>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shape multiply(const Query& query, const Shape& left, const Shape& right) {
  const size_t left_dims = std::min<size_t>(left.size(), 2);
  const size_t right_dims = std::min<size_t>(right.size(), 2);
  query.require_equal(from_end(left, 1), from_end(right, right_dims));
  Shape result = query.broadcast(without_last(left, left_dims), without_last(right, right_dims));
  if (left_dims == 2) result.push_back(from_end(left, 2));
  if (right_dims == 2) result.push_back(from_end(right, 1));
  return result;
}

Shape multiply_without_broadcast(const Query& query, const Shape& left, const Shape& right) {
  if (left.size() == 3) query.require_equal(left[0], right.at(0));
  return multiply(query, left, right);
}

Shapes matmul(const Query& query) { return {multiply(query, query.shape(0), query.shape(1))}; }

Shapes mm(const Query& query) {
  return {multiply_without_broadcast(query, query.shape(0), query.shape(1))};
}

Shapes addmm(const Query& query) {
  const Shape result = multiply_without_broadcast(query, query.shape(1), query.shape(2));
  query.require_expands(query.shape(0), result);
  return {result};
}

Shapes linear(const Query& query) {
  const Shape& weight = query.shape("weight");
  const Shape result = multiply(query, query.shape("input"), {weight.rbegin(), weight.rend()});
  if (query.has("bias")) query.require_expands(query.shape("bias"), result);
  return {result};
}

Shapes outer(const Query& query) { return {{query.shape(0).at(0), query.shape(1).at(0)}}; }

// The sizes that the operands of an einsum give to its labels.
struct Labels {
  std::map<char, Expr> sizes;
  std::map<char, int> uses;
  Shape ellipsis;

  void read(const Query& query, std::string_view subscripts, const Shape& operand) {
    auto size = operand.begin();
    for (const char label : subscripts) {
      if (label == '.') {
        const auto end = size + (std::ssize(operand) - std::ssize(subscripts) + 1);
        ellipsis = query.broadcast(ellipsis, Shape(size, end));
        size = end;
      } else {
        sizes[label] = uses[label]++ == 0 ? *size : query.broadcast(sizes[label], *size);
        ++size;
      }
    }
  }

  std::string implicit_output() const {
    std::string output = ".";
    for (const auto& [label, count] : uses) {
      if (count == 1) output += label;
    }
    return output;
  }
};

Shapes einsum(const Query& query) {
  // Without spaces, and with one dot for an ellipsis.
  std::string equation;
  for (const char symbol : query.text("equation")) {
    if (symbol != ' ' && (symbol != '.' || !equation.ends_with('.'))) equation += symbol;
  }
  const size_t arrow = equation.find("->");
  std::istringstream inputs(equation.substr(0, arrow));
  Labels labels;
  for (const Shape* operand : query.shapes("tensors")) {
    std::string subscripts;
    std::getline(inputs, subscripts, ',');
    labels.read(query, subscripts, *operand);
  }
  Shape result;
  for (const char label :
       arrow == std::string::npos ? labels.implicit_output() : equation.substr(arrow + 2)) {
    if (label == '.') {
      result.insert(result.end(), labels.ellipsis.begin(), labels.ellipsis.end());
    } else {
      result.push_back(labels.sizes.at(label));
    }
  }
  return {result};
}

}  // namespace

Rules matrix_product_rules() {
  return {
      {matmul, "matmul linalg_matmul"},
      {mm, "mm bmm mv dot"},
      {addmm, "addmm addmm_ baddbmm baddbmm_ addmv"},
      {linear, "linear"},
      {outer, "outer ger"},
      {einsum, "einsum"},
  };
}

}  // namespace polytrace::rules
