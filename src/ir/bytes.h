// Builds keys out of plain values.
#pragma once

#include <string>

namespace polytrace::ir {

template <class Plain>
void append_bytes(std::string& key, const Plain& value) {
  key.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace polytrace::ir
