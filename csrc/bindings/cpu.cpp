#include <pybind11/pybind11.h>

#include "cpu/launch.h"

PYBIND11_MODULE(_cpu, module) {
  module.def("best_isa", bn::cpu::best_isa);
  module.def("use_thread_pool", bn::cpu::use_thread_pool);
  module.def("run", bn::cpu::run, pybind11::call_guard<pybind11::gil_scoped_release>());
}
