#include "size_disguise.h"

#include <frameobject.h>
#include <opcode.h>
#include <torch/csrc/utils/python_symnode.h>

#include <algorithm>
#include <array>
#include <utility>

#include "bytecode.h"
#include "detours.h"
#include "policy.h"
#include "size_builtins.h"
#include "trace/interception.h"
#include "trace/proxy.h"
#include "watch.h"

namespace polytrace::python {
namespace {

thread_local SizeDisguise* current_disguise = nullptr;

py::object code_running_in(PyFrameObject* frame) {
  return checked(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
}

bool implements_symbolic_numbers(std::string_view module) {
  return module == "torch" || module.starts_with("torch.fx.experimental.");
}

bool names_array_method(PyFrameObject* frame) {
  const py::object code = code_running_in(frame);
  const CodeNames names(reinterpret_cast<PyCodeObject*>(code.ptr()), globals_of(frame));
  return std::ranges::count(names.attributes, "__array__", text_of) != 0;
}

bool compares_by_identity(const py::object& code) {
  const py::object bytes = checked(PyCode_GetCode(reinterpret_cast<PyCodeObject*>(code.ptr())));
  const auto* units = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
  for (Py_ssize_t offset = 0; offset < PyBytes_GET_SIZE(bytes.ptr()); offset += 2) {
    if (units[offset] == IS_OP) return true;
  }
  return false;
}

}  // namespace

// The interpreter's slots are the same for all threads, so they are replaced only while some thread
// is in a pass, and change nothing for the others. Guarded by the GIL.
struct SizeDisguise::Hooks {
  static inline int passes = 0;
  static inline std::array<PyTypeObject*, 2> classes{};  // SymInt and SymFloat, whose slots agree
  static inline PyCFunctionObject* isinstance = nullptr;
  static inline vectorcallfunc real_type = nullptr;
  static inline vectorcallfunc real_isinstance = nullptr;
  static inline getattrofunc real_attribute = nullptr;
  static inline richcmpfunc real_compare = nullptr;

  static void install() {
    const py::object builtins = py::module_::import("builtins");
    const py::object function = builtins.attr("isinstance");
    classes = {reinterpret_cast<PyTypeObject*>(torch::get_symint_class().ptr()),
               reinterpret_cast<PyTypeObject*>(torch::get_symfloat_class().ptr())};
    if (passes++ > 0) return;
    size_builtins::install(is_model_running);
    real_type = std::exchange(PyType_Type.tp_vectorcall, on_type);
    for (PyTypeObject* symbolic : classes) {
      real_attribute = std::exchange(symbolic->tp_getattro, on_attribute);
      real_compare = std::exchange(symbolic->tp_richcompare, on_compare);
    }
    if (!PyCFunction_Check(function.ptr())) return;
    isinstance = reinterpret_cast<PyCFunctionObject*>(function.inc_ref().ptr());
    real_isinstance = std::exchange(isinstance->vectorcall, on_isinstance);
  }

  static void remove() {
    if (--passes > 0) return;
    size_builtins::remove();
    PyType_Type.tp_vectorcall = real_type;
    for (PyTypeObject* symbolic : classes) {
      symbolic->tp_getattro = real_attribute;
      symbolic->tp_richcompare = real_compare;
    }
    if (isinstance == nullptr) return;
    isinstance->vectorcall = real_isinstance;
    Py_CLEAR(isinstance);
  }

  static bool is_model_running() {
    return current_disguise != nullptr && current_disguise->in_pytorch_ == nullptr &&
           !trace::Interception::hidden();
  }

  // The type that `object` must seem to have to the code that is running, or null for its own.
  static PyObject* disguise_of(PyObject* object) {
    const bool is_int = Py_TYPE(object) == classes[0];
    if ((!is_int && Py_TYPE(object) != classes[1]) || !is_model_running()) return nullptr;
    return as_object(is_int ? &PyLong_Type : &PyFloat_Type);
  }

  static PyObject* on_type(PyObject* self, PyObject* const* given, size_t count, PyObject* names) {
    const bool is_question = PyVectorcall_NARGS(count) == 1 && names == nullptr;
    PyObject* plain = is_question ? disguise_of(given[0]) : nullptr;
    return plain != nullptr ? Py_NewRef(plain) : real_type(self, given, count, names);
  }

  // `__class__` makes a size an instance of `int`, and this keeps it from being one of `SymInt`.
  static PyObject* on_isinstance(PyObject* self, PyObject* const* given, size_t count,
                                 PyObject* names) {
    PyObject* answer = real_isinstance(self, given, count, names);
    PyObject* plain = answer == Py_True ? disguise_of(given[0]) : nullptr;
    if (plain == nullptr) return answer;
    Py_DECREF(answer);
    const int by_own_type = PyObject_IsSubclass(as_object(Py_TYPE(given[0])), given[1]);
    if (by_own_type == 0) Py_RETURN_TRUE;
    const int by_plain_type = by_own_type < 0 ? -1 : PyObject_IsSubclass(plain, given[1]);
    return by_plain_type < 0 ? nullptr : PyBool_FromLong(by_plain_type);
  }

