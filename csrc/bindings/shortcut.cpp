#include "bindings/shortcut.h"

namespace bn::python {

Shortcut::Shortcut(py::object backends, py::type norm_type, py::object node, py::tuple watchers,
                   py::object checkpoints)
    : backends_(backends),
      norm_type_(norm_type),
      node_(node),
      checkpoints_(checkpoints),
      watchers_(watchers) {
  const py::module_ torch = py::module_::import("torch");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  usual_getattr_ = torch.attr("nn").attr("Module").attr("__getattr__");
  usual_getattribute_ = torch.attr("nn").attr("Module").attr("__getattribute__");
  forward_ad_ = py::module_::import("torch.autograd.forward_ad");
  is_grad_enabled_ = torch.attr("is_grad_enabled");
}

bool Shortcut::is_watched() const {
  for (const py::handle watcher : watchers_) {
    if (is_true(call(watcher))) return true;
  }
  return PyLong_AsLong(py::getattr(forward_ad_, names_.level).ptr()) >= 0;
}

bool Shortcut::is_plain(py::handle tensor) const {
  const py::handle type = py::type::handle_of(tensor);
  return tensor.is_none() || torch_.is_tensor_type(type) || type.is(parameter_type_);
}

bool Shortcut::looks_up_as_usual(py::handle owner) const {
  PyTypeObject* const type = Py_TYPE(owner.ptr());
  return _PyType_Lookup(type, names_.getattr.ptr()) == usual_getattr_.ptr() &&
         _PyType_Lookup(type, names_.getattribute.ptr()) == usual_getattribute_.ptr();
}

bool Shortcut::requires_grad(py::handle tensor) const {
  return !tensor.is_none() && is_true(py::getattr(tensor, names_.requires_grad));
}

Shortcut::Served Shortcut::served(py::handle input) {
  const dlpack::Device device = torch_.view_of_new(input).device;
  Served& known = devices_[{device.type, device.index}];
  if (!known.device) known.device = input.attr("device");
  const py::object backend = backends_[known.device];
  expect(!PyUnicode_Check(backend.ptr()));  // which would be the reason why there is none
  if (!backend.is(known.backend)) {
    known = {known.device, backend, backend.attr("launcher").cast<Launcher*>()};
  }
  return known;
}

py::object Shortcut::of_function(py::handle input, py::handle residual, const py::tuple& norm) try {
  expect(is_plain(input) && is_plain(residual) && PyFloat_Check(item(norm, kEps).ptr()));
  for (int i = kWeight; i <= kBatches; ++i) expect(is_plain(item(norm, i)));
  expect(!is_watched());
  expect(!is_true(item(norm, kTraining)) || !is_true(call(checkpoints_)));
  const Served by = served(input);

  if (is_true(call(is_grad_enabled_))) {
    expect(!requires_grad(item(norm, kMean)) && !requires_grad(item(norm, kVar)));
    const py::handle weight = item(norm, kWeight), bias = item(norm, kBias);
    if (requires_grad(input) || requires_grad(weight) || requires_grad(bias) ||
        requires_grad(residual)) {
      for (int i = kWeight; i <= kVar; ++i) {  // the node takes only vectors
        expect(item(norm, i).is_none() || torch_.view_of_new(item(norm, i)).rank == 1);
      }
      expect(residual.is_none() || !Smooth::has(number_of(item(norm, kActivation))));
      auto* const type = reinterpret_cast<PyTypeObject*>(norm_type_.ptr());
      const py::object named =
          checked(PyTuple_Type.tp_new(type, py::make_tuple(norm).ptr(), nullptr));
      return node_(input, residual, weight, bias, py::make_tuple(by.backend, named));
    }
  }
  return by.launcher->forward(input, residual, norm, py::none(), py::none(), py::none(),
                              py::none());
} catch (const Unfit&) {
  return py::none();
}

// What Module.__getattr__ would find, if nothing comes before it: not the attribute of a pruned
// weight, nor the property of a parametrized one.
py::handle Shortcut::registered(py::handle layer, py::handle own, const py::object& name) const {
  expect(!_PyType_Lookup(Py_TYPE(layer.ptr()), name.ptr()) &&
         !PyDict_GetItem(own.ptr(), name.ptr()));
  for (const py::object* kind : {&names_.parameters, &names_.buffers}) {
    PyObject* const table = PyDict_GetItem(own.ptr(), kind->ptr());
    expect(table && (PyDict_CheckExact(table) || PyODict_CheckExact(table)));
    if (PyObject* const found = PyDict_GetItem(table, name.ptr())) return found;
  }
  throw Unfit{};
}

// Reads the layer as Layer._norm does.
py::tuple Shortcut::norm_of(py::handle layer, py::handle activation) const {
  expect(looks_up_as_usual(layer));
  const py::object own = dict_of(layer);
  py::object tensors[5];
  for (int i = kWeight; i <= kBatches; ++i) {
    tensors[i] = py::reinterpret_borrow<py::object>(registered(layer, own, names_.tensors[i]));
  }
  bool training = is_true(py::getattr(layer, names_.training));
  if (!training) {
    tensors[kBatches] = py::none();
    training = tensors[kMean].is_none() && tensors[kVar].is_none();
  } else if (!is_true(py::getattr(layer, names_.tracks))) {
    tensors[kMean] = tensors[kVar] = tensors[kBatches] = py::none();
  }
  py::object momentum = py::getattr(layer, names_.momentum);
  if (momentum.is_none() && tensors[kBatches].is_none()) momentum = py::float_(0.0);
  expect(momentum.is_none() || PyFloat_Check(momentum.ptr()));
  return py::make_tuple(tensors[kWeight], tensors[kBias], tensors[kMean], tensors[kVar],
                        tensors[kBatches], training, momentum, py::getattr(layer, names_.eps),
                        activation, py::getattr(layer, names_.variant), false);
}

py::object Shortcut::of_layer(py::handle layer, py::handle input, py::handle residual,
                              py::handle activation) try {
  return of_function(input, residual, norm_of(layer, activation));
} catch (const Unfit&) {
  return py::none();
}

}  // namespace bn::python
