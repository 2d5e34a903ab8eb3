// The fast path for the steps of a fused forward. After a convolution the interpreter is out of
// cache, and their checks would take longer in Python than fusing a small block saves.
//
// Each does what the method of that name in bnkernels/_conversion/fusion/deferred.py does. Unless
// everything is plain, it calls that method.
#pragma once

#include "bindings/fast_path.h"

namespace bn::python {

// The memory of a layer's buffers.
class Extent {
 public:
  void add(const View& view) { expect(count_ < 3), views_[count_++] = view; }
  bool meets(const View& view) const {
    return std::any_of(views_, views_ + count_, [&](const View& v) { return v.may_overlap(view); });
  }

 private:
  View views_[3];
  int count_ = 0;
};

class Steps {
 public:
  // `deferred` is Python's class, whose subclass for masks the steps never run. `plain` is the
  // module with its tables of plain layers.
  Steps(py::type deferred, py::module_ plain, FastPath& fast_path);

  py::object at_once(py::handle callee, py::handle layer, py::handle input) const;
  py::object defer(py::handle layer, py::handle input) const;
  py::object read(py::handle deferred, py::handle owner, py::handle name) const;
  py::object call(py::handle deferred, py::handle callee, py::handle input) const;
  py::object through(py::handle callee, py::handle deferred) const;
  py::object add(py::handle deferred, py::handle other, py::handle spelling) const;
  py::object activate(py::handle callee, py::handle deferred) const;

 private:
  bool is_patched(py::handle type) const;
  // Whether it has no hook, and its class no patch.
  bool is_unwatched(py::handle module) const;
  bool is_relu(py::handle callee) const;
  bool has_global_hooks() const;
  bool can_wait(py::handle layer, py::handle input) const;
  Extent buffers_of(py::handle layer) const;
  bool is_apart(py::handle value, const Extent& buffers) const;
  // Sets `updates` if it moves some running statistics.
  bool is_inert(py::handle callee, const Extent& buffers, bool& updates) const;
  bool may_wait_for(py::handle deferred, py::handle callee, py::handle input) const;
  bool takes(py::handle deferred, py::handle other, bool is_first) const;
  py::object fused(py::handle layer, py::handle input, py::handle residual) const;

  const Torch torch_;
  FastPath& fast_path_;
  py::object deferred_, relu_, norms_, inert_layers_, forward_, relu_type_, identity_type_,
      sequential_type_, places_, method_places_;
  py::tuple relus_, global_hooks_;
  const struct {
    py::object hooks[4] = {interned("_forward_hooks"), interned("_forward_pre_hooks"),
                           interned("_backward_hooks"), interned("_backward_pre_hooks")};
    py::object parameters = interned("_parameters"), buffers = interned("_buffers");
    py::object modules = interned("_modules"), forward = interned("forward");
    py::object training = interned("training"), activation = interned("activation");
    py::object layer = interned("layer"), value = interned("value");
    py::object residual = interned("residual"), spelling = interned("spelling");
    py::object reversed = interned("r + y");
  } names_{};
};

}  // namespace bn::python
