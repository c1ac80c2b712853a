#include "bytecode.h"

#include <opcode.h>

#include <algorithm>
#include <utility>

namespace polytrace::python {
namespace {

enum class Use : uint8_t { Global, Import, Attribute };

struct Instruction {
  PyObject* name;
  Use use;
  bool writes;
  int offset;
  bool leads_to_attribute = false;
};

std::vector<Instruction> instructions_with_names(PyCodeObject* code) {
  const py::object bytes = checked(PyCode_GetCode(code));
  const auto* units = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
  std::vector<Instruction> found;
  int argument = 0;
  bool follows_a_name = false;
  for (int offset = 0; offset < PyBytes_GET_SIZE(bytes.ptr()); offset += 2) {
    const int opcode = units[offset];
    if (opcode == CACHE) continue;
    argument |= units[offset + 1];
    if (opcode == EXTENDED_ARG) {
      argument <<= 8;
      continue;
    }
    const bool has_owner = std::exchange(follows_a_name, false);
    const auto add = [&](int flag_bits, Use use, bool writes) {
      if (has_owner && use == Use::Attribute) found.back().leads_to_attribute = true;
      follows_a_name = true;
      found.push_back(
          {PyTuple_GET_ITEM(code->co_names, argument >> flag_bits), use, writes, offset});
    };
    if (opcode == LOAD_GLOBAL) add(1, Use::Global, false);
    if (opcode == LOAD_NAME) add(0, Use::Global, false);
    if (opcode == STORE_GLOBAL || opcode == DELETE_GLOBAL) add(0, Use::Global, true);
    if (opcode == IMPORT_NAME) add(PY_VERSION_HEX >= 0x030F0000 ? 2 : 0, Use::Import, false);
    if (opcode == IMPORT_FROM) add(0, Use::Attribute, false);
    if (opcode == STORE_ATTR || opcode == DELETE_ATTR) add(0, Use::Attribute, true);
#if PY_VERSION_HEX < 0x030C0000
    if (opcode == LOAD_ATTR || opcode == LOAD_METHOD) add(0, Use::Attribute, false);
#else
    if (opcode == LOAD_ATTR) add(1, Use::Attribute, false);
    if (opcode == LOAD_SUPER_ATTR) add(2, Use::Attribute, false);
#endif
    argument = 0;
  }
  return found;
}

bool has_container_pattern(PyCodeObject* code) {
  const py::object bytes = checked(PyCode_GetCode(code));
  const auto* units = reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(bytes.ptr()));
  for (Py_ssize_t offset = 0; offset < PyBytes_GET_SIZE(bytes.ptr()); offset += 2) {
    if (units[offset] == MATCH_SEQUENCE || units[offset] == MATCH_MAPPING) return true;
  }
  return false;
}

void add_once(std::vector<PyObject*>& names, PyObject* name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

void add_identifiers(PyObject* constants, std::vector<PyObject*>& names) {
  for (const py::handle constant : py::handle(constants)) {
    if (PyTuple_CheckExact(constant.ptr())) add_identifiers(constant.ptr(), names);
    // The compiler interns the constants that look like identifiers.
    if (PyUnicode_CheckExact(constant.ptr()) && PyUnicode_CHECK_INTERNED(constant.ptr()) != 0) {
      add_once(names, constant.ptr());
    }
  }
}

}  // namespace

CodeNames::CodeNames(PyCodeObject* code, PyObject* module_globals)
    : matches_containers(has_container_pattern(code)) {
  for (const Instruction& instruction : instructions_with_names(code)) {
    if (instruction.use == Use::Global) add_once(globals, instruction.name);
    if (instruction.use == Use::Import) add_once(imports, instruction.name);
    if (instruction.use == Use::Attribute) add_once(attributes, instruction.name);
    if (!instruction.leads_to_attribute) add_once(handed_on, instruction.name);
  }
  const auto has = [](const std::vector<PyObject*>& names, std::string_view wanted) {
    return std::ranges::find(names, wanted, text_of) != names.end();
  };
  if ((has(globals, "sys") || has(imports, "sys")) && has(attributes, "modules")) {
    picked_attributes = attributes;
    std::erase_if(picked_attributes, [](PyObject* name) { return text_of(name) == "modules"; });
    if (PyObject* own = PyDict_GetItemString(module_globals, "__name__")) imports.push_back(own);
    for (const py::handle constant : py::handle(code->co_consts)) {
      if (PyUnicode_Check(constant.ptr())) imports.push_back(constant.ptr());
    }
  }
  add_identifiers(code->co_consts, attributes);
}

bool is_at_a_return([[maybe_unused]] PyFrameObject* frame) {
#if PY_VERSION_HEX >> 16 == 0x030C
  const py::object code = checked(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const py::object bytes = checked(PyCode_GetCode(reinterpret_cast<PyCodeObject*>(code.ptr())));
  const auto opcode =
      static_cast<uint8_t>(PyBytes_AS_STRING(bytes.ptr())[std::max(PyFrame_GetLasti(frame), 0)]);
  return opcode == RETURN_VALUE || opcode == RETURN_CONST || opcode == YIELD_VALUE;
#else
  return true;
#endif
}

std::string format_line(PyCodeObject* code, int line) {
  const std::string_view path = text_of(code->co_filename);
  size_t start = 0;
  PyObject* const folders = PySys_GetObject("path");
  for (Py_ssize_t i = 0; folders != nullptr && PyList_Check(folders) && i < Py_SIZE(folders); ++i) {
    std::string_view folder = text_of(PyList_GET_ITEM(folders, i));
    if (folder.ends_with('/')) folder.remove_suffix(1);
    if (!folder.empty() && path.starts_with(folder) && path.substr(folder.size()).starts_with('/'))
      start = std::max(start, folder.size() + 1);
  }
  return std::string(path.substr(start)) + ":" + std::to_string(line);
}

int line_using(PyCodeObject* code, PyObject* name, bool or_reads) {
  for (const Instruction& instruction : instructions_with_names(code)) {
    if ((or_reads || instruction.writes) && same_value(instruction.name, name)) {
      return PyCode_Addr2Line(code, instruction.offset);
    }
  }
  const bool in_closure = or_reads && checked(PyCode_GetFreevars(code)).contains(py::handle(name));
  return in_closure ? code->co_firstlineno : 0;
}

}  // namespace polytrace::python
