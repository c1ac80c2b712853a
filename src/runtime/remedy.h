// What a user can do about each reason for running eagerly.
#pragma once

#include <string_view>

#include "trace/refusal.h"

namespace polytrace::runtime {

constexpr std::string_view remedy_for(trace::Reason reason) {
  using enum trace::Reason;
  switch (reason) {
    case ReadsValues:
      return "Keep the value in a tensor, as with torch.where, or read it outside the model. If "
             "this is a step cache, it has to read, so weigh the steps that it saves against this "
             "share.";
    case SizeDependsOnValues:
      return "Keep the size fixed, as with torch.where in place of a mask, or do this outside the "
             "model.";
    case ChangesState:
      return "Return the value in place of storing it, or remove the hook, step cache or "
             "offloading that does this.";
    case ImpureCall:
      return "Make that call outside the model and pass its result in, or turn off the hook, "
             "offloading or setting that leads to it.";
    case UnguardableState:
      return "Keep that object out of the model's reach, and pass in what the model needs of it.";
    case UnknownTensor:
      return "Pass the tensor in as an argument, or register it as a buffer.";
    case UnsupportedTensor:
      return "Make it a plain dense tensor before the call.";
    case UnsupportedArgument:
      return "Pass tensors, numbers, strings and plain containers of them.";
    case UnsupportedResult:
      return "Return tensors, numbers, strings and plain containers of them.";
    case UnsupportedOperation:
      return "Write that line with other operations, or move it out of the model.";
    case ForeignMode:
      return "Call the model outside that tool, or wrap only the parts that it leaves alone.";
    case NotRepeatable:
      return "Make that line depend on nothing but the arguments and the model's attributes.";
    case NeverReplayed:
      return "Pass what changes from call to call as a tensor, or wrap the part that repeats.";
    case InternalError:
      return "The result is still eager's. Please report this message.";
    case NeedsGradients:  // Its detail says what to do, in the caller's language.
    case TooSmall:
    case ModelRaised:
      break;
  }
  return {};
}

inline constexpr std::string_view kRemedyForConfirmations =
    "Pass what changes from call to call as a tensor, and use fewer distinct sizes.";

}  // namespace polytrace::runtime
