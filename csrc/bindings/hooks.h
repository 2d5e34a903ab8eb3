// The parts of recompute()'s saved-tensor hooks that cannot be Python: those that a Ctrl-C must not
// interrupt, and those that run for every tensor that a model saves.
#pragma once

#include "bindings/python.h"

namespace bn::python {

class Hooks {
 public:
  // bnkernels/_ops/recompute/saved.py has these three.
  Hooks(py::object check_version, py::object doubtful, py::object function_node)
      : check_version_(check_version), doubtful_(doubtful), function_node_(function_node) {}

  // Every pair of hooks, from the innermost. torch shows only that one, so each is taken off and
  // put back.
  py::object all() const {
    py::list found;
    for (py::object pair; !(pair = call(top_, Py_False)).is_none(); call(pop_)) found.append(pair);
    for (size_t i = found.size(); i--;) push_(*found[i]);
    return std::move(found);
  }

  // Takes off the innermost pair if it has that unpack hook, and then tells its packer.
  void leave(py::handle unpack, py::args) const {
    const py::object pair = call(top_, Py_False);
    if (pair.is_none() || !item(pair, 1).is(unpack)) return;
    call(pop_);
    item(pair, 0).attr("leave")();
  }

  // The packer itself sees only what may be an output, or has to go to outer hooks.
  py::object pack(py::handle packer, py::handle tensor) const {
    if (py::getattr(packer, outer_).is_none() && py::getattr(packer, newest_).is_none()) {
      if (is_true(py::getattr(tensor, is_leaf_))) return with_version(tensor, tensor);
      if (has_type(tensor, tensor_type_) && is_true(call(has_storage_, tensor)) &&
          !py::getattr(packer, watches_).contains(call(storage_address_, tensor))) {
        return keep(tensor, tensor);
      }
    }
    return call_method(packer, pack_, tensor);
  }

  // Saves a tensor as autograd does. `plain` is the same without any subclass.
  //
  // A node's input is held itself, and so follows a later `.data = other`. But a node that held its
  // own output would never be freed, so that gets an alias. The node that saves is the newest,
  // unless it is an autograd function's, which may have made further nodes in its forward.
  py::object keep(py::handle given, py::handle plain) const {
    const py::object node = py::getattr(given, grad_fn_);
    if (node.is_none() || of_class(node, saves_no_output_).ptr() == Py_True)
      return with_version(given, plain);
    if (is_true(is_newest(node))) return with_version(call_method(plain, detach_), plain);
    return py::isinstance(node, function_node_) ? call(doubtful_, given, plain)
                                                : with_version(given, plain);
  }

  // Whether this thread has made no autograd node since that one.
  py::object is_newest(py::handle node) const {
    const py::object next = call(of_torch_[next_number_]), own = call_method(node, number_of_node_);
    return py::bool_(own.cast<int64_t>() + 1 == next.cast<int64_t>());
  }

  py::object unpack(py::handle packed) const {
    if (!PyTuple_CheckExact(packed.ptr())) return call_method(packed, unpack_);
    if (!call(version_of_, item(packed, 0)).equal(item(packed, 1))) check_version_(*packed);
    return owned(item(packed, 0));
  }

 private:
  py::object with_version(py::handle tensor, py::handle plain) const {
    return py::make_tuple(tensor, call(version_of_, plain));
  }

  const py::object check_version_, doubtful_, function_node_;
  const py::object top_ = of_torch("top_hooks"), pop_ = of_torch("pop_hooks");
  const py::object push_ = of_torch("push_hooks"), version_of_ = of_torch("version_of");
  const py::object has_storage_ = of_torch("has_storage"), of_torch_ = of_torch("__dict__");
  const py::object storage_address_ = of_torch("storage_address");
  const py::object tensor_type_ = imported("torch", "Tensor");
  const py::object is_leaf_ = interned("is_leaf"), grad_fn_ = interned("grad_fn");
  const py::object outer_ = interned("outer"), newest_ = interned("newest");
  const py::object watches_ = interned("watches"), saves_no_output_ = interned("saves_no_output");
  const py::object pack_ = interned("pack"), unpack_ = interned("unpack");
  const py::object detach_ = interned("detach"), next_number_ = interned("next_number");
  const py::object number_of_node_ = of_torch("NUMBER_OF_NODE");
};

}  // namespace bn::python
