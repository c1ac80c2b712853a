// The names that a code object uses.
#pragma once

#include <string>
#include <vector>

#include "objects.h"

namespace polytrace::python {

// All are borrowed from the code object or its globals.
struct CodeNames {
  CodeNames(PyCodeObject* code, PyObject* module_globals);

  std::vector<PyObject*> globals;
  std::vector<PyObject*> imports;  // with what it may look up in `sys.modules`
  // Attributes, and string constants that `getattr` could use as one.
  std::vector<PyObject*> attributes;
  // The globals and attributes that it uses for more than reading an attribute of theirs.
  std::vector<PyObject*> handed_on;
  // If it uses `sys.modules`, the attributes that it may read from a module found there.
  std::vector<PyObject*> picked_attributes;
  bool matches_containers;  // it has a `case [...]` or a `case {...}`
};

// Whether the frame's last instruction returned or yielded. Early releases of Python 3.12 tell a
// profile hook of an exception as if None had been returned.
bool is_at_a_return(PyFrameObject* frame);

// "package/file.py:12", from the nearest folder of `sys.path`. The whole path if it is in none.
std::string format_line(PyCodeObject* code, int line);

// The line on which `code` assigns to `name`, or with `or_reads` merely uses it. 0 if none does.
int line_using(PyCodeObject* code, PyObject* name, bool or_reads);

}  // namespace polytrace::python
