#include "objects.h"

#include <structmember.h>

#include <algorithm>
#include <bit>

#include "torch_objects.h"

namespace polytrace::python {
namespace {

// Every class made by a `class` statement shares one traversal function.
bool is_python_class(const PyTypeObject* type) {
  static const traverseproc shared = [] {
    const py::object sample =
        py::handle(as_object(&PyType_Type))("Sample", py::tuple(), py::dict());
    return reinterpret_cast<PyTypeObject*>(sample.ptr())->tp_traverse;
  }();
  return type->tp_traverse == shared && (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) == 0;
}

void append_pairs(PyObject* dict, std::vector<py::object>& pairs) {
  if (PyODict_Check(dict)) {
    for (const py::handle key : checked(PyODict_Type.tp_iter(dict))) {
      pairs.push_back(borrow(key.ptr()));
      pairs.push_back(checked(Py_XNewRef(PyDict_GetItemWithError(dict, key.ptr()))));
    }
    return;
  }
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
    pairs.push_back(borrow(key));
    pairs.push_back(borrow(value));
  }
}

bool same_values(const std::vector<py::object>& a, const std::vector<py::object>& b) {
  return std::ranges::equal(
      a, b, [](const py::object& x, const py::object& y) { return same_value(x.ptr(), y.ptr()); });
}

}  // namespace

py::object checked(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

void checked(int status) {
  if (status < 0) throw py::error_already_set();
}

int without_throwing(c10::function_ref<void()> work) {
  try {
    work();
    return 0;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return -1;
}

std::string_view text_of(PyObject* string) {
  Py_ssize_t size = 0;
  const char* text = string != nullptr && PyUnicode_Check(string)
                         ? PyUnicode_AsUTF8AndSize(string, &size)
                         : nullptr;
  if (text != nullptr) return {text, static_cast<size_t>(size)};
  if (string != nullptr && PyUnicode_Check(string)) PyErr_Clear();  // a lone surrogate
  return {};
}

std::pair<py::tuple, py::dict> unpack_call(PyObject* const* arguments, size_t count,
                                           PyObject* names, Py_ssize_t skipped) {
  const Py_ssize_t positional = PyVectorcall_NARGS(count);
  py::tuple args(positional - skipped);
  for (Py_ssize_t i = skipped; i < positional; ++i) args[i - skipped] = py::handle(arguments[i]);
  py::dict kwargs;
  for (Py_ssize_t i = 0; names != nullptr && i < PyTuple_GET_SIZE(names); ++i)
    kwargs[PyTuple_GET_ITEM(names, i)] = py::handle(arguments[positional + i]);
  return {std::move(args), std::move(kwargs)};
}

py::object interned(PyObject* name) {
  PyObject* exact = checked(PyUnicode_FromObject(name)).release().ptr();
  PyUnicode_InternInPlace(&exact);
  return py::reinterpret_steal<py::object>(exact);
}

std::string class_name(PyObject* object) {
  const std::string_view name = Py_TYPE(object)->tp_name;
  return std::string(name.substr(name.rfind('.') + 1));
}

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_python_class(type)) type = type->tp_base;
  return type;
}

py::list with_subclasses(PyTypeObject* type) {
  py::list classes;
  classes.append(py::handle(as_object(type)));
  const py::object subclasses_of = py::handle(as_object(&PyType_Type)).attr("__subclasses__");
  for (size_t i = 0; i < classes.size(); ++i) classes.attr("extend")(subclasses_of(classes[i]));
  return classes;
}

py::object instance_dict(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  if (type->tp_dictoffset == 0 && (type->tp_flags & Py_TPFLAGS_MANAGED_DICT) == 0) return {};
  return checked(PyObject_GenericGetDict(object, nullptr));
}

std::vector<std::pair<const char*, PyObject**>> slots_of(PyObject* object) {
  std::vector<std::pair<const char*, PyObject**>> slots;
  for (PyTypeObject* type = Py_TYPE(object); is_python_class(type); type = type->tp_base) {
    for (Py_ssize_t i = 0; i < Py_SIZE(type); ++i) {
      const PyMemberDef& member = type->tp_members[i];
      slots.emplace_back(member.name, reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) +
                                                                   member.offset));
    }
  }
  return slots;
}

