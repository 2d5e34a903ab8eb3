#include "bindings/fast_path.h"

namespace bn::python {

FastPath::FastPath(py::object parts) {
  backends_ = parts.attr("backends"), node_ = parts.attr("node"), unpack_ = parts.attr("unpack");
  apply_ = node_.attr("apply"), gradients_ = node_.attr("gradients_of");
  enforce_ = parts.attr("enforce"), ranks_ = parts.attr("RANKS");
  with_own_mask_ = parts.attr("with_own_mask");
  small_planes_ = parts.attr("small_planes");
  parameter_type_ = imported("torch.nn", "Parameter");
  module_getattr_ = imported("torch.nn", "Module").attr("__getattr__");
  checked_getattr_ = parts.attr("checked_getattr"), users_mode_ = parts.attr("users_mode");
  is_inference_tensor_ = imported("torch", "Tensor").attr("is_inference");
  is_grad_enabled_ = imported("torch", "is_grad_enabled");
  is_inference_ = imported("torch", "is_inference_mode_enabled");
  const py::object found = py::module_::import("bnkernels._torch");
  is_tracing_ = found.attr("is_tracing"), dispatch_modes_ = found.attr("dispatch_modes");
  is_transformed_ = found.attr("is_in_transform"), top_hooks_ = found.attr("top_hooks");
  forward_ad_ = found.attr("forward_ad").attr("__dict__"), level_ = found.attr("DUAL_LEVEL");
  pop_hooks_ = found.attr("pop_hooks"), push_hooks_ = found.attr("push_hooks");
  has_function_mode_ = found.attr("has_function_mode");
  backward_number_ = found.attr("backward_number");
  is_forward_grad_enabled_ = found.attr("is_forward_grad_enabled");
}

bool FastPath::is_observed() const {
  return is_true(call(dispatch_modes_)) || is_true(call(is_transformed_)) ||
         PyLong_AsLong(PyDict_GetItem(forward_ad_.ptr(), level_.ptr())) >= 0;
}

bool FastPath::is_plain(py::handle tensor) const {
  return tensor.is_none() || torch_.is_tensor(tensor) || has_type(tensor, parameter_type_);
}

bool FastPath::requires_grad(py::handle tensor) const {
  return !tensor.is_none() && is_true(py::getattr(tensor, names_.requires_grad));
}

py::object FastPath::own_of(py::handle owner) const {
  const py::handle usual = _PyType_Lookup(&PyBaseObject_Type, names_.getattribute.ptr());
  const py::handle fallback = of_class(owner, names_.getattr);
  const bool is_usual = (fallback.is(module_getattr_) || fallback.is(checked_getattr_)) &&
                        of_class(owner, names_.getattribute).is(usual);
  return is_usual ? dict_of(owner) : py::object();
}

py::handle FastPath::member(py::handle owner, py::handle own, py::handle name) const {
  if (!own || of_class(owner, name)) return {};
  PyObject* found = PyDict_GetItem(own.ptr(), name.ptr());
  for (const py::object& kind : names_.tables) {
    PyObject* const table = found ? nullptr : PyDict_GetItem(own.ptr(), kind.ptr());
    if (!table || !(PyDict_CheckExact(table) || PyODict_CheckExact(table))) break;
    found = PyDict_GetItem(table, name.ptr());
  }
  return found;
}

bool FastPath::is_patched(py::handle places) {
  if (!places) return true;
  for (int i = 0; i < PyTuple_GET_SIZE(places.ptr()); ++i) {
    PyObject* const* const place = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(places.ptr(), i), 0);
    PyObject *const owner = place[0], *const name = place[1];
    PyObject* const found = PyType_Check(owner)
                                ? _PyType_Lookup(reinterpret_cast<PyTypeObject*>(owner), name)
                                : PyDict_GetItem(PyModule_GetDict(owner), name);
    if (found != place[2]) return true;
  }
  return false;
}

// In a backward it may be a checkpoint's repeat, which must do as its first run did.
bool FastPath::has_users_mode() const {
  return (is_true(call(has_function_mode_)) || PyLong_AsLong(call(backward_number_).ptr()) >= 0) &&
         is_true(call(users_mode_));
}

bool FastPath::can_be_saved(py::handle tensor) const {
  return tensor.is_none() || !is_true(call(is_inference_tensor_, tensor));
}

FastPath::Served FastPath::served(py::handle input, const View& x) {
  Served& known = devices_[{x.device.type, x.device.index}];
  if (!known.device) known.device = input.attr("device");
  PyObject* const found = PyDict_GetItem(backends_.ptr(), known.device.ptr());
  const auto backend =
      found ? py::reinterpret_borrow<py::object>(found) : py::object(backends_[known.device]);
  expect(!PyUnicode_Check(backend.ptr()));  // which would be the reason why there is none
  // Freeing the old back end lets other threads run, so it must outlive the change.
  const py::object old = known.backend;
  if (!backend.is(old)) known = {known.device, backend, backend.attr("launcher").cast<Launcher*>()};
  return known;
}

