// Runs polytrace's own work. Whatever goes wrong in it becomes a reason to run eagerly.
#pragma once

#include <optional>

#include "log/first_line.h"
#include "runtime/call.h"

namespace polytrace::runtime {

template <class Work>
std::optional<trace::Refusal> attempt(Call& call, Work&& work) {
  try {
    work();
    return std::nullopt;
  } catch (const trace::Refused& refused) {
    return refused.refusal;
  } catch (const std::exception& error) {
    call.note_error(error);
    return trace::Refusal{trace::Reason::InternalError, log::first_line(error.what()), {}};
  }
}

}  // namespace polytrace::runtime
