// A rewrite is a name, a pattern and a function that proposes the replacement.
//
// The function asks only whether the replacement computes the same. The editor decides whether the
// change is legal, and the backend whether it supports each fused operator in it.
#pragma once

#include <vector>

#include "ir/pattern.h"
#include "ops/backend.h"
#include "polytrace/options.h"

namespace polytrace::passes {

using namespace ir;

struct Context {
  const ops::Backend* backend;  // that of the root
  Precision precision;
  const std::vector<bool>& rounding_sensitive;  // for each value of the tape
};

// Most rewrites are worth making only where a backend takes the root's tensors.
enum class Scope : uint8_t { Backend, Anywhere };

struct Rewrite {
  std::string_view name;
  Pattern pattern;
  bool (*propose)(Match&, const Context&);
  Scope scope = Scope::Backend;
};
using Rewrites = std::vector<Rewrite>;

// The stages, in order. Within one, an earlier rewrite is tried first.
Rewrites canonicalizing();
Rewrites communicating();
Rewrites recognizing();
Rewrites fusing();
Rewrites joining_pointwise();
Rewrites laying_out();

// Turns `x += y` and `silu_(x)` on a private temporary into their pure forms, and counts them.
int make_functional(Program& program);

// For each value, whether its elements reach a comparison, a rounding, a divisor or the like one by
// one, with no layer or reduction in between.
std::vector<bool> find_rounding_sensitive(const Program& program);

}  // namespace polytrace::passes