py::object FastPath::of_call(py::handle given, py::handle input, py::handle residual) try {
  bool plain = is_plain(input) && is_plain(residual);
  for (int i = 0; i < call_.tensors; ++i) plain &= is_plain(item(given, i));
  if (!plain || is_true(call(is_tracing_)) || is_observed()) return py::none();
  if (is_true(call(has_function_mode_)) && is_true(call(users_mode_))) return py::none();

  // Of all saved-tensor hooks it serves only those of recompute(), with no others around them.
  py::object packer = py::none();
  bool saves = is_true(call(is_grad_enabled_));
  const bool is_training = is_true(item(given, call_.training));
  const py::object hooks = saves || is_training ? call(top_hooks_, Py_True) : py::none();
  if (!hooks.is_none()) {
    if (!item(hooks, 1).is(unpack_)) return py::none();
    packer = py::reinterpret_borrow<py::object>(item(hooks, 0));
    if (!py::getattr(packer, names_.outer).is_none()) return py::none();
    call(py::getattr(packer, names_.free_unused));
  }
  // In a backward or an autograd function, it may be a run of a reentrant checkpoint.
  if (is_training) {
    const bool in_function =
        !is_true(call(is_forward_grad_enabled_)) && !is_true(call(is_inference_));
    if (in_function || PyLong_AsLong(call(backward_number_).ptr()) >= 0) return py::none();
  }
  const py::handle weight = item(given, call_.weight), bias = item(given, call_.bias);
  expect(!saves ||
         !(requires_grad(item(given, call_.mean)) || requires_grad(item(given, call_.var))));
  saves = saves && (requires_grad(input) || requires_grad(weight) || requires_grad(bias) ||
                    requires_grad(residual));
  expect(!saves || (can_be_saved(input) && can_be_saved(weight)));

  const View x = torch_.view(input, !packer.is_none());
  const Served by = served(input, x);
  py::object with_copy;  // which the backward can rely on
  if (saves && !item(given, call_.mask).is_none()) {
    by.launcher->arguments_of(given, input, x);  // or Python says what is wrong with the mask
    given = with_copy = call(with_own_mask_, given, input);
  }
  Arguments arguments = by.launcher->arguments_of(given, input, x);
  if (!residual.is_none()) {
    if (saves && Smooth::has(arguments.call.activation)) return py::none();
    arguments.call.other = arguments.like_input(torch_.view(residual, !packer.is_none()));
  }
  const auto [output, bits, state] = by.launcher->run_forward(given, arguments, saves, py::none());
  if (!saves) return output;
  const bool saves_input = arguments.call.mode == Mode::kBatch ||
                           Smooth::has(arguments.call.activation) || requires_grad(weight);
  if (saves_input && !packer.is_none()) {
    call(py::getattr(packer, names_.offer), input, residual, output, state);
  }
  const py::tuple saved = py::make_tuple(saves_input ? input : py::none(), weight, bits);
  const py::tuple result = py::make_tuple(output, state, saved);
  if (packer.is_none()) return call(apply_, input, residual, weight, bias, result);
  // Those hooks would keep all that the node saves, which autograd does faster without them.
  call(pop_hooks_);
  PyObject* const given_to_node[] = {input.ptr(), residual.ptr(), weight.ptr(), bias.ptr(),
                                     result.ptr()};
  PyObject* const attached = PyObject_Vectorcall(apply_.ptr(), given_to_node, 5, nullptr);
  {
    const py::error_scope pending;
    call(push_hooks_, item(hooks, 0), item(hooks, 1));
  }
  return checked(attached);
} catch (const Unfit&) {
  return py::none();
}

// Reads the layer as BatchLayer._call does.
py::object FastPath::call_of(py::handle layer, py::handle input, py::handle mask,
                             py::handle activation) const {
  // Each of torch's checks of the input's rank takes the same ones every time.
  const py::handle check = of_class(layer, names_.check);
  PyObject* const ranks = check ? PyDict_GetItem(ranks_.ptr(), check.ptr()) : nullptr;
  if (!ranks || PyDict_GetItem(dict_of(layer).ptr(), names_.check.ptr()) ||
      PySequence_Contains(ranks, py::getattr(input, names_.rank).ptr()) != 1) {
    call(py::getattr(layer, names_.check), input);
  }
  const py::object own = own_of(layer), values = call_.blank();
  const auto set = [&](int field, py::handle value) { call_.set(values, field, value); };
  for (int i = 0; i < call_.tensors; ++i) {
    const py::handle tensor = i == call_.mask ? mask : member(layer, own, item(call_.names, i));
    expect(bool(tensor)), set(i, tensor);  // or it is parametrized, and to be computed only once
  }
  for (int i = call_.tensors; i < call_.count; ++i) {
    const py::handle name =
        i == call_.segment_size ? py::handle(names_.ghost_size) : item(call_.names, i);
    const bool is_attribute = i != call_.cumulative && i != call_.masks_residual &&
                              i != call_.num_groups && i != call_.by_segment;
    if (is_attribute) set(i, py::getattr(layer, name));
  }
  set(call_.cumulative, Py_False), set(call_.by_segment, Py_False);
  set(call_.masks_residual, activation.is_none() ? Py_True : Py_False);
  expect(mask.is_none() || item(values, call_.segment_size).is_none());
  if (!activation.is_none()) {
    set(call_.activation, item(activation, 0)), set(call_.slope, item(activation, 1));
  }
  const auto is_absent = [&](int field) { return item(values, field).is_none(); };
  if (!is_true(item(values, call_.training))) {
    set(call_.counter, py::none()), set(call_.segment_size, py::none());
    set(call_.training, py::bool_(is_absent(call_.mean) && is_absent(call_.var)));
  } else if (!is_true(py::getattr(layer, names_.tracks))) {
    for (int field : {call_.mean, call_.var, call_.counter}) set(field, py::none());
  }
  if (is_absent(call_.momentum) && is_absent(call_.counter)) set(call_.momentum, py::float_(0.0));
  return values;
}

