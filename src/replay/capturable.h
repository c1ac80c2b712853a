// Finds the part of a plan that a CUDA graph can hold.
#pragma once

#include <string>
#include <vector>

#include "ir/program.h"

namespace polytrace::replay {

// The nodes from `first` to the end. Those before run as usual on every call: they bring a
// timestep over from the CPU, ask about a mask, draw noise or write to an argument.
struct Capturable {
  std::string obstacle;  // why it is not worth capturing, or empty
  size_t first = 0;
  std::vector<ir::ValueId> arguments;  // made before it, and copied in for each launch
  std::vector<ir::ValueId> weights;    // read where they lie
  std::vector<ir::ValueId> results;    // the plan's outputs among what it makes
};

Capturable find_capturable(const ir::Program& program, c10::Device device);

}  // namespace polytrace::replay
