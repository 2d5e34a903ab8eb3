// The way of an ordinary call from a layer to its launcher, with no Python in between. After a
// convolution the interpreter has left the cache, and that way would take longer than stock's call.
//
// It decides nothing. It takes a call only if the tensors are plain and nothing is watching, where
// `route_of` can only answer with the back end. For any other it returns None.
#pragma once

#include "bindings/launcher.h"

namespace bn::python {

class Shortcut {
 public:
  // `backends` maps a device to its back end, `node` applies the autograd node, and each of
  // `watchers` returns whether something records or transforms calls. `checkpoints` returns the
  // checkpoints that the call is inside.
  Shortcut(py::object backends, py::type norm_type, py::object node, py::tuple watchers,
           py::object checkpoints);

  py::object of_function(py::handle input, py::handle residual, const py::tuple& norm);
  py::object of_layer(py::handle layer, py::handle input, py::handle residual,
                      py::handle activation);

  // Throws Unfit if it cannot tell.
  py::tuple norm_of(py::handle layer, py::handle activation) const;
  bool requires_grad(py::handle tensor) const;
  // None, a Tensor or a Parameter.
  bool is_plain(py::handle tensor) const;
  // Whether it finds its attributes as any Module does.
  bool looks_up_as_usual(py::handle owner) const;

 private:
  struct Served {
    py::object device, backend;
    Launcher* launcher = nullptr;
  };

  bool is_watched() const;
  Served served(py::handle input);
  py::handle registered(py::handle layer, py::handle own, const py::object& name) const;

  const Torch torch_;
  py::object backends_, norm_type_, node_, checkpoints_;
  py::tuple watchers_;
  py::object parameter_type_, usual_getattr_, usual_getattribute_, forward_ad_, is_grad_enabled_;
  std::map<std::pair<int, int>, Served> devices_;
  const struct {
    py::object tensors[5] = {interned("weight"), interned("bias"), interned("running_mean"),
                             interned("running_var"), interned("num_batches_tracked")};
    py::object training = interned("training"), tracks = interned("track_running_stats");
    py::object momentum = interned("momentum"), eps = interned("eps");
    py::object variant = interned("variant"), getattr = interned("__getattr__");
    py::object getattribute = interned("__getattribute__");
    py::object parameters = interned("_parameters"), buffers = interned("_buffers");
    py::object requires_grad = interned("requires_grad"), level = interned("_current_level");
  } names_{};
};

}  // namespace bn::python
