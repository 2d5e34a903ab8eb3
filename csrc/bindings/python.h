// Small helpers over Python's C interface, for the places where pybind11's would cost too much.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

#include "core/job.h"

namespace bn::python {

namespace py = pybind11;

// Thrown for an argument that native code cannot take as it is. Python then finds out why: it
// raises the error that names the cause, or tries again with a copy.
struct Unfit {};

inline void expect(bool fits) {
  if (!fits) throw Unfit{};
}

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// pybind11 would first pack the arguments in a tuple, which takes as long as these functions do.
template <class... Arguments>
py::object call(py::handle function, const Arguments&... arguments) {
  PyObject* array[] = {nullptr, py::handle(arguments).ptr()...};
  constexpr size_t kCount = sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return checked(PyObject_Vectorcall(function.ptr(), array + 1, kCount, nullptr));
}

template <class... Arguments>
py::object call_method(py::handle owner, py::handle name, const Arguments&... arguments) {
  PyObject* array[] = {owner.ptr(), py::handle(arguments).ptr()...};
  return checked(PyObject_VectorcallMethod(name.ptr(), array, 1 + sizeof...(arguments), nullptr));
}

inline py::object owned(py::handle value) { return py::reinterpret_borrow<py::object>(value); }

// A named tuple, without running its constructor. With no `items`, every field is None.
inline py::object new_tuple(py::handle type, PyObject* const* items, size_t count) {
  auto* const cls = reinterpret_cast<PyTypeObject*>(type.ptr());
  // They are held first, since allocating may run the collector, and so any code.
  for (size_t i = 0; i < count; ++i) Py_INCREF(items ? items[i] : Py_None);
  py::object tuple = checked(cls->tp_alloc(cls, count));
  for (size_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, items ? items[i] : Py_None);
  return tuple;
}

inline py::object imported(const char* module, const char* name) {
  return py::module_::import(module).attr(name);
}

// One of torch's private names, as bnkernels/_torch.py has found it.
inline py::object of_torch(const char* name) { return imported("bnkernels._torch", name); }

inline bool has_type(py::handle value, py::handle type) {
  return py::type::handle_of(value).is(type);
}

// What the value's class has under that name, or null.
inline py::handle of_class(py::handle value, py::handle name) {
  return _PyType_Lookup(Py_TYPE(value.ptr()), name.ptr());
}

inline py::handle item(py::handle tuple, int index) {
  require(PyTuple_Check(tuple.ptr()) && index < PyTuple_GET_SIZE(tuple.ptr()),
          "an item is missing");
  return PyTuple_GET_ITEM(tuple.ptr(), index);
}

// A method whose arguments are all objects, as a function that pybind11 does not dispatch. `owner`
// is the Python object of the method's instance. With no `Index`, the method takes an array of
// them.
template <auto Method, class Owner, size_t... Index>
py::object bound(py::handle owner, std::index_sequence<Index...>) {
  const auto run = [](PyObject* self, PyObject* const* given, Py_ssize_t count) -> PyObject* {
    try {
      auto* const instance =
          static_cast<Owner*>(PyCapsule_GetPointer(item(self, 0).ptr(), nullptr));
      if constexpr (sizeof...(Index) == 0) {
        return (instance->*Method)(given, count).release().ptr();
      } else {
        require(count == sizeof...(Index), "wrong number of arguments");
        return (instance->*Method)(given[Index]...).release().ptr();
      }
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition{"native", PyCFunction(reinterpret_cast<void (*)()>(+run)),
                                METH_FASTCALL, nullptr};
  const py::tuple self = py::make_tuple(py::capsule(owner.cast<Owner*>()), owner);
  return checked(PyCFunction_New(&definition, self.ptr()));
}

// A read-only attribute for a class, which must store it under `name`. Its value is `function()`.
// Unlike a `property`, it is opaque to torch.compile, which therefore reads it again before each
// call of the compiled code.
inline py::object as_getset(const char* name, py::object function) {
  const getter get = [](PyObject*, void* closure) {
    return PyObject_CallNoArgs(static_cast<PyObject*>(closure));
  };
  auto* const definition =
      new PyGetSetDef{strdup(name), get, nullptr, nullptr, function.release().ptr()};
  return checked(PyDescr_NewGetSet(&PyBaseObject_Type, definition));
}

inline py::object dict_of(py::handle owner) {
  return checked(PyObject_GenericGetDict(owner.ptr(), nullptr));
}

inline py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

inline double as_double(py::handle value) {
  expect(PyFloat_Check(value.ptr()));
  return PyFloat_AS_DOUBLE(value.ptr());
}

inline bool is_true(py::handle value) {
  if (value.ptr() == Py_True || value.ptr() == Py_False) return value.ptr() == Py_True;
  return py::bool_(owned(value));
}

// Each condition is a function, and the answer that it must give.
inline bool all_hold(py::handle conditions) {
  for (int i = 0; i < PyTuple_GET_SIZE(conditions.ptr()); ++i) {
    const py::handle condition = item(conditions, i);
    if (!call(item(condition, 0)).equal(item(condition, 1))) return false;
  }
  return true;
}

}  // namespace bn::python
