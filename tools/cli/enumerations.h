// A graph holds a dtype, a layout or a memory format as a number, as PyTorch's operators take it.
#pragma once

#include <cstdint>
#include <string_view>

namespace polytrace::cli {

// "float32", if that argument of the operator is a dtype and `number` is 6. Empty for a plain
// number.
std::string_view enumerator_name(std::string_view operator_name, size_t argument, int64_t number);

}  // namespace polytrace::cli
