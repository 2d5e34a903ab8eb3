// bnkernels._cpu: the CPU back end, and the launcher that every back end is called through.
#include "bindings/fast_path.h"
#include "bindings/hooks.h"
#include "bindings/record_stream.h"
#include "bindings/steps.h"
#include "bindings/verdicts.h"
#include "cpu/launch.h"

PYBIND11_MODULE(_cpu, module) {
  using namespace bn::python;

  module.attr("INTERFACE") = bn::kInterface;
  module.attr("MOST_PLANS") = Plans::kMost;
  module.def("backend", [] { return reinterpret_cast<uintptr_t>(&bn::cpu::backend); });
  module.def("as_method", [](py::handle f) { return checked(PyInstanceMethod_New(f.ptr())); });
  module.def("all_hold", [](py::tuple conditions) { return all_hold(conditions); });
  module.def("as_getset", as_getset);
  module.def("best_isa", bn::cpu::best_isa);
  module.def("use_thread_pool", bn::cpu::use_thread_pool);
  module.def("use_huge_pages", bn::cpu::use_huge_pages);
  module.def("mend_record_stream", mend_record_stream);
  module.def("records_mended", records_mended);

  py::class_<Launcher>(module, "Launcher", py::module_local())
      .def(py::init<uintptr_t, int64_t, py::object, py::object, py::object>())
      .def("forward", &Launcher::forward)
      .def("rebuild", &Launcher::rebuild)
      .def("backward", &Launcher::backward)
      .def("have_same_bytes", &Launcher::have_same_bytes)
      .def("prepare", &Launcher::prepare)
      .def("check", &Launcher::check)
      .def("plans_kept", [](Launcher& launcher) { return launcher.plans.size(); })
      .def("forget_plans", [](Launcher& launcher) { launcher.plans.clear(); })
      .def_readonly("alignment", &Launcher::alignment)
      .def_readonly("stream", &Launcher::stream)
      .def_readwrite("observer", &Launcher::observer);

#define BN_BOUND(Owner, name, count)                                            \
  def_property_readonly(#name, [](py::handle self) {                            \
    return bound<&Owner::name, Owner>(self, std::make_index_sequence<count>()); \
  })
  py::class_<FastPath>(module, "FastPath", py::module_local())
      .def(py::init<py::kwargs>())
      .BN_BOUND(FastPath, run, 3)
      .BN_BOUND(FastPath, run_layer, 8)
      .BN_BOUND(FastPath, fits, 4)
      .BN_BOUND(FastPath, forward, 7)
      .BN_BOUND(FastPath, backward, 2);

  py::class_<Hooks>(module, "Hooks", py::module_local())
      .def(py::init<py::object, py::object, py::object>())
      .def("all", &Hooks::all)
      .def("leave", &Hooks::leave)
      .BN_BOUND(Hooks, pack, 2)
      .BN_BOUND(Hooks, is_newest, 1)
      .BN_BOUND(Hooks, keep, 2)
      .BN_BOUND(Hooks, unpack, 1);

  py::class_<Steps>(module, "Steps", py::module_local())
      .def(py::init<py::kwargs>())
      .BN_BOUND(Steps, defer, 3)
      .BN_BOUND(Steps, through, 2)
      .BN_BOUND(Steps, read, 3)
      .BN_BOUND(Steps, call, 3)
      .BN_BOUND(Steps, add, 3)
      .BN_BOUND(Steps, activate, 2)
      .BN_BOUND(Steps, run, 2);

  py::class_<Verdicts>(module, "Verdicts", py::module_local())
      .def(py::init<py::object, py::tuple>())
      .BN_BOUND(Verdicts, recall, 0);
}
