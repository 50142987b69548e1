// The extension module layerwise._native. It uses only Python's stable ABI and nothing of torch's,
// so one build serves every version of both.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <new>
#include <utility>

#include "cpu.h"
#include "describe.h"

namespace layerwise {
namespace {

// Refuses a record of another size: the sign of an extension left over from other sources.
template <class Record>
bool read_record(PyObject* bytes, Record& record) {
  if (!PyBytes_Check(bytes) || PyBytes_Size(bytes) != sizeof record) {
    PyErr_SetString(PyExc_RuntimeError, "layerwise's extension is out of date: reinstall it");
    return false;
  }
  std::memcpy(&record, PyBytes_AsString(bytes), sizeof record);
  return true;
}

template <class Record, void (*kernel)(const Record&)>
PyObject* launch(PyObject*, PyObject* bytes) {
  Record record;
  if (!read_record(bytes, record)) return nullptr;
  PyThreadState* thread = PyEval_SaveThread();
  kernel(record);
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

PyObject* instruction_set(PyObject*, PyObject*) {
  return PyUnicode_FromString(choose_walk(false) == walk_portable ? "portable" : "AVX2");
}

PyObject* to_bytes(const std::vector<std::int64_t>& words) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * 8);
}

PyObject* describe_tensors(PyObject*, PyObject* arguments) {
  PyObject *capsule, *tensor_type, *tensors;
  if (!PyArg_ParseTuple(arguments, "OO!O!", &capsule, &PyType_Type, &tensor_type, &PyList_Type,
                        &tensors)) {
    return nullptr;
  }
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!table) return nullptr;
  if (table->major_version != 1 || !table->view) {
    PyErr_SetString(PyExc_NotImplementedError, "unknown DLPack exchange interface");
    return nullptr;
  }
  try {
    Description description;
    if (!describe(*table, tensor_type, tensors, description)) return nullptr;
    return Py_BuildValue("NN", to_bytes(description.addresses), to_bytes(description.layouts));
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// Whether dicts[i][keys[i]] is values[i], for every i.
PyObject* holds(PyObject*, PyObject* arguments) {
  PyObject *dicts, *keys, *values;
  if (!PyArg_ParseTuple(arguments, "O!O!O!", &PyList_Type, &dicts, &PyList_Type, &keys,
                        &PyList_Type, &values)) {
    return nullptr;
  }
  const Py_ssize_t count = PyList_Size(values);
  if (PyList_Size(dicts) != count || PyList_Size(keys) != count) Py_RETURN_FALSE;
  PyObject* previous = nullptr;
  Py_ssize_t position = 0;
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (index + 16 < count) __builtin_prefetch(PyList_GetItem(dicts, index + 16));
    PyObject* dict = PyList_GetItem(dicts, index);
    if (!PyDict_Check(dict)) Py_RETURN_FALSE;
    if (dict != std::exchange(previous, dict)) position = 0;
    // Keys mostly come in their dict's own order, and hashing a tensor is a call into Python.
    PyObject *key = PyList_GetItem(keys, index), *next_key, *found;
    if (!PyDict_Next(dict, &position, &next_key, &found) || next_key != key) {
      found = PyDict_GetItem(dict, key);
    }
    if (found != PyList_GetItem(values, index)) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

PyMethodDef methods[] = {
    {"step", launch<CpuLaunch, step_on_cpu>, METH_O, "Run the step that a launch record holds."},
    {"step_rows", launch<CpuRowLaunch, step_rows_on_cpu>, METH_O, "The same, for rows of a table."},
    {"instruction_set", instruction_set, METH_NOARGS, "The instruction set that steps will use."},
    {"describe", describe_tensors, METH_VARARGS, "The addresses and layouts of a list of tensors."},
    {"holds", holds, METH_VARARGS, "Whether some dicts still hold the same objects."},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "layerwise._native", nullptr, 0, methods};

}  // namespace
}  // namespace layerwise

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&layerwise::definition); }
