// Remembers checked plans, so that the Python dispatcher is asked once for each kind of call.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "bindings/tensors.h"
#include "core/backend.h"

namespace bn::python {

constexpr const char* kVariants[] = {"auto", "channel_parallel", "spatial_reduction"};

inline int variant_index(py::handle name) {
  expect(PyUnicode_Check(name.ptr()));
  int index = 0;
  while (PyUnicode_CompareWithASCIIString(name.ptr(), kVariants[index])) expect(++index < 3);
  return index;
}

// Reads Python's Problem.
Problem problem_from(py::object given);

// Python's lock guards it. A plan that is running stays alive through its pointer.
class Plans {
 public:
  static constexpr size_t kMost = 4096;

  // `dispatch` takes Python's Problem and a variant's name. It returns a plan, and the shapes that
  // share that plan. `state` returns a number that changes when the device's description does.
  Plans(const Backend& backend, int64_t device, py::object dispatch, py::object state)
      : backend_(backend), device_(device), dispatch_(dispatch), state_(state) {}

  // `variant` is an index into kVariants.
  std::shared_ptr<const Prepared> find(Problem problem, Element element, int variant);

  // Has the back end check Python's Plan, and keeps nothing. Throws if the back end refuses it.
  std::shared_ptr<const Prepared> prepare(const Problem& problem, Element element,
                                          py::object plan) const;

  size_t size() const { return recent_.size() + older_.size(); }
  void clear() {
    recent_.clear();
    older_.clear();
    families_.clear();
    family_count_ = 0;
  }

 private:
  using Key = std::array<int64_t, 9>;  // the sizes, the flags and the state
  // A Python range.
  struct Sizes {
    int64_t start, stop, step;
    bool has(int64_t size) const {
      return start <= size && size < stop && (size - start) % step == 0;
    }
  };
  // Shapes of about one size, as bnkernels/_dispatch/similar.py groups them, and their plan.
  struct Family {
    Sizes outers, planes;
    py::object plan;
  };
  py::object plan_for(Problem problem, int variant, Key key);

  const Backend& backend_;
  int64_t device_;
  py::object dispatch_, state_;
  // When `recent_` is full it becomes `older_`, from which a plan that is still in use comes back.
  std::map<Key, std::shared_ptr<const Prepared>> recent_, older_;
  std::map<Key, std::vector<Family>> families_;  // by all that is the same within one
  size_t family_count_ = 0;
};

}  // namespace bn::python
