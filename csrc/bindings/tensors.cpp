#include "bindings/tensors.h"

namespace bn::python {

bool View::is(Element element) const {
  const auto code = element == Element::kBFloat16 ? dlpack::kBFloat : dlpack::kFloat;
  return is(code, 8 * size_of(element));
}

Element View::element() const {
  for (int i = 0; i < 4; ++i) {
    if (is(Element(i))) return Element(i);
  }
  throw Unfit{};
}

bool View::is_dense(bool channels_last) const {
  int64_t step = 1;
  const auto follows = [&](int axis) {
    const bool adjacent = shape[axis] == 1 || strides[axis] == step;
    return step *= shape[axis], adjacent;
  };
  if (channels_last && !(within(rank, 4, 5) && follows(1))) return false;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (!(channels_last && axis == 1) && !follows(axis)) return false;
  }
  return true;
}

int64_t View::span() const {
  int64_t last = 0;
  for (int axis = 0; axis < rank; ++axis) last += (shape[axis] - 1) * strides[axis];
  return last + 1;
}

bool View::may_overlap(const View& other) const {
  const auto start = [](const View& view) { return reinterpret_cast<uintptr_t>(view.data); };
  const auto end = [&](const View& view) { return start(view) + view.span() * view.type.bits / 8; };
  return start(*this) < end(other) && start(other) < end(*this);
}

Torch::Torch() : module_(py::module_::import("torch")) {
  tensor_type_ = module_.attr("Tensor"), dtype_type_ = module_.attr("dtype");
  const char* const names[] = {"float32", "float16", "bfloat16", "float64"};  // as in Element
  for (int i = 0; i < 4; ++i) dtypes_[i] = module_.attr(names[i]);
  uint8_ = module_.attr("uint8"), dtype_keyword_ = py::make_tuple(interned("dtype"));
  empty_like_ = interned("empty_like"), new_empty_ = tensor_type_.attr("new_empty");
  is_neg_ = tensor_type_.attr("is_neg"), storage_offset_ = tensor_type_.attr("storage_offset");
  storage_ = tensor_type_.attr("untyped_storage");
  nbytes_ = module_.attr("UntypedStorage").attr("nbytes");
  is_cow_ = module_.attr("_C").attr("_is_cow_tensor"), lazy_clone_ = module_.attr("_lazy_clone");
  has_storage_ = module_.attr("_C").attr("_has_storage");
  increment_version_ = module_.attr("_C").attr("_increment_version");

  const py::object capsule = tensor_type_.attr("__dlpack_c_exchange_api__");
  exchange_ = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsule));
  if (!exchange_) throw py::error_already_set();
  while (exchange_ && exchange_->major != dlpack::kMajorVersion) exchange_ = exchange_->older;
  require(exchange_ && exchange_->describe,
          "this torch does not offer DLPack 1: upgrade bnkernels");
}

Element Torch::element_of(py::handle dtype) const {
  int index = 0;
  while (!dtype.is(dtypes_[index])) expect(++index < 4);
  return Element(index);
}

View Torch::view_of_new(py::handle tensor) const {
  View view;
  expect(PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())));
  // DLPack asks for a writable pointer, which recompute() would take for a write.
  const bool is_watched = is_true(call(has_storage_, tensor)) && is_true(call(is_cow_, tensor));
  if (exchange_->describe(tensor.ptr(), &view)) {
    PyErr_Clear();
    throw Unfit{};
  }
  if (is_watched) call(lazy_clone_, tensor);
  view.elements = 1;
  for (int axis = 0; axis < view.rank; ++axis) view.elements *= view.shape[axis];
  expect(view.data && view.elements);
  view.data = static_cast<char*>(view.data) + view.byte_offset;
  return view;
}

View Torch::view(py::handle tensor) const {
  const View view = view_of_new(tensor);
  const int64_t end = PyLong_AsLongLong(call(storage_offset_, tensor).ptr()) + view.span();
  const int64_t stored = PyLong_AsLongLong(call(nbytes_, call(storage_, tensor)).ptr());
  expect(end * (view.type.bits / 8) <= stored && call(is_neg_, tensor).ptr() == Py_False);
  return view;
}

py::object Torch::empty_like(py::handle tensor) const {
  return call(module_.attr(empty_like_), tensor);
}

py::object Torch::empty(py::handle beside, py::handle dtype, int64_t length, int64_t rows) const {
  const py::object sizes = rows ? py::object(py::make_tuple(rows, length)) : py::int_(length);
  PyObject* const arguments[] = {beside.ptr(), sizes.ptr(), dtype.ptr()};
  return checked(PyObject_Vectorcall(new_empty_.ptr(), arguments, 2, dtype_keyword_.ptr()));
}

}  // namespace bn::python
