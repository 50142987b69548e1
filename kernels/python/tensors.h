// Reads where a tensor's elements lie, many times faster than Python can.
//
// This goes through the C functions that torch keeps stable for compiled models. Python looks them
// up, so the extension needs none of torch's headers and is not linked against it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <initializer_list>

#include "lanes.h"

namespace layerwise {

using Handle = void*;  // to a pointer to a tensor's C++ body

// layerwise/_step/changes.py fills this in. Each function returns 0 if it succeeds.
struct Torch {
  int (*data_ptr)(Handle, char**);
  int (*storage_size)(Handle, std::int64_t*);
  int (*storage_offset)(Handle, std::int64_t*);
  int (*dim)(Handle, std::int64_t*);
  int (*sizes)(Handle, std::int64_t**);
  int (*strides)(Handle, std::int64_t**);
  int (*dtype)(Handle, std::int32_t*);
  int (*device_type)(Handle, std::int32_t*);
  int (*device_index)(Handle, std::int32_t*);
  Py_ssize_t body_offset;  // of that pointer, within the Python object
  PyTypeObject* tensor_type;
  PyTypeObject* parameter_type;
  PyObject* strided;

  // A subclass may decide what its operations mean, and is left to Python.
  bool is_plain(PyObject* object) const {
    return Py_TYPE(object) == tensor_type || Py_TYPE(object) == parameter_type;
  }

  Handle handle(PyObject* tensor) const { return reinterpret_cast<char*>(tensor) + body_offset; }

  LW_INLINE void prefetch_body(PyObject* object) const {
    if (!object || !is_plain(object)) return;
    const char* body = *static_cast<char**>(handle(object));
    for (int line = 0; line < 4; ++line) __builtin_prefetch(body + 64 * line);
  }

  // A body starts with pointers to its storage, its autograd record and its version. They are only
  // prefetched, so it does no harm if these words hold something else.
  LW_INLINE void prefetch_parts(PyObject* object) const {
    if (!object || !is_plain(object)) return;
    char* const* words = *static_cast<char***>(handle(object));
    for (int word : {2, 3, 5}) __builtin_prefetch(words[word]);
    for (int word : {2, 3}) __builtin_prefetch(words[word] + 64);
  }
};

struct TensorView {
  char* data;
  std::int64_t storage_bytes, offset, dims;
  std::int64_t *sizes, *strides;
  std::int32_t dtype, device_type, device_index;

  bool read(const Torch& torch, PyObject* tensor) {
    const Handle handle = torch.handle(tensor);
    return !(torch.data_ptr(handle, &data) || torch.storage_size(handle, &storage_bytes) ||
             torch.storage_offset(handle, &offset) || torch.dim(handle, &dims) ||
             torch.sizes(handle, &sizes) || torch.strides(handle, &strides) ||
             torch.dtype(handle, &dtype) || torch.device_type(handle, &device_type) ||
             torch.device_index(handle, &device_index));
  }

  // False once the storage has been freed or shrunk under the tensor, as offloading does.
  bool is_backed(std::int64_t element_bytes) const {
    std::int64_t last = offset;
    for (int dim = 0; dim < dims; ++dim) {
      if (sizes[dim] == 0) return true;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return data && (last + 1) * element_bytes <= storage_bytes;
  }
};

}  // namespace layerwise
