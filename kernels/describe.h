// Reads the address and layout of many tensors at once, for the checks made before every step.
//
// This goes through DLPack's C exchange interface, which torch exports as a table of functions. It
// needs no torch headers, and is about ten times faster than asking each tensor from Python.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

namespace layerwise {

// The binary layouts of DLPack 1.x's DLTensor and DLPackExchangeAPI, as far as they are used here.
struct TensorView {
  char* data;
  std::int64_t device;
  std::int32_t ndim;
  std::int32_t dtype;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct ExchangeTable {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  void* unused[4];
  int (*view)(void* tensor, TensorView* out);
};

struct Description {
  std::vector<std::int64_t> addresses;
  std::vector<std::int64_t> layouts;
};

// A step pushes all these objects out of the cache, so misses take most of the time here. The first
// field of a tensor object points to its C++ body. Were it to hold anything else, it is only
// prefetched, and so cannot fault.
inline void prefetch_body(PyObject* tensor, PyObject* tensor_type) {
  if (!PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(tensor_type))) return;
  const char* body = *reinterpret_cast<char**>(tensor + 1);
  for (int line = 0; line < 3; ++line) __builtin_prefetch(body + 64 * line);
}

// Returns false, with a Python exception set, if an item is not a tensor with strided storage.
inline bool describe(const ExchangeTable& table, PyObject* tensor_type, PyObject* tensors,
                     Description& description) {
  constexpr Py_ssize_t kAhead = 8;
  const Py_ssize_t count = PyList_Size(tensors);
  description.addresses.reserve(count);
  description.layouts.reserve(count * 8);
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (index + 2 * kAhead < count) __builtin_prefetch(PyList_GetItem(tensors, index + 2 * kAhead));
    if (index + kAhead < count) prefetch_body(PyList_GetItem(tensors, index + kAhead), tensor_type);
    PyObject* tensor = PyList_GetItem(tensors, index);
    if (!PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(tensor_type))) {
      PyErr_SetString(PyExc_TypeError, "expected a tensor");
      return false;
    }
    TensorView view;
    if (table.view(tensor, &view) != 0) return false;
    description.addresses.push_back(reinterpret_cast<std::intptr_t>(view.data) + view.byte_offset);
    auto& layouts = description.layouts;
    layouts.push_back(view.device);
    layouts.push_back(std::int64_t{view.ndim} << 32 | static_cast<std::uint32_t>(view.dtype));
    for (int dim = 0; dim < view.ndim; ++dim) {
      layouts.push_back(view.shape[dim]);
      layouts.push_back(view.strides[dim]);
    }
  }
  return true;
}

}  // namespace layerwise
