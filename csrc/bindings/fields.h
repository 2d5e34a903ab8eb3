// The named tuples of bnkernels/_call.py. Each field's position is looked up by its name.
#pragma once

#include "bindings/python.h"

namespace bn::python {

class NamedTuple {
 public:
  explicit NamedTuple(py::object type)
      : names(type.attr("_fields")), count(names.size()), type_(type) {}

  // A new one, with None in every field.
  py::object blank() const { return new_tuple(type_, nullptr, count); }

  py::object replaced(py::handle tuple, int field, py::handle value) const {
    py::object copy = new_tuple(type_, PySequence_Fast_ITEMS(tuple.ptr()), count);
    set(copy, field, value);
    return copy;
  }

  // Tuples are immutable, so use it only on one that nothing else has seen yet.
  static void set(py::handle tuple, int field, py::handle value) {
    if (PyTuple_SetItem(tuple.ptr(), field, value.inc_ref().ptr())) throw py::error_already_set();
  }

  const py::tuple names;
  const int count;

 protected:
  int at(const char* field) const { return names.attr("index")(field).cast<int>(); }

  py::object type_;
};

struct CallFields : NamedTuple {
  CallFields() : NamedTuple(imported("bnkernels._call", "Call")) {}

  const int tensors = py::len(imported("bnkernels._call", "TENSORS"));  // they come first
  const int weight = at("weight"), bias = at("bias"), counter = at("num_batches_tracked");
  const int mean = at("running_mean"), var = at("running_var"), training = at("training");
  const int momentum = at("momentum"), cumulative = at("cumulative"), eps = at("eps");
  const int activation = at("activation"), slope = at("negative_slope"), variant = at("variant");
  const int segment_size = at("segment_size"), mask = at("mask");
  const int masks_residual = at("masks_residual"), num_groups = at("num_groups");
  const int by_segment = at("by_segment"), input_bias = at("input_bias");
};

struct StateFields : NamedTuple {
  StateFields() : NamedTuple(imported("bnkernels._call", "State")) {}

  const int call = at("call"), launcher = at("launcher"), statistics = at("statistics");
  const int channels_last = at("channels_last"), peers = at("peers"), bits = at("bits");
};

// The rows of a call's statistics, as in bnkernels/_call.py.
enum Row { kMean, kScale, kShift, kInvstd, kVariance, kRows };

}  // namespace bn::python
