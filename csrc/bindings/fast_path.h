// The fast path: it takes an ordinary call from a layer to its launcher, with no Python in between.
// After a convolution the interpreter has left the CPU's cache, so the Python route would take
// longer than stock's whole call.
//
// It takes a call only if the tensors are plain and no mode or hook is watching, so that
// `normalise` in Python could only run the kernels directly. For any other call it returns None.
#pragma once

#include "bindings/launcher.h"

namespace bn::python {

class FastPath {
 public:
  // Takes the module bnkernels/_layers/fast_path.py, whose names it uses.
  explicit FastPath(py::object parts);

  py::object of_call(py::handle call, py::handle input, py::handle residual);
  // An `activation` is one that fusion has found, with any residual. With none, the layer's own
  // applies.
  py::object of_layer(py::handle layer, py::handle input, py::handle residual, py::handle mask,
                      py::handle activation);
  // The two methods of the autograd node.
  py::object forward(py::handle node, py::handle input, py::handle residual, py::handle weight,
                     py::handle bias, py::handle result) const;
  py::object backward(py::handle node, py::handle grad_output) const;

  // Whether a call of the layer is sure not to raise. Throws Unfit if it cannot tell.
  bool will_run(py::handle layer, py::handle input) const;
  // Whether any of these places, as bnkernels/_patches.py makes them, holds another function now.
  static bool is_patched(py::handle places);
  // Whether a TorchFunctionMode of the user's expects to see torch's functions called.
  bool has_users_mode() const;
  // None, a Tensor or a Parameter.
  bool is_plain(py::handle tensor) const;
  // The owner's __dict__, if it finds its attributes as any Module does. Or else null.
  py::object own_of(py::handle owner) const;
  // What `owner.name` is, if it is no property. Or else null.
  py::handle member(py::handle owner, py::handle own, py::handle name) const;

 private:
  struct Served {
    py::object device, backend;
    Launcher* launcher = nullptr;
  };

  bool is_observed() const;
  bool can_be_saved(py::handle tensor) const;
  bool requires_grad(py::handle tensor) const;
  Served served(py::handle input, const View& x);
  py::object call_of(py::handle layer, py::handle input, py::handle mask,
                     py::handle activation) const;
  py::object call_of_group_norm(py::handle layer, py::handle activation) const;

  const Torch torch_;
  const CallFields call_;
  const StateFields state_;
  py::object backends_, node_, apply_, gradients_, unpack_, enforce_, with_own_mask_, ranks_,
      parameter_type_, module_getattr_, checked_getattr_;
  py::object small_planes_, has_function_mode_, users_mode_, is_inference_tensor_;
  py::object is_grad_enabled_, is_inference_, is_tracing_, dispatch_modes_, is_transformed_,
      forward_ad_, level_;
  py::object top_hooks_, pop_hooks_, push_hooks_, backward_number_, is_forward_grad_enabled_;
  std::map<std::pair<int, int>, Served> devices_;
  const struct {
    py::object tables[3] = {interned("_parameters"), interned("_buffers"), interned("_modules")};
    py::object getattr = interned("__getattr__"), getattribute = interned("__getattribute__");
    py::object tracks = interned("track_running_stats"), train = interned("train");
    py::object check = interned("_check_input_dim"), has_peers = interned("_has_peers");
    py::object stands_in_for = interned("_stands_in_for"),
               requires_grad = interned("requires_grad");
    py::object outer = interned("outer"), free_unused = interned("free_unused");
    py::object rank = interned("ndim"), offer = interned("offer");
    py::object ghost_size = interned("ghost_size"), has_groups = interned("_has_groups");
    py::object small_plane = interned("SMALL_PLANE");
    py::object state = interned("state"), to_save = interned("to_save");
    py::object saved = interned("saved_tensors"), needed = interned("needs_input_grad");
  } names_{};
};

}  // namespace bn::python
