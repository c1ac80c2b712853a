// Every reason for which a call runs eagerly.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace polytrace::trace {

enum class Reason : uint8_t {
  NeedsGradients,
  ReadsValues,
  SizeDependsOnValues,
  ChangesState,
  ImpureCall,
  UnguardableState,
  UnknownTensor,
  UnsupportedTensor,
  UnsupportedArgument,
  UnsupportedResult,
  UnsupportedOperation,
  ForeignMode,
  NotRepeatable,
  NeverReplayed,
  TooSmall,
  ModelRaised,
  InternalError,
};

constexpr std::string_view describe(Reason reason) {
  switch (reason) {
    case Reason::NeedsGradients:
      return "the call needs gradients";
    case Reason::ReadsValues:
      return "the model reads a tensor's values";
    case Reason::SizeDependsOnValues:
      return "a result's size may depend on a tensor's values";
    case Reason::ChangesState:
      return "the model changes state";
    case Reason::ImpureCall:
      return "the model makes a call that may have side effects";
    case Reason::UnguardableState:
      return "the model can reach state that cannot be guarded";
    case Reason::UnknownTensor:
      return "a tensor comes from neither the arguments nor the model";
    case Reason::UnsupportedTensor:
      return "a tensor is not a plain dense one";
    case Reason::UnsupportedArgument:
      return "an argument cannot be guarded";
    case Reason::UnsupportedResult:
      return "the result cannot be rebuilt";
    case Reason::UnsupportedOperation:
      return "an operation cannot be taped";
    case Reason::ForeignMode:
      return "another tool is intercepting the call";
    case Reason::NotRepeatable:
      return "the model does not repeat itself when run without data";
    case Reason::NeverReplayed:
      return "the model keeps being watched and is never replayed";
    case Reason::TooSmall:
      return "it is too small to be worth its checks";
    case Reason::ModelRaised:
      return "the model raised an error";
    case Reason::InternalError:
      return "polytrace failed";
  }
  return {};
}

struct Refusal {
  Reason reason;
  std::string detail;
  std::string source;     // "package/file.py:12"
  bool is_setup = false;  // the model filled in state that it lacked, as it may do only once
  std::string trail;      // how the model came there: "from forward (net.py:8), in the Block `b`"

  std::string text() const {
    return std::string(describe(reason)) + (detail.empty() ? "" : ": " + detail) +
           (source.empty() ? "" : "  (" + source + ")");
  }
};

// Thrown between polytrace's own stages, never through the model's code.
struct Refused : std::runtime_error {
  explicit Refused(Refusal why) : std::runtime_error(why.text()), refusal(std::move(why)) {}
  Refused(Reason reason, std::string detail) : Refused(Refusal{reason, std::move(detail), {}}) {}

  Refusal refusal;
};

}  // namespace polytrace::trace
