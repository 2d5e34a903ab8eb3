// One native call for each direction: it checks the tensors, finds their plan, allocates the
// outputs through torch, and runs a back end. bnkernels/_runtime/launch.py describes the arguments.
#pragma once

#include "bindings/arguments.h"

namespace bn::python {

// The fields of Python's Norm, in their order.
enum Norm {
  kWeight,
  kBias,
  kMean,
  kVar,
  kBatches,
  kTraining,
  kMomentum,
  kEps,
  kActivation,
  kVariant,
  kCumulative
};

class Launcher {
 public:
  // `backend` is the address of a Backend, from this module or another. `stream` returns the
  // current stream, or is None.
  Launcher(uintptr_t backend, int64_t device, py::object dispatch, py::object state,
           py::object stream);

  // All three return None, and change nothing, if an argument is Unfit.
  py::object forward(py::handle x, py::handle residual, const py::tuple& norm,
                     py::handle statistics, py::handle mask, py::handle exchange, py::handle line);
  py::object rebuild(py::handle x, py::handle line, bool channels_last, py::handle activation,
                     py::handle variant);
  py::object backward(py::handle grad_output, const py::tuple& saved, bool channels_last,
                      bool training, py::handle variant, const py::tuple& wanted,
                      py::handle exchange, py::handle activation);

  // Checks and keeps the plan for an aligned tensor, and returns the bytes of its mask.
  int64_t prepare(int64_t batch, int64_t channels, int64_t plane, bool channels_last,
                  py::handle dtype, bool backward, bool two_sloped, py::handle variant) {
    const Element element = torch_.element_of(dtype);
    return plans
        .find({batch, channels, plane, channels_last, element, backward, true, two_sloped, false,
               false, false, variant_index(variant)})
        ->bytes_of_bits;
  }

  // Throws if the kernels would refuse this plan.
  void check(py::object problem, py::handle dtype, py::object plan) const {
    plans.prepare(problem, torch_.element_of(dtype), plan);
  }

  Plans plans;
  const int64_t alignment;
  py::object observer = py::none();  // called after each run: the tests' proof that it happened

 private:
  void run(const Prepared& plan, Arguments& arguments) const;

  const Torch torch_;
  py::object stream_;
};

}  // namespace bn::python
