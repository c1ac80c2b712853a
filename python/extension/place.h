// Where the model's code is, in words that lead a user to the line.
#pragma once

#include <string>

#include "objects.h"

namespace polytrace::python {

// The innermost running line that is not PyTorch's or Python's own, as "package/file.py:12".
std::string model_line();

// The same, outside polytrace's frames: the line that calls the model. Empty if there is none.
std::string calling_line();

struct Place {
  std::string line;     // as `model_line` gives it
  std::string callers;  // the way there from the running module's own code
  py::object module;    // null unless a submodule is running
};

// Runs no Python code.
Place current_place();

// "the CrossAttention `blocks.1.attention`". Either may be null.
std::string describe_submodule(PyObject* root, PyObject* module);

}  // namespace polytrace::python
