// What a file does about the questions that the model asked of its tensors' layouts.
#pragma once

#include <string>
#include <vector>

#include "trace/generalization.h"

namespace polytrace::torchscript {

// The answers that the file must get too, or refuse the call.
std::vector<trace::LayoutRead> required_layouts(const trace::Generalization& general);
// Those that it may bring about with a copy: `contiguous()` found nothing to do.
std::vector<trace::LayoutRead> assumed_layouts(const trace::Generalization& general);

// True where `tensor` gives the recorded answer: as TorchScript, and for a message.
std::string layout_condition(const trace::LayoutRead& read, const std::string& tensor);
std::string layout_wording(const trace::LayoutRead& read, const std::string& tensor);

}  // namespace polytrace::torchscript
