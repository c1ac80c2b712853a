// PyTorch's Python objects as C++ ones. The only user of its heavy Python headers.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>

#include <optional>

namespace polytrace::python {

namespace py = pybind11;

bool is_tensor(PyObject* object);
// Its class, which is Tensor or a subclass, leaves every operation to PyTorch.
bool is_plain_tensor(PyObject* object);
bool has_attributes(PyObject* tensor);
// A Tensor or a Parameter that is nothing but its data and metadata.
bool is_bare_tensor(PyObject* object);
const at::Tensor& tensor_in(PyObject* object);

bool is_generator(PyObject* object);
const at::Generator& generator_in(PyObject* object);

std::optional<c10::Device> device_in(PyObject* object);
// A dtype, a layout or a memory format: immutable, and one object for each value.
bool is_torch_singleton(PyObject* object);

// An int that fits 64 bits, a float or a bool, of exactly that type or symbolic.
std::optional<c10::IValue> number_in(PyObject* object);
// What a SymInt, SymFloat or SymBool holds.
c10::SymNode node_in(PyObject* symbolic);
// PyTorch wraps the node of a SymFloat that passes from Python to C++, even one made in C++.
c10::SymNode without_python_layer(c10::SymNode node);
// A tensor or a plain number.
py::object to_python(const c10::IValue& value);

}  // namespace polytrace::python
