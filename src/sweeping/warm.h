// Takes a wrapped model through a list of sizes, or through all of its branches.
#pragma once

#include "sweeping/model.h"
#include "sweeping/sweep.h"

namespace polytrace::sweeping {

// Watches a call again while the reason for its fallback may pass.
runtime::WatchResult settle(c10::function_ref<runtime::WatchResult()> watch);

// With `for_one_file`, throws std::runtime_error if a size falls back or has other numbers.
std::vector<Hole> warm(const Model& model, const Sizes& sizes, bool for_one_file);

// The listed sizes, or else those at which `model` and `subject` take their branches. They are
// wrapped for this alone, and strictly. `subject` is null unless its code can be explored.
Itinerary itinerary_for(const Model& model, const Model* subject, const Sizes& sizes);

// A subject that calls one of `functions`, and so has to be replayed.
Subject wrapped_subject(const std::string& model, std::function<Example(const Size&)> example_at,
                        const std::vector<const runtime::Function*>& functions);

// The guards of the call at the first size that the second breaks, with their source lines.
std::string branch_between(const Model& model, const Size& first, const Size& second);

}  // namespace polytrace::sweeping
