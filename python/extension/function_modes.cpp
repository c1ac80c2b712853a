#include "function_modes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>

#include "objects.h"
#include "trace/refusal.h"

namespace polytrace::python {

std::string default_device() {
  if (!at::impl::torch_function_mode_enabled()) return {};
  const py::object device = py::module_::import("polytrace._policy").attr("default_device")();
  if (device.is_none())
    throw trace::Refused(trace::Reason::ForeignMode, "a torch function mode is active");
  return device.cast<std::string>();
}

void without_function_modes(c10::function_ref<void()> work) {
  using Modes = at::impl::PythonTorchFunctionTLS;
  if (Modes::stack_len() == 0) return work();
  const auto restore =
      c10::make_scope_exit([outer = Modes::get_state()] { Modes::set_state(outer); });
  while (Modes::stack_len() > 0) Modes::pop_stack();
  work();
}

}  // namespace polytrace::python
