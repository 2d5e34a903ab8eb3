// The fast path: it takes an ordinary Call to its launcher and ties the result into the graph, with
// no Python in between. After a convolution the interpreter has left the CPU's cache, so the Python
// route would take longer than stock's whole call.
//
// bnkernels/_ops/fast_path.py sets it up, and says which calls are ordinary.
#pragma once

#include "bindings/launcher.h"

namespace bn::python {

class FastPath {
 public:
  explicit FastPath(py::kwargs parts) : parts_(parts) {}

  // Returns None, and changes nothing, unless the call is ordinary.
  py::object run(py::handle call, py::handle input, py::handle residual);
  // The same from a layer, by Python's verdicts `is_direct(layer, rank, has_mask)` and
  // `call_of(layer, activation)`. It returns None if the first gives None, or the input is of a
  // subclass. If that gives False, or the call is not ordinary, the layer's `_compute` gets it.
  py::object run_layer(py::handle is_direct, py::handle call_of, py::handle layer, py::handle input,
                       py::handle residual, py::handle activation, py::handle mask,
                       py::handle input_bias);
  // Whether that is sure not to raise, since the launcher would take the call as it is.
  py::object fits(py::handle is_direct, py::handle call_of, py::handle layer,
                  py::handle input) const;
  // The two methods of the autograd node.
  py::object forward(py::handle node, py::handle input, py::handle residual, py::handle weight,
                     py::handle bias, py::handle input_bias, py::handle result) const;
  py::object backward(py::handle node, py::handle grad_output) const;

 private:
  struct Served {
    py::object device, backend;
    Launcher* launcher = nullptr;
  };

  bool is_plain(py::handle tensor) const;
  bool requires_grad(py::handle tensor) const;
  bool needs_node(py::handle call, py::handle input, py::handle residual) const;
  Served served(py::handle input, const View& x);
  py::object attach(py::handle hooks, py::handle input, py::handle residual, py::handle call,
                    py::handle result) const;

  const Torch torch_;
  const CallFields call_;
  const StateFields state_;
  const py::dict parts_;
  const py::object backends_ = parts_["backends"], plain_types_ = parts_["plain_types"];
  const py::object apply_ = parts_["apply"], gradients_ = parts_["gradients_of"];
  const py::object saves_input_ = parts_["saves_input"], unpack_ = parts_["unpack"];
  const py::tuple of_any_call_ = parts_["of_any_call"], of_any_forward_ = parts_["of_any_forward"];
  const py::tuple of_moving_forward_ = parts_["of_moving_forward"];
  const py::object users_mode_ = parts_["users_mode"], has_mode_ = of_torch("has_function_mode");
  const py::object top_hooks_ = of_torch("top_hooks"), pop_hooks_ = of_torch("pop_hooks");
  const py::object push_hooks_ = of_torch("push_hooks");
  const py::object is_grad_enabled_ = imported("torch", "is_grad_enabled");
  const py::object is_inference_ = imported("torch", "Tensor").attr("is_inference");
  std::map<std::pair<int, int>, Served> devices_;
  const struct {
    py::object requires_grad = interned("requires_grad"), outer = interned("outer");
    py::object free_unused = interned("free_unused"), offer = interned("offer");
    py::object state = interned("state"), to_save = interned("to_save");
    py::object saved = interned("saved_tensors"), needed = interned("needs_input_grad");
    py::object clone = interned("clone"), rank = interned("ndim");
  } names_{};
};

}  // namespace bn::python
