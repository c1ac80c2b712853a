#include "torch_objects.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

namespace polytrace::python {

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

bool is_plain_tensor(PyObject* object) {
  if (THPVariable_CheckExact(object)) return true;
  const py::object disabled = py::module_::import("torch._C").attr("_disabled_torch_function_impl");
  return disabled.is(py::object(py::type::handle_of(object).attr("__torch_function__")));
}

bool has_attributes(PyObject* tensor) {
  PyObject** dict = _PyObject_GetDictPtr(tensor);
  return dict != nullptr && *dict != nullptr && PyDict_GET_SIZE(*dict) != 0;
}

bool is_bare_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) && !has_attributes(object);
}

const at::Tensor& tensor_in(PyObject* object) { return THPVariable_Unpack(object); }

bool is_generator(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPGeneratorClass));
}

const at::Generator& generator_in(PyObject* object) {
  return reinterpret_cast<THPGenerator*>(object)->cdata;
}

std::optional<c10::Device> device_in(PyObject* object) {
  if (!THPDevice_Check(object)) return std::nullopt;
  return reinterpret_cast<THPDevice*>(object)->device;
}

bool is_torch_singleton(PyObject* object) {
  const std::string_view type = Py_TYPE(object)->tp_name;
  return THPDtype_Check(object) || type == "torch.layout" || type == "torch.memory_format";
}

std::optional<c10::IValue> number_in(PyObject* object) {
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? std::optional<c10::IValue>(value) : std::nullopt;
  }
  const py::handle type = py::type::handle_of(object);
  if (type.is(torch::get_symint_class())) return py::cast<c10::SymInt>(object);
  if (type.is(torch::get_symfloat_class())) return py::cast<c10::SymFloat>(object);
  if (type.is(torch::get_symbool_class())) return py::cast<c10::SymBool>(object);
  return std::nullopt;
}

c10::SymNode node_in(PyObject* symbolic) {
  return py::handle(symbolic).attr("node").cast<c10::SymNode>();
}

c10::SymNode without_python_layer(c10::SymNode node) {
  auto* layer = dynamic_cast<torch::impl::PythonSymNodeImpl*>(node.get());
  if (layer == nullptr) return node;
  const py::gil_scoped_acquire gil;
  const py::handle inner = layer->getPyObj();
  return py::isinstance<c10::SymNodeImpl>(inner) ? inner.cast<c10::SymNode>() : node;
}

py::object to_python(const c10::IValue& value) {
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  return py::cast(value.toTensor());
}

}  // namespace polytrace::python
