// PyTorch's function modes, of which a caller may have one: that of `torch.set_default_device`.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string>

namespace polytrace::python {

// Empty if there is no mode. Throws trace::Refused for any other mode.
std::string default_device();
// A mode steps aside while an operation runs, so an operator written in Python never sees it.
void without_function_modes(c10::function_ref<void()> work);

}  // namespace polytrace::python
