// Remembers what Python has decided about a module, for as long as the module stays as it is.
// bnkernels/_runtime/verdicts.py says how to use it.
//
// It notes the version of the module's class, of its __dict__, and of each dictionary in that.
// Comparing those is far quicker than deciding again. It owns no module and no tensor, and so keeps
// none alive: while the versions are the same, the module still holds all that it held.
#pragma once

#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bindings/python.h"

namespace bn::python {

class Verdicts {
 public:
  // `owners_for(module)` gives further classes and Python modules that its verdicts depend on.
  // Those are owned, so they must not include its own class, which may refer to the module.
  // `unread` names the dictionaries in a module whose contents no verdict depends on.
  Verdicts(py::object owners_for, py::tuple unread) : owners_for_(owners_for), unread_(unread) {}

  // Takes (decide, only_if, module, *constants), and gives `decide(module, *constants)`.
  py::object recall(PyObject* const* given, size_t count);

 private:
  struct Entry;
  std::shared_ptr<Entry> entry_for(py::handle module);

  static constexpr size_t kMostModules = 1 << 14, kMostVerdicts = 256;
  py::object owners_for_, unread_;
  std::unordered_map<PyObject*, std::shared_ptr<Entry>> by_module_;
};

}  // namespace bn::python
