#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "gpu/launch.h"

PYBIND11_MODULE(_gpu, module) {
  module.def("vendor", bn::gpu::vendor);
  module.def("describe", bn::gpu::describe);
  module.def("run", bn::gpu::run, pybind11::call_guard<pybind11::gil_scoped_release>());
}
