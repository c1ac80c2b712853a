// Runs a model's code again without data, answering from a tape, to find its guards.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <vector>

#include "trace/generalization.h"
#include "trace/host.h"

namespace polytrace::trace {

// Runs the model on the given stand-ins for its input tensors, and returns its outputs.
using RunWithoutData = c10::function_ref<std::vector<c10::IValue>(std::span<const at::Tensor>)>;

// Tries symbolic sizes, then plain ones, which it pins. Throws Refused if neither repeats the tape.
// Puts right the aliases that the tape has guessed.
Generalization generalize(Tape& tape, const Inputs& inputs, Host& host, RunWithoutData run);

}  // namespace polytrace::trace
