// One native call for each direction: it checks the tensors, finds their plan, allocates the
// outputs through torch, and runs a back end. bnkernels/_runtime/launch.py describes the arguments.
#pragma once

#include "bindings/arguments.h"

namespace bn::python {

// Shows a kernel under a name in torch's profiler. While that is off, this only reads its flag.
class Profiler {
 public:
  py::object enter(const char* name) const;  // the range to exit, or null
  static void exit(py::handle range) {
    if (range) range.attr("__exit__")(py::none(), py::none(), py::none());
  }

 private:
  const py::object settings_ = of_torch("PROFILER"), is_on_ = of_torch("IS_PROFILING");
  const py::object range_ = of_torch("profiled_range");
};

class Launcher {
 public:
  // `backend` is the address of a Backend, from this module or another. `stream` returns the
  // current stream, or is None.
  Launcher(uintptr_t backend, int64_t device, py::object dispatch, py::object state,
           py::object stream);

  // These three return None, and change nothing, if an argument is Unfit.
  py::object forward(py::handle call, py::handle x, py::handle residual, bool saves,
                     py::handle exchange, py::handle bits, bool writes);
  py::object rebuild(py::handle state, py::handle x, py::handle residual);
  py::object backward(py::handle state, py::handle grad_output, py::handle saved, py::handle needed,
                      py::handle exchange, py::handle into);

  // For two dense CPU tensors of one size. It is quicker than torch.equal, and NaN equals itself.
  bool have_same_bytes(py::handle first, py::handle second) const {
    const View a = torch_.view_of_new(first), b = torch_.view_of_new(second);
    return a.elements == b.elements && !memcmp(a.data, b.data, a.elements * a.type.bits / 8);
  }

  Arguments arguments_of(py::handle call, py::handle input, const View& x,
                         std::optional<bool> channels_last = {}) const {
    return Arguments(torch_, call_, call, input, x, channels_last);
  }

  struct Result {
    py::object output = py::none(), bits = py::none(), state = py::none();
  };
  // The rest of `forward`, once the large tensors are taken. It throws Unfit.
  Result run_forward(py::handle call, Arguments& arguments, bool saves, py::handle bits,
                     bool writes = true);

  // Finds and keeps the plan for Python's Problem, and returns the bytes of its activation's bits.
  int64_t prepare(py::object problem, py::handle dtype, py::handle variant) {
    return plans.find(problem_from(problem), torch_.element_of(dtype), variant_index(variant))
        ->bytes_of_bits;
  }

  // Throws if the kernels would refuse this plan.
  void check(py::object problem, py::handle dtype, py::object plan) const {
    plans.prepare(problem_from(problem), torch_.element_of(dtype), plan);
  }

  Plans plans;
  const int64_t alignment;
  const py::object stream;
  py::object observer = py::none();  // called after each run: the tests' proof that it happened

 private:
  Arguments after(py::handle state, py::handle x) const;
  void run(const char* name, const Prepared& plan, Arguments& arguments, py::handle call) const;

  const Torch torch_;
  const CallFields call_;
  const StateFields state_;
  const Profiler profiler_;
};

}  // namespace bn::python
