// A tape is the program of one real run, before any rewrite.
#pragma once

#include "ir/program.h"
#include "rules/shape_rules.h"

namespace polytrace::trace {

using namespace ir;
using rules::Shape;
using Tape = Program;

}  // namespace polytrace::trace
