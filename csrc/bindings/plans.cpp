#include "bindings/plans.h"

#include <algorithm>
#include <utility>

#include "core/job.h"

namespace bn::python {
namespace {

class Attributes final : public Fields {
 public:
  explicit Attributes(py::object owner) : owner_(owner) {}

  int64_t number(const char* name) const override { return owner_.attr(name).cast<int64_t>(); }

  int64_t choice(const char* name, std::initializer_list<const char*> options) const override {
    const auto text = owner_.attr(name).cast<std::string>();
    const auto found = std::find(options.begin(), options.end(), text);
    return found == options.end() ? -1 : found - options.begin();
  }

 private:
  py::object owner_;
};

void check_range(const Problem& p) {
  require(p.plane > 0 && p.values >= p.plane && within(p.channels, 1, 1 << 30) && p.segments > 0 &&
              p.group_channels > 0 && p.channels % p.group_channels == 0 &&
              within(p.extra_rows, 0, p.values / p.plane - 1) &&
              double(p.segments) * double(p.values) * double(p.channels) < 0x1p56,
          "shape out of range");
}

}  // namespace

Problem problem_from(py::object given) {
  Problem problem{};
  problem.for_each_field(
      [&](const char* name, auto& field) { field = Attributes(given).number(name); });
  return problem;
}

py::object Plans::plan_for(Problem problem, int variant, Key key) {
  key[0] = key[1] = 0;  // `values` and `plane`, which vary within a family
  if (const auto found = families_.find(key); found != families_.end()) {
    for (const Family& family : found->second) {
      if (family.outers.has(problem.values / problem.plane) && family.planes.has(problem.plane))
        return family.plan;
    }
  }
  // Other threads may run, and change every map, while Python is asked.
  const py::dict fields;
  problem.for_each_field([&](const char* name, auto field) { fields[name] = field; });
  const py::tuple answer =
      dispatch_(imported("bnkernels._dispatch", "Problem")(**fields), kVariants[variant]);
  const auto sizes = [&](int index) {
    const Attributes range(owned(item(answer[1], index)));
    return Sizes{range.number("start"), range.number("stop"), range.number("step")};
  };
  const Family family{sizes(0), sizes(1), answer[0]};
  if (++family_count_ > kMost) {
    families_.clear();
    family_count_ = 1;
  }
  families_[key].push_back(family);
  return family.plan;
}

std::shared_ptr<const Prepared> Plans::prepare(const Problem& problem, Element element,
                                               py::object plan) const {
  check_range(problem);
  return backend_.prepare(problem, element, device_, Attributes(plan));
}

std::shared_ptr<const Prepared> Plans::find(Problem problem, Element element, int variant) {
  Key key;
  int64_t *next = key.data(), flags = int64_t(element) * 4 + variant;
  problem.for_each_field([&](const char*, auto field) {
    if constexpr (std::is_same_v<decltype(field), bool>) {
      flags = 2 * flags + field;
    } else {
      *next++ = field;
    }
  });
  next[0] = flags;
  next[1] = call(state_).cast<int64_t>();
  if (const auto found = recent_.find(key); found != recent_.end()) return found->second;
  check_range(problem);
  const auto found = older_.find(key);
  const auto plan = found != older_.end()
                        ? found->second
                        : prepare(problem, element, plan_for(problem, variant, key));
  if (recent_.size() >= kMost / 2) older_ = std::exchange(recent_, {});
  return recent_[key] = plan;
}

}  // namespace bn::python
