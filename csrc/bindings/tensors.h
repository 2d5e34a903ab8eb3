// Reads and allocates torch's tensors with no torch header. DLPack describes them, and what
// bnkernels/_torch.py has found tells the rest.
#pragma once

#include <algorithm>
#include <exception>
#include <optional>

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
  bool has_form_of(const View& other) const {
    return is(other.element()) && is_beside(other) &&
           std::equal(shape, shape + rank, other.shape, other.shape + other.rank);
  }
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

  // A new tensor on the device of `beside`, or null if only torch's Python functions can make it.
  // Those are slower, but they raise the error that names the cause.
  py::object allocate(py::handle beside, int dtype, int64_t rank, const int64_t* shape,
                      const int64_t* strides, void*& data) const;
  py::object empty_like(py::handle tensor) const { return call(empty_like_(), tensor); }
  // With no `rows`, it has one axis.
  py::object empty(py::handle beside, int dtype, int64_t length, int64_t rows, void*& data) const;
  static constexpr int kBytes = 4;  // a `dtype` is this, or an Element

  // Advances the tensor's version, as one of torch's operations in place would.
  void note_change_of(py::handle tensor) const { call(increment_version_, py::make_tuple(tensor)); }

  bool is_tensor(py::handle value) const { return has_type(value, tensor_type_); }
  Element element_of(py::handle dtype) const;
  Element element_in(py::handle tensor) const {
    return element_of(py::getattr(tensor, dtype_name_));
  }

 private:
  void** handle_of(py::handle tensor) const {
    return reinterpret_cast<void**>(tensor.ptr()) + word_;
  }
  py::handle empty_like_() const { return PyDict_GetItem(functions_.ptr(), name_.ptr()); }

  // One of torch's native functions, or null.
  template <class Function>
  Function* bind(const char* name) {
    const uintptr_t address = of_torch("C_FUNCTIONS")[name].cast<uintptr_t>();
    has_all_ = has_all_ && address;
    return reinterpret_cast<Function*>(address);
  }
  bool has_all_ = true;

  // These take the address of the C++ tensor. A query returns 0 if it succeeds.
  template <class Answer>
  using Query = int32_t(void** tensor, Answer* answer);
#define BN_BIND(name, ...) std::add_pointer_t<__VA_ARGS__> name##_ = bind<__VA_ARGS__>(#name)
  BN_BIND(storage_offset, Query<int64_t>);
  BN_BIND(storage_size, Query<int64_t>);
  BN_BIND(dtype, Query<int32_t>);
  BN_BIND(device_type, Query<int32_t>);
  BN_BIND(device_index, Query<int32_t>);
  BN_BIND(data_ptr, Query<void*>);
  BN_BIND(is_neg, bool(void** tensor));
  BN_BIND(release, int32_t(void** tensor));
  BN_BIND(wrap, PyObject*(void** tensor));
  BN_BIND(allocate_on_cpu,
          int32_t(int64_t rank, const int64_t* shape, const int64_t* strides, int32_t dtype,
                  int32_t device_type, int32_t device_index, void*** tensor));

  // That is the quickest, but it logs an error and drops it. A card often runs out of memory, so it
  // gets `allocate_`. This is at::empty_strided, with types that are passed as torch's own are.
  struct Sizes {
    const int64_t* values;
    int64_t count;
  };
  struct Device {
    int8_t type, index;
  };
  struct Tensor {
    void* pointer;
    ~Tensor() {}  // `release_` frees it
  };
  BN_BIND(allocate,
          Tensor(Sizes shape, Sizes strides, std::optional<int8_t> dtype,
                 std::optional<int8_t> layout, std::optional<Device>, std::optional<bool> pinned));
  BN_BIND(raise, void(const std::exception_ptr&));

  const dlpack::Exchange* exchange_;
  const py::object tensor_type_ = imported("torch", "Tensor"),
                   functions_ = imported("torch", "__dict__");
  const py::object name_ = interned("empty_like"), dtype_name_ = interned("dtype");
  const py::object increment_version_ = of_torch("increment_versions");
  const py::object is_watched_ = of_torch("is_copy_on_write"), watch_ = of_torch("lazy_clone");
  py::object dtypes_[kBytes + 1];
  int32_t dtype_numbers_[kBytes + 1];
  int64_t word_;
};

}  // namespace bn::python
