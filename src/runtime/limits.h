// The bounds on what one wrapped function remembers, and on how often it is watched.
#pragma once

#include <cstddef>

namespace polytrace::runtime::limits {

inline constexpr size_t kBindings = 64;
inline constexpr size_t kAnswersForOneCall = 4;
inline constexpr size_t kSpecializations = 64;
inline constexpr size_t kDerivations = 32;
inline constexpr size_t kConfirmedSizes = 1024;  // of one specialization
inline constexpr size_t kStates = 4;
inline constexpr size_t kPrecedents = 8192;
inline constexpr size_t kSharedPlans = 32;
inline constexpr size_t kFallbackKinds = 32;

inline constexpr size_t kCallFamilies = 64;
inline constexpr int kWatchesBeforeBackoff = 3;
inline constexpr int kLongestGap = 256;
// In a row. Past these, the model's value guards count as a read of values, and a call with new
// numbers is bound only when it comes again.
inline constexpr int kNewAnswers = 4;
inline constexpr int kCallsWithoutReplay = 8;
// Watching pauses once this much has been spent without a replay. A new size or number costs 1,
// and a recording or a changed state costs kCostOfDiscovery.
inline constexpr int kFruitlessBudget = 384;
inline constexpr int kCostOfDiscovery = 16;

}  // namespace polytrace::runtime::limits
