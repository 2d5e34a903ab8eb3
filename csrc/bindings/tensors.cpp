#include "bindings/tensors.h"

#include <algorithm>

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
    step *= shape[axis];
    return adjacent;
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

Torch::Torch() {
  const py::object torch = py::module_::import("torch");
  // A tensor's Python object holds the C++ tensor, which is one pointer. Find where.
  const py::object probe = torch.attr("empty")(0, py::arg("device") = "meta");
  void* const pointer = PyLong_AsVoidPtr(of_torch("pointer_of")(probe).ptr());
  void** const words = reinterpret_cast<void**>(probe.ptr());
  const int64_t count = Py_TYPE(probe.ptr())->tp_basicsize / sizeof(void*);
  word_ = std::find(words, words + count, pointer) - words;
  require(word_ < count, "this torch's tensors are laid out anew: upgrade bnkernels");

  const char* const names[] = {"float32", "float16", "bfloat16", "float64", "uint8"};
  for (int i = 0; i <= kBytes; ++i) {
    dtypes_[i] = torch.attr(names[i]);
    has_all_ = has_all_ && !dtype_(handle_of(probe.attr("to")(dtypes_[i])), &dtype_numbers_[i]);
  }

  const py::object capsule = of_torch("DLPACK");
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
  if (exchange_->describe(tensor.ptr(), &view)) {
    PyErr_Clear();
    throw Unfit{};
  }
  view.elements = 1;
  for (int axis = 0; axis < view.rank; ++axis) view.elements *= view.shape[axis];
  expect(view.data && view.elements);
  view.data = static_cast<char*>(view.data) + view.byte_offset;
  return view;
}

View Torch::view(py::handle tensor, bool may_be_watched) const {
  bool is_watched = false;
  if (may_be_watched) {
    const auto answer =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(is_watched_.ptr(), tensor.ptr()));
    if (!answer) PyErr_Clear();  // it has no storage, and is refused below
    is_watched = answer.ptr() == Py_True;
  }
  const View view = view_of_new(tensor);  // which asks for a writable pointer
  if (is_watched) call(watch_, tensor);
  void** const handle = handle_of(tensor);
  int64_t offset = 0, stored = 0;
  expect(!storage_offset_(handle, &offset) && !storage_size_(handle, &stored));
  expect((offset + view.span()) * (view.type.bits / 8) <= stored);
  expect(is_neg_ ? !is_neg_(handle) : !is_true(tensor.attr("is_neg")()));
  return view;
}

py::object Torch::allocate(py::handle beside, int dtype, int64_t rank, const int64_t* shape,
                           const int64_t* strides, void*& data) const {
  // Whoever has replaced torch.empty_like wants to see what is allocated.
  if (!has_all_ || !PyCFunction_Check(empty_like_().ptr())) return {};
  int32_t type, index;
  constexpr int32_t kCpu = 0;
  void** tensor;
  if (device_type_(handle_of(beside), &type) || device_index_(handle_of(beside), &index)) return {};
  try {
    const py::gil_scoped_release unlocked;  // a card's allocator may wait
    if (type != kCpu) {
      const Device card{int8_t(type), int8_t(index)};
      tensor = &(new Tensor(allocate_({shape, rank}, {strides, rank}, dtype_numbers_[dtype], {},
                                      card, {})))
                    ->pointer;
    } else if (allocate_on_cpu_(rank, shape, strides, dtype_numbers_[dtype], type, index,
                                &tensor)) {
      return {};
    }
  } catch (const std::exception&) {
    raise_(std::current_exception());
    throw py::error_already_set();
  }
  PyObject* const wrapped = data_ptr_(tensor, &data) ? nullptr : wrap_(tensor);
  release_(tensor);
  return checked(wrapped);
}

py::object Torch::empty(py::handle beside, int dtype, int64_t length, int64_t rows,
                        void*& data) const {
  const int64_t shape[] = {rows, length}, strides[] = {length, 1}, first = rows == 0;
  py::object tensor = allocate(beside, dtype, 2 - first, shape + first, strides + first, data);
  if (tensor) return tensor;
  const py::object sizes = rows ? py::object(py::make_tuple(rows, length)) : py::int_(length);
  tensor = beside.attr("new_empty")(sizes, py::arg("dtype") = dtypes_[dtype]);
  data = view_of_new(tensor).data;
  return tensor;
}

}  // namespace bn::python
