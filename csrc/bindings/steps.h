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

  py::object defer(py::handle deferred_class, py::handle callee, py::handle given) const {
    const bool is_biased = has_type(given, biased_type_);
    Waiting waiting{py::none(), is_biased ? py::getattr(given, tensor_) : owned(given),
                    is_biased ? py::getattr(given, bias_) : py::none()};
    const py::object followers = python::call(followers_of_, callee);
    if (!torch_.is_tensor(waiting.input) || !all_hold(if_unwatched_) ||
        (is_biased && followers.is_none())) {
      return python::call(deferred_class, callee, given);
    }
    if (followers.is_none() || is_true(followers)) {
      step(callee, waiting);
      if (python::call(followers_of_, waiting.layer).is_none())
        waiting = {py::none(), finish(waiting), py::none()};
    } else {
      waiting.layer = owned(callee);
    }
    auto* const type = reinterpret_cast<PyTypeObject*>(deferred_class.ptr());
    const py::object deferred = checked(type->tp_alloc(type, 0));
    py::setattr(deferred, layer_, waiting.layer);
    py::setattr(deferred, value_, waiting.input);
    if (!waiting.bias.is_none()) py::setattr(deferred, bias_, waiting.bias);
    return deferred;
  }

  py::object through(py::handle callee, py::handle deferred) const {
    const bool skips = is_true(python::call(does_nothing_, callee));
    return skips && !waiting_in(deferred).is_none() ? owned(deferred)
                                                    : deferred.attr("through")(callee, deferred);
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
    for (const py::handle held : {layer_, value_, residual_})
      py::setattr(deferred, held, py::none());
    return output;
  }

  // As `run` in sequences.py.
  py::object run(py::handle modules, py::handle input) const {
    if (!all_hold(if_unwatched_)) return python::call(run_, modules, input);
    Waiting waiting{py::none(), owned(input), py::none()};
    for (const py::handle module : modules) step(module, waiting);
    return finish(waiting);
  }

 private:
  // The three that `run_and_defer` in sequences.py takes and returns.
  struct Waiting {
    py::object layer, input, bias;
  };

  // Takes one module of a sequence. That function gets it if it needs more than these simple cases.
  void step(py::handle module, Waiting& waiting) const {
    auto& [layer, input, bias] = waiting;
    const py::object none = py::none();
    if (!layer.is_none()) {
      if (const py::object output = fused(module, layer, input, none, bias); !output.is_none()) {
        return void(waiting = {none, output, none});
      }
      if (is_true(python::call(does_nothing_, module))) return;
    }
    py::object parts = none;
    const bool is_plain = torch_.is_tensor(input);
    if (is_plain && is_true(python::call(is_open_, module))) {
      // Only code of the user's could change a module's children while they run.
      parts = is_true(python::call(is_sequence_, module)) ? owned(module)
              : is_inert(module, none)                    ? python::call(contents_if_inert_, module)
                                                          : none;
    } else if (is_plain && layer.is_none()) {
      if (!is_true(python::call(may_wait_, module)))
        return void(input = python::call(module, input));
      layer = owned(module);
      if ((parts = python::call(followers_of_, module)).is_none() || !is_true(parts)) return;
    }
    if (!parts.is_none()) {
      for (const py::handle part : parts) step(part, waiting);
      return;
    }
    const py::object left =
        python::call(run_and_defer_, py::make_tuple(module), layer, input, bias);
    waiting = {owned(item(left, 0)), owned(item(left, 1)), owned(item(left, 2))};
  }

  py::object finish(const Waiting& waiting) const {
    const auto& [layer, input, bias] = waiting;
    if (layer.is_none()) return input;
    const py::object output =
        python::call(directly_, layer, input, Py_None, Py_None, Py_None, bias);
    return output.is_none() ? python::call(finish_, layer, input, bias) : output;
  }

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

  // With a `layer`, also whether its tensors are apart from that one's buffers.
  bool is_inert(py::handle callee, py::handle layer) const {
    const py::object parts = python::call(contents_if_inert_, callee);
    if (parts.is_none()) return false;
    for (const py::handle part : parts) {
      if (!part.is_none() &&
          !(py::isinstance(part, module_type_) ? is_inert(part, layer)
                                               : layer.is_none() || is_apart(part, layer)))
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

  const Torch torch_;
  const py::dict parts_;
  const py::tuple if_unwatched_ = parts_["if_unwatched"];
  const py::object followers_of_ = parts_["followers_of"], activation_of_ = parts_["activation_of"];
  const py::object attribute_ = parts_["attribute"],
                   contents_if_inert_ = parts_["contents_if_inert"];
  const py::object has_patched_methods_ = parts_["has_patched_methods"];
  const py::object will_run_ = parts_["will_run"], directly_ = parts_["directly"];
  const py::object run_ = parts_["run"], run_and_defer_ = parts_["run_and_defer"];
  const py::object is_open_ = parts_["is_open"], may_wait_ = parts_["may_wait"],
                   finish_ = parts_["finish"];
  const py::object biased_type_ = parts_["biased"], tensor_ = interned("tensor"),
                   bias_ = interned("bias");
  const py::object does_nothing_ = parts_["does_nothing"], is_sequence_ = parts_["is_sequence"];
  const py::object parameter_type_ = imported("torch.nn", "Parameter"),
                   module_type_ = imported("torch.nn", "Module");
  const py::object spelling_ = interned("spelling"), buffers_ = interned("_buffers");
  const py::object layer_ = interned("layer"), value_ = interned("value");
  const py::object residual_ = interned("residual"), by_python_ = interned("by_python");
};

}  // namespace bn::python
