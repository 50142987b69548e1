// The one call that refreshes a layer table before a step: it fetches the gradients, compares each
// parameter with its fingerprint, writes the gradients' addresses, and says what has changed.
#pragma once

#include <algorithm>

#include "python/fingerprint.h"

namespace layerwise {

// The arguments that `scan` and `fingerprint` share. All are borrowed.
struct Sources {
  PyObject* dtensor_type;
  PyObject* keys;       // a tuple of the state's keys, at most Operands::kMostKeys
  PyObject* state;      // a dict of dicts, by parameter
  PyObject* params;     // a list
  PyObject* gradients;  // a list beside it, or None to read `.grad`
};

// Finds a parameter's operands.
class Gatherer {
 public:
  explicit Gatherer(const Sources& sources) : sources_(sources) {
    key_count_ = PyTuple_Size(sources.keys);
    for (int key = 0; key < key_count_; ++key) keys_[key] = PyTuple_GetItem(sources.keys, key);
  }

  // Call it in the order of the parameters. State is mostly in that order too, which saves hashing
  // a tensor: that is a call into Python. Null says only that it has to be looked up.
  PyObject* next_state(PyObject* param) {
    Py_ssize_t next = cursor_;
    PyObject *key, *value;
    if (!PyDict_Next(sources_.state, &next, &key, &value) || key != param) return nullptr;
    cursor_ = next;
    return value;
  }

  Operands operands(Py_ssize_t index, PyObject* gradient, PyObject* state) const {
    Operands found = {gradient, {PyList_GetItem(sources_.params, index)}, 1};
    if (!state) state = PyDict_GetItem(sources_.state, found.held[0]);
    if (!state) return found;
    if (!PyDict_Check(state)) {
      found.held[found.held_count++] = state;  // it is no tensor, and so is left to Python
      return found;
    }
    // The usual keys come first, so the rest seldom have to be looked up.
    Py_ssize_t unseen = PyDict_Size(state);
    for (int key = 0; key < key_count_ && unseen > 0; ++key) {
      if (!(found.held[1 + key] = PyDict_GetItem(state, keys_[key]))) continue;
      __builtin_prefetch(found.held[1 + key]);
      found.held_count = 2 + key;
      --unseen;
    }
    return found;
  }

 private:
  const Sources& sources_;
  PyObject* keys_[Operands::kMostKeys];
  int key_count_;
  Py_ssize_t cursor_ = 0;
};

// Returns (gradients, the parameters that have one, the indices of those that did not match).
//
// Reading a tensor follows a chain of pointers, and the last step has pushed every link out of the
// cache. So a batch of parameters follows its chains one link at a time, and the misses overlap.
inline PyObject* scan(const Torch& torch, const Sources& sources, PyObject* fingerprints,
                      Address* addresses) {
  constexpr Py_ssize_t kBatch = 16;  // enough misses in flight together, and still within L1
  const Py_ssize_t count = PyList_Size(sources.params);
  Owned gradients(PyList_New(count)), stepped(PyList_New(0)), changed(PyList_New(0));
  if (!gradients || !stepped || !changed) return nullptr;
  Gatherer gatherer(sources);
  Fingerprinter fingerprinter(torch, sources.dtensor_type);

  for (Py_ssize_t begin = 0; begin < count; begin += kBatch) {
    const int size = std::min(kBatch, count - begin);
    PyObject *params[kBatch], *expected[kBatch], *found[kBatch], *states[kBatch];
    Operands operands[kBatch];
    for (int i = 0; i < size; ++i) {
      __builtin_prefetch(params[i] = PyList_GetItem(sources.params, begin + i));
      expected[i] = PyList_GetItem(fingerprints, begin + i);
      const char* fingerprint = reinterpret_cast<char*>(expected[i]);
      for (int line = 0; line < 4; ++line) __builtin_prefetch(fingerprint + 64 * line);
    }
    for (int i = 0; i < size; ++i) {
      torch.prefetch_body(params[i]);
      __builtin_prefetch(states[i] = gatherer.next_state(params[i]));
    }
    for (int i = 0; i < size; ++i) torch.prefetch_parts(params[i]);
    for (int i = 0; i < size; ++i) {
      found[i] = sources.gradients == Py_None
                     ? PyObject_GetAttr(params[i], names().grad)
                     : Py_NewRef(PyList_GetItem(sources.gradients, begin + i));
      if (!found[i]) return nullptr;
      PyList_SetItem(gradients.get(), begin + i, found[i]);
      operands[i].held_count = 0;
      if (found[i] == Py_None && expected[i] == Py_None) continue;
      operands[i] = gatherer.operands(begin + i, found[i], states[i]);
      torch.prefetch_body(found[i]);
    }
    for (int i = 0; i < size; ++i) {
      for (int at = 1; at < operands[i].held_count; ++at) torch.prefetch_body(operands[i].held[at]);
    }
    for (int i = 0; i < size; ++i) {
      torch.prefetch_parts(found[i]);
      for (int at = 1; at < operands[i].held_count; ++at)
        torch.prefetch_parts(operands[i].held[at]);
    }
    for (int i = 0; i < size; ++i) {
      Address& address = addresses[begin + i] = kNoGradient;
      bool matches;
      if (found[i] == Py_None) {
        matches = expected[i] == Py_None || fingerprinter.match_held(operands[i], expected[i]);
      } else {
        if (PyList_Append(stepped.get(), params[i])) return nullptr;
        address = fingerprinter.match(operands[i], expected[i]);
        matches = address != kNoGradient;
      }
      if (PyErr_Occurred()) return nullptr;
      if (matches) continue;
      const Owned index(PyLong_FromSsize_t(begin + i));
      if (!index || PyList_Append(changed.get(), index.get())) return nullptr;
    }
  }
  return PyTuple_Pack(3, gradients.get(), stepped.get(), changed.get());
}

// Whether a group is a dict with the same objects under the same keys as its copy, and its list of
// parameters holds the same objects as `members`.
inline bool is_unedited(PyObject* group, PyObject* copy, PyObject* members) {
  if (!PyDict_CheckExact(group) || !PyDict_CheckExact(copy)) return false;
  if (PyDict_Size(group) != PyDict_Size(copy)) return false;
  PyObject *key, *value, *old_key, *old_value;
  for (Py_ssize_t at = 0, old_at = 0; PyDict_Next(group, &at, &key, &value);) {
    PyDict_Next(copy, &old_at, &old_key, &old_value);
    if (key != old_key || value != old_value) return false;
  }
  PyObject* params = PyDict_GetItem(group, names().params);
  const Py_ssize_t count = PyList_Size(members);
  if (!params || !PyList_Check(params) || PyList_Size(params) != count) return false;
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (PyList_GetItem(params, index) != PyList_GetItem(members, index)) return false;
  }
  return true;
}

}  // namespace layerwise
