// Holds a replay against the model itself.
#pragma once

#include <vector>

#include "polytrace/options.h"
#include "replay/journal.h"
#include "runtime/call.h"

namespace polytrace::runtime {

// Throws trace::Refused for a call that cannot be made twice.
void check_verifiable(const trace::Tape& tape);

// Throws VerificationError if the two differ by more than rounding, to the `coarsest` type that
// went into them.
void verify_value(const c10::IValue& got, const c10::IValue& want, const Options& options,
                  c10::ScalarType coarsest, const std::string& what);

// Undoes the replay, runs the model for the call's result, and throws VerificationError if the
// two differ in an output or in what they wrote.
void verify(Call& call, const Recipe& recipe, std::vector<c10::IValue> replayed,
            replay::Journal& journal, const Options& options, c10::ScalarType coarsest);

}  // namespace polytrace::runtime