// Reads the layer as GroupNorm._call does.
py::object FastPath::call_of_group_norm(py::handle layer, py::handle activation) const {
  const py::object own = own_of(layer), values = call_.blank();
  const auto set = [&](int field, py::handle value) { call_.set(values, field, value); };
  for (int field : {call_.weight, call_.bias}) {
    const py::handle tensor = member(layer, own, item(call_.names, field));
    expect(bool(tensor)), set(field, tensor);
  }
  for (int field : {call_.num_groups, call_.eps, call_.variant, call_.activation, call_.slope}) {
    set(field, py::getattr(layer, item(call_.names, field)));
  }
  expect(!item(values, call_.num_groups).is_none());
  if (!activation.is_none()) {
    set(call_.activation, item(activation, 0)), set(call_.slope, item(activation, 1));
  }
  set(call_.segment_size, py::int_(1)), set(call_.momentum, py::float_(0.0));
  for (int field : {call_.training, call_.masks_residual}) set(field, Py_True);
  for (int field : {call_.cumulative, call_.by_segment}) set(field, Py_False);
  return values;
}

py::object FastPath::of_layer(py::handle layer, py::handle input, py::handle residual,
                              py::handle mask, py::handle activation) try {
  if (input.is_none() || !is_plain(input)) return py::none();
  // Fusion looks for patches before it gives an activation. The class has no such list if a wrapper
  // has kept our `forward` past `revert`.
  if (activation.is_none() && is_patched(of_class(layer, names_.stands_in_for))) return py::none();
  if (of_class(layer, names_.has_groups) && mask.is_none()) {
    // Python decides who computes one whose planes may be too small.
    const View x = torch_.view(input, true);
    expect(x.rank >= 2 && x.elements);
    const auto small = py::getattr(small_planes_, names_.small_plane).cast<int64_t>();
    expect(x.elements / x.shape[0] / x.shape[1] >= small);
    return of_call(call_of_group_norm(layer, activation), input, residual);
  }
  if (!of_class(layer, names_.ghost_size)) return py::none();  // others build their Call in Python
  if (PyDict_GetItem(dict_of(layer).ptr(), names_.train.ptr())) call(enforce_, layer);
  const py::handle has_peers = of_class(layer, names_.has_peers);
  if (has_peers && is_true(call(has_peers, layer))) return py::none();
  return of_call(call_of(layer, input, mask, activation), input, residual);
} catch (const Unfit&) {
  return py::none();
}

bool FastPath::will_run(py::handle layer, py::handle input) const try {
  const py::object given = call_of(layer, input, py::none(), py::none());
  Arguments(torch_, call_, given, input, torch_.view(input, true)).take_forward();
  return !requires_grad(item(given, call_.mean)) && !requires_grad(item(given, call_.var)) &&
         (!is_true(call(is_grad_enabled_)) ||
          (can_be_saved(input) && can_be_saved(item(given, call_.weight))));
} catch (const py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return false;
}

py::object FastPath::forward(py::handle node, py::handle, py::handle, py::handle, py::handle,
                             py::handle result) const {
  py::setattr(node, names_.state, item(result, 1)),
      py::setattr(node, names_.to_save, item(result, 2));
  return py::reinterpret_borrow<py::object>(item(result, 0));
}

py::object FastPath::backward(py::handle node, py::handle grad_output) const {
  const py::object state = py::getattr(node, names_.state), saved = py::getattr(node, names_.saved);
  if (item(state, state_.group).is_none() && item(state, state_.bits).is_none() &&
      torch_.is_tensor(grad_output) && !is_true(call(is_grad_enabled_)) && !is_observed()) {
    const py::object grads =
        item(state, state_.launcher)
            .cast<Launcher&>()
            .backward(state, grad_output, saved, py::getattr(node, names_.needed), py::none(),
                      py::none());
    if (!grads.is_none())
      return py::make_tuple(item(grads, 0), item(grads, 1), item(grads, 2), item(grads, 3),
                            py::none());
  }
  return call(gradients_, node, grad_output, saved);
}

}  // namespace bn::python
