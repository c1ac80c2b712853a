#include "place.h"

#include <c10/util/StringUtil.h>
#include <frameobject.h>

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "bytecode.h"
#include "policy.h"

namespace polytrace::python {
namespace {

constexpr size_t kMostFramesBetween = 2;

// A running frame, which the stack keeps alive.
struct Frame {
  PyFrameObject* object;

  explicit operator bool() const { return object != nullptr; }
  Frame back() const {
    PyFrameObject* const outer = PyFrame_GetBack(object);
    Py_XDECREF(outer);
    return {outer};
  }
  PyCodeObject* code() const {
    PyCodeObject* const found = PyFrame_GetCode(object);
    Py_DECREF(found);
    return found;
  }
  std::string_view module() const { return text_of(module_name_of(object)); }
  std::string_view package() const { return module().substr(0, module().find('.')); }
  bool is_polytraces() const { return module().starts_with("polytrace."); }
  bool is_library() const { return policy::is_library(module_name_of(object)); }
  bool is_forward() const { return text_of(code()->co_name) == "forward"; }
  bool calls_a_module() const {
    return text_of(code()->co_qualname) == "Module._wrapped_call_impl";
  }
  std::string line() const { return format_line(code(), PyFrame_GetLineNumber(object)); }
  std::string text() const { return c10::str(text_of(code()->co_name), " (", line(), ")"); }

  // On Python 3.11 this keeps the frame's variables alive until it returns.
  py::object self() const {
#if PY_VERSION_HEX >= 0x030C0000
    return checked(PyFrame_GetVarString(object, "self"));
#else
    return borrow(PyDict_GetItemString(checked(PyFrame_GetLocals(object)).ptr(), "self"));
#endif
  }
};

// `frames` lead outwards from the line to the call of its module. The inner workings of the
// package in which they start are left out, unless that is the model's.
std::string describe_callers(std::vector<Frame> frames) {
  if (frames.empty()) return "";
  auto own = std::ranges::find_if(frames, &Frame::is_forward);
  if (own == frames.end()) --own;
  if (own == frames.begin()) return "";
  std::vector<std::string> parts;
  for (auto frame = frames.begin() + 1; frame != own && parts.size() < kMostFramesBetween;
       ++frame) {
    if (frame->package() != frames[0].package() || frame->package() == own->package())
      parts.push_back(frame->text());
  }
  parts.push_back(own->text());
  return "from " + c10::Join(", ", parts);
}

bool find_path(PyObject* from, PyObject* module, std::unordered_set<PyObject*>& seen,
               std::vector<std::string_view>& path) {
  if (from == module) return true;
  const py::object attributes = seen.insert(from).second ? instance_dict(from) : py::object();
  PyObject* children = attributes ? PyDict_GetItemString(attributes.ptr(), "_modules") : nullptr;
  if (children == nullptr || !PyDict_Check(children)) return false;
  PyObject* name = nullptr;
  PyObject* child = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(children, &position, &name, &child) != 0;) {
    path.push_back(text_of(name));
    if (find_path(child, module, seen, path)) return true;
    path.pop_back();
  }
  return false;
}

}  // namespace

std::string model_line() {
  Frame innermost{};
  for (Frame at{PyEval_GetFrame()}; at && !at.is_polytraces(); at = at.back()) {
    if (!at.is_library()) return at.line();
    const bool is_layer = at.module().starts_with("torch.nn.modules.");
    if ((!innermost || is_layer) && at.module() != "torch.nn.modules.module") innermost = at;
  }
  return innermost ? innermost.line() : "";
}

std::string calling_line() {
  Frame at{PyEval_GetFrame()};
  // Hook libraries put their own frames between a call and its forward.
  while (at && (at.is_library() || at.module().find(".hooks") != std::string_view::npos))
    at = at.back();
  return at ? at.line() : "";
}

Place current_place() {
  Place place{model_line()};
  std::vector<Frame> frames;
  for (Frame at{PyEval_GetFrame()}; at && !at.is_polytraces(); at = at.back()) {
    if (!at.is_library()) frames.push_back(at);
    if (!at.calls_a_module()) continue;
    place.module = at.self();
    break;
  }
  place.callers = describe_callers(std::move(frames));
  return place;
}

std::string describe_submodule(PyObject* root, PyObject* module) {
  if (module == nullptr || module == root) return "";
  std::unordered_set<PyObject*> seen;
  std::vector<std::string_view> path;
  const bool is_found = root != nullptr && find_path(root, module, seen, path);
  return "the " + class_name(module) + (is_found ? " `" + c10::Join(".", path) + "`" : "");
}

}  // namespace polytrace::python