  static PyObject* on_attribute(PyObject* number, PyObject* name) {
    if (current_disguise != nullptr) current_disguise->latest_ = borrow(number);
    PyObject* plain = disguise_of(number);
    // PyTorch's C++ reads `node` from within the model's frames.
    if (plain == nullptr || text_of(name) == "node") return real_attribute(number, name);
    if (text_of(name) == "__class__") return Py_NewRef(plain);
    // NumPy asks from C. The model itself might only be telling arrays from numbers.
    if (text_of(name) == "__array__" && !names_array_method(PyEval_GetFrame())) {
      py::object method;
      without_throwing([&] { method = size_builtins::array_method_of(number); });
      return method.release().ptr();
    }
    if (_PyType_Lookup(Py_TYPE(number), name) != nullptr ||
        _PyType_Lookup(reinterpret_cast<PyTypeObject*>(plain), name) != nullptr) {
      const auto report = [&] {
        current_disguise->fail(model_line(), c10::str("asks for a size's `", text_of(name), "`"));
      };
      if (without_throwing(report) != 0) return nullptr;
    }
    return real_attribute(number, name);
  }

  // Nothing sees `is True`, so a comparison is decided at once.
  static PyObject* on_compare(PyObject* number, PyObject* other, int operation) {
    PyObject* result = real_compare(number, other, operation);
    if (result == nullptr || disguise_of(number) == nullptr ||
        as_object(Py_TYPE(result)) != torch::get_symbool_class().ptr()) {
      return result;
    }
    const int answer = PyObject_IsTrue(result);
    Py_DECREF(result);
    return answer < 0 ? nullptr : PyBool_FromLong(answer);
  }

  // A profile hook also keeps the interpreter from its shortcuts around `type` and `isinstance`.
  static int on_event(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
    SizeDisguise* disguise = current_disguise;
    if (disguise == nullptr || (event != PyTrace_CALL && event != PyTrace_RETURN) ||
        (disguise->in_pytorch_ != nullptr && disguise->in_pytorch_ != frame)) {
      return 0;
    }
    return without_throwing([&] {
      if (event == PyTrace_RETURN)
        return disguise->on_return(
            frame, argument == nullptr || (argument == Py_None && !is_at_a_return(frame)));
      Detours::stop_at_miss();
      if (implements_symbolic_numbers(text_of(module_name_of(frame)))) {
        disguise->in_pytorch_ = frame;
      }
    });
  }
};

SizeDisguise::SizeDisguise(std::span<const at::Tensor> stand_ins,
                           std::optional<trace::Refusal>& failure, PendingInterrupt& interrupt)
    : failure_(failure),
      interrupt_(interrupt),
      is_symbolic_(std::ranges::any_of(stand_ins, &trace::Proxy::has_free_sizes)),
      outer_hook_(PyThreadState_Get()->c_profilefunc),
      outer_hook_argument_(borrow(PyThreadState_Get()->c_profileobj)) {
  Hooks::install();
  current_disguise = this;
  set_profile_hook(Hooks::on_event, nullptr, interrupt_);
}

SizeDisguise::~SizeDisguise() {
  set_profile_hook(outer_hook_, outer_hook_argument_.ptr(), interrupt_);
  current_disguise = nullptr;
  Hooks::remove();
}

void SizeDisguise::on_return(PyFrameObject* frame, bool raised) {
  if (std::exchange(in_pytorch_, nullptr) != frame) return check_identities(frame);
  if (!raised || !is_symbolic_) return;
  // A plain number may have raised nothing, and the model may catch the error.
  const auto function = code_running_in(frame).attr("co_qualname").cast<std::string>();
  if (function == "__getattr__") return;  // of the module `torch`
  const auto caller =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  // PyTorch keeps sizes unhashable for einops, which then does the same without its cache.
  if (caller && function == "SymInt.__hash__" &&
      text_of(module_name_of(reinterpret_cast<PyFrameObject*>(caller.ptr())))
          .starts_with("einops.")) {
    return;
  }
  fail(model_line(), "needs a size as a plain number");
}

void SizeDisguise::check_identities(PyFrameObject* frame) {
  const py::object code = code_running_in(frame);
  auto known = identities_.find(code.ptr());
  if (known == identities_.end()) {
    py::object comparisons;
    if (compares_by_identity(code) && !policy::is_library(module_name_of(frame))) {
      comparisons = py::module_::import("polytrace._identity").attr("comparisons_in")(code);
    }
    known = identities_.emplace(code.ptr(), std::pair(code, std::move(comparisons))).first;
  }
  if (!known->second.second) return;
  const py::handle running(reinterpret_cast<PyObject*>(frame));
  for (const py::handle comparison : known->second.second) {
    comparison.attr("guard_layouts")(running);
    if (is_symbolic_ && comparison.attr("may_be_of_sizes")(running).cast<bool>()) {
      latest_ = {};
      fail(format_line(reinterpret_cast<PyCodeObject*>(code.ptr()),
                       comparison.attr("line").cast<int>()),
           "compares a size with `is`");
    }
  }
}

// The sizes will be pinned, and their guards quote the source.
void SizeDisguise::fail(const std::string& line, const std::string& cause) {
  const std::string source = line + ", which " + cause;
  want_plain(std::exchange(latest_, {}), source);
  if (!failure_) failure_ = {trace::Reason::NotRepeatable, "it " + cause, source};
}

void SizeDisguise::want_plain(const py::object& size, const std::string& source) {
  if (!size) return;
  const py::error_scope pending;
  const py::object attributes = instance_dict(size.ptr());
  const py::handle node = PyDict_GetItemString(attributes.ptr(), "node");
  if (node && py::isinstance<c10::SymNodeImpl>(node))
    trace::want_plain(*node.cast<c10::SymNode>(), source);
}

}  // namespace polytrace::python
