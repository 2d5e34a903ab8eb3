// Runs the commonest steps of a fused forward with no Python frame. After a convolution the
// interpreter is out of cache, and its frames would take longer than fusing a small block saves.
//
// It looks up Python's verdicts on the modules, and looks at the tensors' memory. Unless all is
// plain, it leaves the step to Python: to deferred.py or sequences.py in _conversion/fusion.
#pragma once

#include "bindings/tensors.h"

namespace bn::python {

class Steps {
 public:
  explicit Steps(py::kwargs parts) : parts_(parts) {}

  py::object defer(py::handle deferred_class, py::handle layer, py::handle given) const {
    const bool is_biased = has_type(given, biased_type_);
    const py::object input = is_biased ? py::getattr(given, tensor_) : owned(given);
    if (!torch_.is_tensor(input) || !is_true(python::call(is_norm_, layer)) ||
        !all_hold(if_unwatched_)) {
      return python::call(deferred_class, layer, given);
    }
    auto* const type = reinterpret_cast<PyTypeObject*>(deferred_class.ptr());
    const py::object deferred = checked(type->tp_alloc(type, 0));
    set(deferred, layer, input);
    if (is_biased) py::setattr(deferred, bias_, py::getattr(given, bias_));
    return deferred;
  }

  py::object read(py::handle deferred, py::handle owner, py::handle name) const {
    const py::object value = python::call(attribute_, owner, name);
    return value.ptr() == Py_NotImplemented ? deferred.attr("read")(owner, name) : value;
  }

  py::object call(py::handle deferred, py::handle callee, py::handle input) const {
    const py::object layer = waiting_in(deferred);
    if (layer.is_none() || !py::getattr(deferred, residual_).is_none() || !is_apart(input, layer) ||
        !is_inert(callee, layer) ||
        !is_true(python::call(will_run_, layer, py::getattr(deferred, value_)))) {
      return deferred.attr("call")(callee, input);
    }
    try {
      return python::call(callee, input);
    } catch (const py::error_already_set&) {
      deferred.attr("release")();
      throw;
    }
  }

  py::object add(py::handle deferred, py::handle other, py::handle spelling) const {
    const py::object layer = py::getattr(deferred, layer_);
    if (layer.is_none() || !py::getattr(deferred, residual_).is_none() ||
        is_true(python::call(has_patched_methods_)) ||
        !is_apart(other, layer, py::getattr(deferred, value_))) {
      return deferred.attr("add")(other, spelling);
    }
    py::setattr(deferred, residual_, other);
    py::setattr(deferred, spelling_, spelling);
    return owned(deferred);
  }

  py::object activate(py::handle callee, py::handle deferred) const {
    const py::object layer = waiting_in(deferred);
    const py::object output =
        layer.is_none() ? layer
                        : fused(callee, layer, py::getattr(deferred, value_),
                                py::getattr(deferred, residual_), py::getattr(deferred, bias_));
    if (output.is_none()) return deferred.attr("activate")(callee, deferred);
    set(deferred, py::none(), py::none());
    return output;
  }

  // Runs a sequence, as `run` in sequences.py would. Its `run_and_defer` gets each module that
  // needs more than a simple call or a simple fusion.
  py::object run(py::handle modules, py::handle first_input) const {
    if (!all_hold(if_unwatched_)) return python::call(run_, modules, first_input);
    const py::object none = py::none();
    py::object input = owned(first_input), layer = none,
               bias = none;  // as `run_and_defer` has them
    for (const py::handle module : modules) {
      const py::object output = layer.is_none() ? none : fused(module, layer, input, none, bias);
      if (!output.is_none()) {
        input = output;
        layer = bias = none;
      } else if (!layer.is_none() || !torch_.is_tensor(input) ||
                 is_true(python::call(is_open_, module))) {
        const py::object left =
            python::call(run_and_defer_, py::make_tuple(module), layer, input, bias);
        layer = owned(item(left, 0));
        input = owned(item(left, 1));
        bias = owned(item(left, 2));
      } else if (is_true(python::call(may_wait_, module))) {
        layer = owned(module);
      } else {
        input = python::call(module, input);
      }
    }
    if (layer.is_none()) return input;
    const py::object output = python::call(directly_, layer, input, none, none, none, bias);
    return output.is_none() ? python::call(finish_, layer, input, bias) : output;
  }

 private:
  // The norm that waits, if `defer` has made it wait. Or else None.
  py::object waiting_in(py::handle deferred) const {
    return is_true(py::getattr(deferred, by_python_)) ? py::none() : py::getattr(deferred, layer_);
  }

  // Whether it is a plain tensor, with the form of `like` if that is given, and is sure to share no
  // memory with the layer's buffers.
  bool is_apart(py::handle tensor, py::handle layer, py::handle like = {}) const try {
    expect(torch_.is_tensor(tensor) || (!like && has_type(tensor, parameter_type_)));
    const View view = torch_.view(tensor, torch_.is_tensor(tensor));
    expect(!like || view.has_form_of(torch_.view(like, true)));
    for (const auto [name, buffer] : py::dict(py::getattr(layer, buffers_))) {
      expect(buffer.is_none() || !view.may_overlap(torch_.view_of_new(buffer)));
    }
    return true;
  } catch (const Unfit&) {
    return false;
  }

  bool is_inert(py::handle callee, py::handle layer) const {
    const py::object parts = python::call(contents_if_inert_, callee);
    if (parts.is_none()) return false;
    for (const py::handle part : parts) {
      if (!part.is_none() &&
          !(py::isinstance(part, module_type_) ? is_inert(part, layer) : is_apart(part, layer)))
        return false;
    }
    return true;
  }

  // None, with nothing done, unless the callee is an activation and the layer can run directly.
  py::object fused(py::handle callee, py::handle layer, py::handle input, py::handle residual,
                   py::handle bias) const {
    if (!residual.is_none() && !torch_.is_tensor(residual)) return py::none();
    const py::object activation = python::call(activation_of_, callee);
    return activation.is_none()
               ? activation
               : python::call(directly_, layer, input, residual, activation, Py_None, bias);
  }

  void set(py::handle deferred, py::handle layer, py::handle value) const {
    py::setattr(deferred, layer_, layer);
    py::setattr(deferred, value_, value);
    py::setattr(deferred, residual_, py::none());
  }

  const Torch torch_;
  const py::dict parts_;
  const py::tuple if_unwatched_ = parts_["if_unwatched"];
  const py::object is_norm_ = parts_["is_norm"], activation_of_ = parts_["activation_of"];
  const py::object attribute_ = parts_["attribute"],
                   contents_if_inert_ = parts_["contents_if_inert"];
  const py::object has_patched_methods_ = parts_["has_patched_methods"];
  const py::object will_run_ = parts_["will_run"], directly_ = parts_["directly"];
  const py::object run_ = parts_["run"], run_and_defer_ = parts_["run_and_defer"];
  const py::object is_open_ = parts_["is_open"], may_wait_ = parts_["may_wait"],
                   finish_ = parts_["finish"];
  const py::object biased_type_ = parts_["biased"], tensor_ = interned("tensor"),
                   bias_ = interned("bias");
  const py::object parameter_type_ = imported("torch.nn", "Parameter"),
                   module_type_ = imported("torch.nn", "Module");
  const py::object spelling_ = interned("spelling"), buffers_ = interned("_buffers");
  const py::object layer_ = interned("layer"), value_ = interned("value");
  const py::object residual_ = interned("residual"), by_python_ = interned("by_python");
};

}  // namespace bn::python
