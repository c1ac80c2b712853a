#include "size_builtins.h"

#include <array>
#include <utility>

#include "torch_objects.h"
#include "trace/proxy.h"

namespace polytrace::python::size_builtins {
namespace {

bool is_symbolic(const py::handle& object, bool as_float) {
  const auto number = number_in(object.ptr());
  return number && (as_float ? number->isSymFloat() : number->isSymInt());
}

bool is_below(const py::handle& a, double b) { return a < py::float_(b); }

// Each gives null for what it leaves to the built-in.
py::object int_of(const py::handle& number) {
  if (is_symbolic(number, /*as_float=*/false)) return borrow(number.ptr());
  if (!is_symbolic(number, /*as_float=*/true)) return {};
  return py::module_::import("math").attr(is_below(number, 0) ? "ceil" : "floor")(number);
}

py::object float_of(const py::handle& number) {
  if (!is_symbolic(number, /*as_float=*/false) && !is_symbolic(number, /*as_float=*/true))
    return {};
  return py::module_::import("torch").attr("sym_float")(number);
}

py::object round_of(const py::handle& number) {
  if (!is_symbolic(number, /*as_float=*/true)) return {};
  const py::object floor = py::module_::import("math").attr("floor");
  const py::object whole = floor(number);
  const py::object halves = (number - whole) * py::float_(2.0);
  // A tie goes to the even side.
  return whole + (halves.equal(py::float_(1.0))
                      ? checked(PyNumber_Remainder(whole.ptr(), py::int_(2).ptr()))
                      : floor(halves));
}

py::object len_of(const py::handle& object) {
  if (!is_bare_tensor(object.ptr()) || !trace::Proxy::has_free_sizes(tensor_in(object.ptr())))
    return {};
  return object.attr("size")(0);
}

struct Builtin {
  const char* name;
  py::object (*symbolic)(const py::handle&);
  vectorcallfunc* entry = nullptr;
  vectorcallfunc plain = nullptr;
  PyObject* owner = nullptr;  // of the entry, held while that is replaced
};

// Guarded by the GIL.
std::array<Builtin, 4> builtins{
    {{"int", int_of}, {"float", float_of}, {"round", round_of}, {"len", len_of}}};
bool (*model_is_running)() = nullptr;
PyMethodDef* linspace = nullptr;
PyCFunction plain_linspace = nullptr;

// A method's definition has one type of pointer for every way of calling.
template <class Function>
Function as_function(auto* pointer) {
  return reinterpret_cast<Function>(reinterpret_cast<void (*)()>(pointer));
}

PyObject* call_class(PyObject* type, PyObject* const* given, size_t count, PyObject* names) {
  py::object result;
  without_throwing([&] {
    const auto [args, kwargs] = unpack_call(given, count, names);
    result = checked(PyType_Type.tp_call(type, args.ptr(), kwargs.ptr()));
  });
  return result.release().ptr();
}

template <size_t Index>
PyObject* on_builtin(PyObject* self, PyObject* const* given, size_t count, PyObject* names) {
  const Builtin& builtin = builtins[Index];
  if (PyVectorcall_NARGS(count) == 1 && names == nullptr && model_is_running()) {
    py::object result;
    if (without_throwing([&] { result = builtin.symbolic(given[0]); }) != 0) return nullptr;
    if (result) return result.release().ptr();
  }
  return (builtin.plain != nullptr ? builtin.plain : call_class)(self, given, count, names);
}

// Its schema has a plain `int` for the count, so the symbolic one goes round it.
PyObject* on_linspace(PyObject* self, PyObject* args, PyObject* kwargs) {
  const auto plain = as_function<PyCFunctionWithKeywords>(plain_linspace);
  const bool is_positional = PyTuple_GET_SIZE(args) == 3;
  PyObject* const steps = is_positional       ? PyTuple_GET_ITEM(args, 2)
                          : kwargs != nullptr ? PyDict_GetItemString(kwargs, "steps")
                                              : nullptr;
  if (steps == nullptr || !model_is_running() || !is_symbolic(steps, /*as_float=*/false))
    return plain(self, args, kwargs);
  py::object result;
  without_throwing([&] {
    const trace::PlainArgument count(*without_python_layer(node_in(steps)), "steps");
    const py::dict named = kwargs == nullptr ? py::dict() : py::dict(checked(PyDict_Copy(kwargs)));
    named["steps"] = count.value();
    const py::object ends = checked(PyTuple_GetSlice(args, 0, 2));
    result = checked(plain(self, ends.ptr(), named.ptr()));
  });
  return result.release().ptr();
}

}  // namespace

void install(bool (*is_model_running)()) {
  model_is_running = is_model_running;
  constexpr std::array<vectorcallfunc, 4> kStandIns{on_builtin<0>, on_builtin<1>, on_builtin<2>,
                                                    on_builtin<3>};
  for (size_t i = 0; i < builtins.size(); ++i) {
    Builtin& builtin = builtins[i];
    PyObject* const object = PyDict_GetItemString(PyEval_GetBuiltins(), builtin.name);
    builtin.entry = nullptr;
    if (object == as_object(&PyLong_Type) || object == as_object(&PyFloat_Type)) {
      builtin.entry = &reinterpret_cast<PyTypeObject*>(object)->tp_vectorcall;
    } else if (object != nullptr && PyCFunction_Check(object) &&
               std::string_view(reinterpret_cast<PyCFunctionObject*>(object)->m_ml->ml_name) ==
                   builtin.name) {
      builtin.entry = &reinterpret_cast<PyCFunctionObject*>(object)->vectorcall;
    }
    if (builtin.entry == nullptr) continue;
    builtin.owner = Py_NewRef(object);
    builtin.plain = std::exchange(*builtin.entry, kStandIns[i]);
  }
  const py::object function =
      py::module_::import("torch._C").attr("_VariableFunctions").attr("linspace");
  linspace = reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  plain_linspace = std::exchange(linspace->ml_meth, as_function<PyCFunction>(&on_linspace));
}

void remove() {
  for (Builtin& builtin : builtins) {
    if (builtin.entry != nullptr) *builtin.entry = builtin.plain;
    Py_CLEAR(builtin.owner);
  }
  linspace->ml_meth = plain_linspace;
}

py::object array_method_of(PyObject* size) {
  const bool is_float = is_symbolic(size, /*as_float=*/true);
  const py::object plain = checked(is_float ? PyNumber_Float(size) : PyNumber_Index(size));
  return py::module_::import("numpy").attr("asarray")(plain).attr("__array__");
}

}  // namespace polytrace::python::size_builtins
