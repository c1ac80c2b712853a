// A model may try an operation, and take another way if there is no memory for it. So one is put
// off only while there is room to spare.
#pragma once

#include <c10/core/Device.h>

#include <cstddef>

namespace polytrace::follow {

class Room {
 public:
  // For a result and a kernel's scratch space, beside `live_bytes` that are yet to be allocated.
  bool is_left_for(c10::Device device, size_t result_bytes, size_t live_bytes);
  // Something has been allocated since.
  void forget() { known_bytes_ = 0; }

 private:
  size_t known_bytes_ = 0;
};

}  // namespace polytrace::follow