py::object referents_of(PyObject* object) {
  const py::list found;
  const traverseproc traverse = native_base(Py_TYPE(object))->tp_traverse;
  if (traverse != nullptr && PyObject_IS_GC(object) != 0) {
    const auto append = [](PyObject* item, void* list) {
      return PyList_Append(static_cast<PyObject*>(list), item);
    };
    checked(traverse(object, append, found.ptr()));
  }
  return py::tuple(found);
}

bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a) || device_in(a)) {
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  }
  if (PyMethod_Check(a)) {
    return PyMethod_GET_SELF(a) == PyMethod_GET_SELF(b) &&
           PyMethod_GET_FUNCTION(a) == PyMethod_GET_FUNCTION(b);
  }
  if (!PyTuple_Check(a) || instance_dict(a) || PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b))
    return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
    if (!same_value(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
  }
  return true;
}

bool Contents::same_as(const Contents& other) const {
  return same_values(items, other.items) && same_values(attributes, other.attributes);
}

Contents contents_of(PyObject* object) {
  Contents contents;
  if (PyTuple_Check(object) || PyList_Check(object)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      contents.items.push_back(borrow(PySequence_Fast_GET_ITEM(object, i)));
    }
  } else if (PyDict_Check(object)) {
    append_pairs(object, contents.items);
  } else if (PyAnySet_Check(object)) {
    for (const py::handle item : checked(PySet_Type.tp_iter(object))) {
      contents.items.push_back(borrow(item.ptr()));
    }
  } else if (PyCell_Check(object) && PyCell_GET(object) != nullptr) {
    contents.items.push_back(borrow(PyCell_GET(object)));
  }
  if (const py::object dict = instance_dict(object)) append_pairs(dict.ptr(), contents.attributes);
  for (const auto& [name, slot] : slots_of(object)) {
    if (*slot == nullptr) continue;
    contents.attributes.push_back(py::str(name));
    contents.attributes.push_back(borrow(*slot));
  }
  return contents;
}

void set_items(PyObject* object, const std::vector<py::object>& items) {
  if (PyList_Check(object)) {
    checked(PyList_SetSlice(object, 0, PyList_GET_SIZE(object), nullptr));
    for (const py::object& item : items) checked(PyList_Append(object, item.ptr()));
  } else if (PySet_Check(object)) {
    checked(PySet_Clear(object));
    for (const py::object& item : items) checked(PySet_Add(object, item.ptr()));
  } else if (PyCell_Check(object)) {
    checked(PyCell_Set(object, items.empty() ? nullptr : items[0].ptr()));
  } else if (PyDict_Check(object)) {
    const bool ordered = PyODict_Check(object);
    py::handle(as_object(ordered ? &PyODict_Type : &PyDict_Type)).attr("clear")(py::handle(object));
    for (size_t i = 0; i < items.size(); i += 2) {
      checked(
          (ordered ? PyODict_SetItem : PyDict_SetItem)(object, items[i].ptr(), items[i + 1].ptr()));
    }
  }
}

void set_attributes(PyObject* object, const std::vector<py::object>& attributes) {
  const py::object dict = instance_dict(object);
  const auto slots = slots_of(object);
  if (dict) PyDict_Clear(dict.ptr());
  for (const auto& [name, slot] : slots) Py_CLEAR(*slot);
  for (size_t i = 0; i < attributes.size(); i += 2) {
    const auto slot = std::ranges::find_if(
        slots, [&](const auto& named) { return named.first == text_of(attributes[i].ptr()); });
    if (slot != slots.end()) {
      Py_XSETREF(*slot->second, Py_NewRef(attributes[i + 1].ptr()));
    } else {
      checked(PyDict_SetItem(dict.ptr(), attributes[i].ptr(), attributes[i + 1].ptr()));
    }
  }
}

}  // namespace polytrace::python
