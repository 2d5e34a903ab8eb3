// Reads and allocates torch's tensors with no torch header. DLPack describes them, and what
// bnkernels/_torch.py has found tells the rest.
#pragma once

#include <array>
#include <map>

#include "bindings/dlpack.h"
#include "bindings/python.h"

namespace bn::python {

// A tensor whose every element lies within its storage.
struct View : dlpack::Tensor {
  int64_t elements;

  bool is(dlpack::Code code, int bits) const { return type.code == code && type.bits == bits; }
  int64_t span() const;  // in elements, from the first to just past the last
  bool is(Element element) const;
  Element element() const;
  bool is_dense(bool channels_last) const;
  bool may_overlap(const View& other) const;
  bool is_beside(const View& other) const {
    return device.type == other.device.type && device.index == other.device.index;
  }
};

class Torch {
 public:
  Torch();

  // Describes a user's tensor, and refuses one that is negated or has lost some of its storage.
  // If recompute() may be watching it for writes, this look does not count as one.
  View view(py::handle tensor, bool may_be_watched = false) const;
  // Without those checks, as for one that was allocated for this call.
  View view_of_new(py::handle tensor) const;

  py::object empty_like(py::handle tensor) const {
    return call(PyDict_GetItem(functions_.ptr(), empty_like_.ptr()), tensor);
  }
  // On the tensor's device, which must be the same in every call. With no `rows`, it has one axis.
  py::object empty(py::handle beside, py::handle dtype, int64_t length, int64_t rows = 0) const;

  // Advances the tensor's version, as one of torch's operations in place would.
  void note_change_of(py::handle tensor) const { call(increment_version_, py::make_tuple(tensor)); }

  bool is_tensor(py::handle value) const { return has_type(value, tensor_type_); }
  Element element_of(py::handle dtype) const;
  py::handle real_dtype(Element of) const { return dtypes_[of == Element::kFloat64 ? int(of) : 0]; }
  py::handle byte_dtype() const { return uint8_; }

 private:
  // One of torch's stable C functions. They take the address of the C++ tensor.
  using Query = int32_t (*)(void** tensor, int64_t* answer);

  const dlpack::Exchange* exchange_;
  Query storage_offset_, storage_bytes_;
  py::object tensor_type_, dtypes_[4], uint8_, functions_, empty_like_, is_neg_;
  int64_t word_;
  mutable std::map<std::array<int64_t, 3>, py::object> patterns_;
  py::object increment_version_, is_watched_, watch_;
};

}  // namespace bn::python
