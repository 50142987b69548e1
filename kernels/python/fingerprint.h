// A fingerprint lists, as 64-bit words, all that a step assumes about one parameter: which objects
// hold its weight and state, where their elements lie, and how its gradient is laid out.
// layerwise/_step/changes.py says how they are used.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "abi.h"
#include "python/tensors.h"

namespace layerwise {

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// The attributes that are read at every step.
struct Names {
  PyObject* grad = PyUnicode_InternFromString("grad");
  PyObject* layout = PyUnicode_InternFromString("layout");
  PyObject* is_neg = PyUnicode_InternFromString("is_neg");
  PyObject* local_tensor = PyUnicode_InternFromString("_local_tensor");
  PyObject* params = PyUnicode_InternFromString("params");
};

inline const Names& names() {
  static const Names interned;
  return interned;
}

// The objects that belong to one parameter. All are borrowed, and the absent ones are null.
struct Operands {
  static constexpr int kMostKeys = 12, kMostHeld = 1 + kMostKeys;
  PyObject* gradient;
  PyObject* held[kMostHeld];  // the parameter, and the tensors in its state
  int held_count;             // up to the last that is present
};

class Fingerprinter {
 public:
  Fingerprinter(const Torch& torch, PyObject* dtensor_type)
      : torch_(torch), dtensor_type_(dtensor_type), is_neg_(method(names().is_neg)) {}

  // Returns the gradient's address, or kNoGradient if Python must look at these tensors itself.
  Address take(const Operands& operands, std::int64_t gradient_element_bytes) {
    words_.assign(1, gradient_element_bytes);
    TensorView view;
    if (!is_ordinary(operands.gradient) || !add_layout(operands.gradient, view) ||
        !view.is_backed(gradient_element_bytes)) {
      return kNoGradient;
    }
    return add_all_held(operands) ? reinterpret_cast<Address>(view.data) : kNoGradient;
  }

  // Like `take`, but also kNoGradient if the fingerprint is not the one expected.
  Address match(const Operands& operands, PyObject* expected) {
    char* bytes;
    Py_ssize_t size;
    if (!PyBytes_CheckExact(expected) || PyBytes_AsStringAndSize(expected, &bytes, &size)) {
      return kNoGradient;
    }
    std::int64_t gradient_element_bytes;
    std::memcpy(&gradient_element_bytes, bytes, sizeof gradient_element_bytes);
    const Address address = take(operands, gradient_element_bytes);
    return size == byte_count() && !std::memcmp(bytes, words_.data(), size) ? address : kNoGradient;
  }

  // For a parameter with no gradient: compares the rest, which is the end of a fingerprint.
  bool match_held(const Operands& operands, PyObject* expected) {
    words_.clear();
    if (!PyBytes_CheckExact(expected) || !add_all_held(operands)) return false;
    const Py_ssize_t start = PyBytes_Size(expected) - byte_count();
    return start > 0 &&
           !std::memcmp(PyBytes_AsString(expected) + start, words_.data(), byte_count());
  }

  PyObject* to_bytes() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()), byte_count());
  }

 private:
  Py_ssize_t byte_count() const { return words_.size() * sizeof words_[0]; }

  Owned method(PyObject* name) const {
    return Owned(PyObject_GetAttr(reinterpret_cast<PyObject*>(torch_.tensor_type), name));
  }

  // Dense, and not marked by autograd as standing for the negative of what is in its memory.
  bool is_ordinary(PyObject* gradient) const {
    if (!torch_.is_plain(gradient)) return false;
    const Owned layout(PyObject_GetAttr(gradient, names().layout));
    if (layout.get() != torch_.strided) return false;
    return Owned(PyObject_CallFunctionObjArgs(is_neg_.get(), gradient, nullptr)).get() == Py_False;
  }

  bool add_layout(PyObject* tensor, TensorView& view) {
    if (!view.read(torch_, tensor)) return false;
    const auto byte = [](std::int32_t value) { return std::int64_t{value & 0xff}; };
    words_.push_back(view.dims << 24 | byte(view.dtype) << 16 | byte(view.device_type) << 8 |
                     byte(view.device_index));
    for (int dim = 0; dim < view.dims; ++dim) {
      words_.push_back(view.sizes[dim]);
      words_.push_back(view.strides[dim]);
    }
    return true;
  }

  bool add_all_held(const Operands& operands) {
    for (int index = 0; index < operands.held_count; ++index) {
      if (!add_held(operands.held[index])) return false;
    }
    return true;
  }

  bool add_held(PyObject* object) {
    words_.push_back(reinterpret_cast<std::intptr_t>(object));
    if (!object || object == Py_None) return true;
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) == dtensor_type_) {
      const Owned shard(PyObject_GetAttr(object, names().local_tensor));
      return shard && add_held(shard.get());
    }
    TensorView view;
    if (!torch_.is_plain(object) || !add_layout(object, view)) return false;
    words_.push_back(reinterpret_cast<std::intptr_t>(view.data));
    words_.push_back(view.storage_bytes);
    return true;
  }

  const Torch& torch_;
  PyObject* const dtensor_type_;
  const Owned is_neg_;
  std::vector<std::int64_t> words_;
};

}  // namespace layerwise
