#include "bindings/fast_path.h"

namespace bn::python {

bool FastPath::is_plain(py::handle tensor) const {
  return tensor.is_none() ||
         PySet_Contains(plain_types_.ptr(), py::type::handle_of(tensor).ptr()) == 1;
}

bool FastPath::requires_grad(py::handle tensor) const {
  return !tensor.is_none() && is_true(py::getattr(tensor, names_.requires_grad));
}

// Throws Unfit for a tensor that autograd would refuse, so that Python says which.
bool FastPath::needs_node(py::handle given, py::handle input, py::handle residual) const {
  if (!is_true(call(is_grad_enabled_))) return false;
  expect(!requires_grad(item(given, call_.mean)) && !requires_grad(item(given, call_.var)));
  const py::handle weight = item(given, call_.weight), bias = item(given, call_.bias);
  const py::handle leaves[] = {input, weight, bias, residual, item(given, call_.input_bias)};
  if (std::none_of(leaves, leaves + 5, [&](py::handle t) { return requires_grad(t); }))
    return false;
  for (const py::handle saved : {input, weight}) {
    expect(saved.is_none() || !is_true(call(is_inference_, saved)));
  }
  return true;
}

FastPath::Served FastPath::served(py::handle input, const View& x) {
  Served& known = devices_[{x.device.type, x.device.index}];
  if (!known.device) known.device = input.attr("device");
  PyObject* const found = PyDict_GetItem(backends_.ptr(), known.device.ptr());
  const py::object backend = found ? owned(found) : py::object(backends_[known.device]);
  expect(!PyUnicode_Check(backend.ptr()));  // which would be the reason why there is none
  // Freeing the old back end lets other threads run, so it must outlive the change.
  const py::object old = known.backend;
  if (!backend.is(old)) known = {known.device, backend, backend.attr("launcher").cast<Launcher*>()};
  return known;
}

py::object FastPath::run(py::handle given, py::handle input, py::handle residual) try {
  bool is_ordinary = !input.is_none() && is_plain(input) && is_plain(residual);
  for (int i = 0; i < call_.tensors; ++i) is_ordinary &= is_plain(item(given, i));
  const bool moves = is_true(item(given, call_.training)) &&
                     !(item(given, call_.mean).is_none() && item(given, call_.counter).is_none());
  if (!is_ordinary || !all_hold(of_any_call_) || !all_hold(of_any_forward_) ||
      (moves && !all_hold(of_moving_forward_)) ||
      (is_true(call(has_mode_)) && is_true(call(users_mode_)))) {
    return py::none();
  }
  const bool saves = needs_node(given, input, residual);

  // Of all saved-tensor hooks it serves only those of recompute(), with no others around them.
  const py::object hooks = call(top_hooks_, /* even while a compiler traces */ Py_True);
  const bool recomputes = !hooks.is_none();
  if (recomputes && (saves || moves)) {
    if (!item(hooks, 1).is(unpack_)) return py::none();
    if (!py::getattr(item(hooks, 0), names_.outer).is_none()) return py::none();
    call_method(item(hooks, 0), names_.free_unused);
  }

  const View x = torch_.view(input, recomputes);
  const Served by = served(input, x);
  py::object with_own_mask;  // the user may change theirs before the backward
  if (const py::handle mask = item(given, call_.mask); saves && !mask.is_none()) {
    by.launcher->arguments_of(given, input, x);  // or Python says what is wrong with the mask
    given = with_own_mask = call_.replaced(given, call_.mask, call_method(mask, names_.clone));
  }
  Arguments arguments = by.launcher->arguments_of(given, input, x);
  if (!residual.is_none()) {
    expect(!saves || !arguments.call.activation || arguments.piecewise_linear());
    arguments.call.other = arguments.like_input(torch_.view(residual, recomputes));
  }
  const auto [output, bits, state] = by.launcher->run_forward(given, arguments, saves, py::none());
  if (!saves) return output;
  const bool saves_input =
      arguments.call.mode == Mode::kBatch || is_true(call(saves_input_, given));
  if (saves_input && recomputes) {
    call_method(item(hooks, 0), names_.offer, input, residual, output, state);
  }
  const py::tuple saved =
      py::make_tuple(saves_input ? input : py::none(), item(given, call_.weight), bits);
  return attach(hooks, input, residual, given, py::make_tuple(output, state, saved));
} catch (const Unfit&) {
  return py::none();
}

// The hooks of recompute() would keep all that the node saves, which autograd does faster alone.
py::object FastPath::attach(py::handle hooks, py::handle input, py::handle residual,
                            py::handle given, py::handle result) const {
  PyObject* const arguments[] = {input.ptr(),
                                 residual.ptr(),
                                 item(given, call_.weight).ptr(),
                                 item(given, call_.bias).ptr(),
                                 item(given, call_.input_bias).ptr(),
                                 result.ptr()};
  if (!hooks.is_none()) call(pop_hooks_);
  const auto attached =
      py::reinterpret_steal<py::object>(PyObject_Vectorcall(apply_.ptr(), arguments, 6, nullptr));
  if (!hooks.is_none()) {
    const py::error_scope pending;
    call(push_hooks_, item(hooks, 0), item(hooks, 1));
  }
  if (!attached) throw py::error_already_set();
  return attached;
}

py::object FastPath::run_layer(py::handle is_direct, py::handle call_of, py::handle layer,
                               py::handle input, py::handle residual, py::handle activation,
                               py::handle mask, py::handle input_bias) {
  if (!torch_.is_tensor(input)) return py::none();
  const py::object only_runs =
      call(is_direct, layer, py::getattr(input, names_.rank), py::bool_(!mask.is_none()));
  if (only_runs.is_none()) return only_runs;
  py::object given = call(call_of, layer, activation);
  if (!mask.is_none()) given = call_.replaced(given, call_.mask, mask);
  if (!input_bias.is_none()) given = call_.replaced(given, call_.input_bias, input_bias);
  const py::object output = is_true(only_runs) ? run(given, input, residual) : py::none();
  return output.is_none() ? layer.attr("_compute")(given, input, residual) : output;
}

py::object FastPath::fits(py::handle is_direct, py::handle call_of, py::handle layer,
                          py::handle input) const try {
  expect(is_true(call(is_direct, layer, py::getattr(input, names_.rank), Py_False)));
  const py::object given = call(call_of, layer, py::none());
  Arguments(torch_, call_, given, input, torch_.view(input, true)).take_forward();
  needs_node(given, input, py::none());
  return py::bool_(true);
} catch (const Unfit&) {
  return py::bool_(false);
}

py::object FastPath::forward(py::handle node, py::handle, py::handle, py::handle, py::handle,
                             py::handle, py::handle result) const {
  py::setattr(node, names_.state, item(result, 1));
  py::setattr(node, names_.to_save, item(result, 2));
  return owned(item(result, 0));
}

py::object FastPath::backward(py::handle node, py::handle grad_output) const {
  const py::object state = py::getattr(node, names_.state), saved = py::getattr(node, names_.saved);
  if (item(state, state_.peers).is_none() && item(state, state_.bits).is_none() &&
      torch_.is_tensor(grad_output) && !is_true(call(is_grad_enabled_)) && all_hold(of_any_call_)) {
    const py::object needed = py::getattr(node, names_.needed), none = py::none();
    Launcher& launcher = item(state, state_.launcher).cast<Launcher&>();
    const py::object grads = launcher.backward(state, grad_output, saved, needed, none, none);
    if (!grads.is_none()) {
      return py::make_tuple(item(grads, 0), item(grads, 1), item(grads, 2), item(grads, 3),
                            item(grads, 4), none);
    }
  }
  return call(gradients_, node, grad_output, saved);
}

}  // namespace bn::python
