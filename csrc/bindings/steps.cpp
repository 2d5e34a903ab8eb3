#include "bindings/steps.h"

namespace bn::python {
namespace {

bool has_type_in(py::handle value, py::handle types) {
  return PySequence_Contains(types.ptr(), py::type::handle_of(value).ptr()) == 1;
}

bool is_filled(PyObject* table) { return !table || !PyDict_Check(table) || PyDict_GET_SIZE(table); }

// Whether `test` holds for all that a module has registered as `kind`.
template <class Test>
bool all_in(py::handle module, py::handle kind, Test test) {
  const py::object table = py::getattr(module, kind);
  if (!PyDict_Check(table.ptr())) return false;
  for (const auto entry : py::reinterpret_borrow<py::dict>(table)) {
    if (!test(py::reinterpret_borrow<py::object>(entry.second))) return false;
  }
  return true;
}

}  // namespace

Steps::Steps(py::type deferred, py::module_ plain, FastPath& fast_path)
    : fast_path_(fast_path), deferred_(deferred) {
  norms_ = plain.attr("NORMS"), inert_layers_ = plain.attr("INERT_LAYERS");
  relu_ = plain.attr("RELU"), relus_ = plain.attr("RELUS");
  global_hooks_ = imported("bnkernels._torch", "GLOBAL_HOOKS");
  forward_ = plain.attr("Layer").attr("forward");
  const py::object nn = plain.attr("nn");
  places_ = plain.attr("PLACES"), method_places_ = plain.attr("METHOD_PLACES");
  relu_type_ = plain.attr("RELU_TYPE"), identity_type_ = nn.attr("Identity");
  sequential_type_ = nn.attr("Sequential");
}

bool Steps::is_patched(py::handle type) const {
  return FastPath::is_patched(PyDict_GetItem(places_.ptr(), type.ptr()));
}

bool Steps::is_unwatched(py::handle module) const {
  if (is_patched(py::type::handle_of(module))) return false;
  const py::object own = dict_of(module);
  for (const py::object& name : names_.hooks) {
    if (is_filled(PyDict_GetItem(own.ptr(), name.ptr()))) return false;
  }
  return !PyDict_GetItem(own.ptr(), names_.forward.ptr());
}

bool Steps::is_relu(py::handle callee) const {
  if (has_type(callee, relu_type_)) return is_unwatched(callee);
  const auto is_it = [&](py::handle function) { return callee.is(function); };
  return std::any_of(relus_.begin(), relus_.end(), is_it) && !is_patched(relu_type_);
}

bool Steps::has_global_hooks() const {
  const auto has_any = [](py::handle hooks) { return is_filled(hooks.ptr()); };
  return std::any_of(global_hooks_.begin(), global_hooks_.end(), has_any);
}

bool Steps::can_wait(py::handle layer, py::handle input) const {
  return !has_global_hooks() && torch_.is_tensor(input) && has_type_in(layer, norms_) &&
         of_class(layer, names_.forward).is(forward_) &&
         py::getattr(layer, names_.activation).is_none() && is_unwatched(layer) &&
         !fast_path_.has_users_mode();
}

Extent Steps::buffers_of(py::handle layer) const {
  Extent extent;
  expect(all_in(layer, names_.buffers, [&](py::handle buffer) {
    if (!buffer.is_none()) extent.add(torch_.view_of_new(buffer));
    return true;
  }));
  return extent;
}

bool Steps::is_apart(py::handle value, const Extent& buffers) const {
  return value.is_none() ||
         (fast_path_.is_plain(value) && !buffers.meets(torch_.view_of_new(value)));
}

bool Steps::is_inert(py::handle callee, const Extent& buffers, bool& updates) const {
  if (has_type(callee, sequential_type_)) {
    const auto part_is_inert = [&](py::handle part) { return is_inert(part, buffers, updates); };
    return is_unwatched(callee) && all_in(callee, names_.modules, part_is_inert);
  }
  const bool is_norm = has_type_in(callee, norms_);
  if (!is_norm && !has_type_in(callee, inert_layers_)) return false;
  updates |= is_norm && is_true(py::getattr(callee, names_.training));
  const auto apart = [&](py::handle tensor) { return is_apart(tensor, buffers); };
  return is_unwatched(callee) && all_in(callee, names_.parameters, apart) &&
         all_in(callee, names_.buffers, apart);
}

bool Steps::may_wait_for(py::handle deferred, py::handle callee, py::handle input) const try {
  const py::object layer = py::getattr(deferred, names_.layer);
  if (layer.is_none()) return false;
  const Extent buffers = buffers_of(layer);
  bool updates = false;
  if (!torch_.is_tensor(input) || buffers.meets(torch_.view(input, true)) ||
      !is_inert(callee, buffers, updates))
    return false;
  if (!updates) return true;
  return has_type(deferred, deferred_) && py::getattr(deferred, names_.residual).is_none() &&
         fast_path_.will_run(layer, py::getattr(deferred, names_.value));
} catch (const Unfit&) {
  return false;
}

bool Steps::takes(py::handle deferred, py::handle other, bool is_first) const try {
  const py::object layer = py::getattr(deferred, names_.layer),
                   input = py::getattr(deferred, names_.value);
  if (layer.is_none() || !py::getattr(deferred, names_.residual).is_none() ||
      !torch_.is_tensor(other) || FastPath::is_patched(method_places_)) {
    return false;
  }
  const View x = torch_.view(input, true), r = torch_.view(other, true);
  return !buffers_of(layer).meets(r) && r.is(x.element()) && r.is_beside(x) && r.rank == x.rank &&
         std::equal(r.shape, r.shape + r.rank, x.shape) &&
         (!is_first || std::equal(r.strides, r.strides + r.rank, x.strides));
} catch (const Unfit&) {
  return false;
}

py::object Steps::fused(py::handle layer, py::handle input, py::handle residual) const {
  const py::object output = fast_path_.of_layer(layer, input, residual, py::none(), relu_);
  return output.is_none() ? layer.attr("_normalise")(input, residual, relu_) : output;
}

py::object Steps::at_once(py::handle callee, py::handle layer, py::handle input) const {
  if (is_relu(callee) && can_wait(layer, input)) return fused(layer, input, py::none());
  return deferred_.attr("at_once")(callee, layer, input);
}

py::object Steps::defer(py::handle layer, py::handle input) const {
  if (!can_wait(layer, input)) return deferred_(layer, input);
  auto* const type = reinterpret_cast<PyTypeObject*>(deferred_.ptr());
  const py::object deferred = checked(type->tp_alloc(type, 0));
  py::setattr(deferred, names_.layer, layer), py::setattr(deferred, names_.value, input);
  py::setattr(deferred, names_.residual, py::none());
  return deferred;
}

py::object Steps::read(py::handle deferred, py::handle owner, py::handle name) const {
  const py::handle found = fast_path_.member(owner, fast_path_.own_of(owner), name);
  if (found) return py::reinterpret_borrow<py::object>(found);
  return deferred_.attr("read")(deferred, owner, name);
}

py::object Steps::call(py::handle deferred, py::handle callee, py::handle input) const {
  if (has_type(callee, identity_type_) && can_wait(py::getattr(deferred, names_.layer), input) &&
      is_unwatched(callee)) {
    return py::reinterpret_borrow<py::object>(input);
  }
  if (!may_wait_for(deferred, callee, input))
    return deferred_.attr("call")(deferred, callee, input);
  try {
    return python::call(callee, input);
  } catch (const py::error_already_set&) {
    deferred.attr("release")();
    throw;
  }
}

py::object Steps::through(py::handle callee, py::handle deferred) const {
  const bool waits = !py::getattr(deferred, names_.layer).is_none() &&
                     has_type(callee, identity_type_) && is_unwatched(callee);
  return waits ? py::reinterpret_borrow<py::object>(deferred)
               : deferred_.attr("through")(callee, deferred);
}

py::object Steps::add(py::handle deferred, py::handle other, py::handle spelling) const {
  if (!takes(deferred, other, spelling.equal(names_.reversed))) {
    return deferred_.attr("add")(deferred, other, spelling);
  }
  py::setattr(deferred, names_.residual, other), py::setattr(deferred, names_.spelling, spelling);
  return py::reinterpret_borrow<py::object>(deferred);
}

py::object Steps::activate(py::handle callee, py::handle deferred) const {
  const py::object layer = py::getattr(deferred, names_.layer);
  const py::object residual = py::getattr(deferred, names_.residual);
  if (layer.is_none() || !has_type(deferred, deferred_) || !is_relu(callee) ||
      !fast_path_.is_plain(residual) || has_global_hooks()) {
    return deferred_.attr("activate")(callee, deferred);
  }
  const py::object result = fused(layer, py::getattr(deferred, names_.value), residual);
  for (const py::object* slot : {&names_.layer, &names_.value, &names_.residual}) {
    py::setattr(deferred, *slot, py::none());
  }
  return result;
}

}  // namespace bn::python
