// Reads and allocates torch's tensors with no torch header: DLPack describes them, and their own
// Python methods tell the rest.
#pragma once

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

  // Of a tensor of the user's, which may be a negated view or have lost some of its storage.
  View view(py::handle tensor) const;
  // Without those two checks, as for one that was allocated for this call.
  View view_of_new(py::handle tensor) const;

  py::object empty_like(py::handle tensor) const;
  // On the tensor's device. With no `rows`, it has one dimension.
  py::object empty(py::handle beside, py::handle dtype, int64_t length, int64_t rows = 0) const;

  // Advances the tensor's version, as one of torch's operations in place would.
  void note_change_of(py::handle tensor) const { call(increment_version_, py::make_tuple(tensor)); }

  bool is_tensor_type(py::handle type) const { return type.is(tensor_type_); }
  bool is_dtype(py::handle value) const { return py::type::handle_of(value).is(dtype_type_); }
  Element element_of(py::handle dtype) const;
  py::handle real_dtype(Element of) const {
    return dtypes_[int(of == Element::kFloat64 ? of : Element::kFloat32)];
  }
  py::handle byte_dtype() const { return uint8_; }

 private:
  const dlpack::Exchange* exchange_;
  py::object module_, tensor_type_, dtype_type_, dtypes_[4], uint8_, dtype_keyword_;
  py::object empty_like_, new_empty_, is_neg_, storage_, storage_offset_, nbytes_,
      increment_version_, is_cow_, lazy_clone_, has_storage_;
};

}  // namespace bn::python
