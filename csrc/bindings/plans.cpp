#include "bindings/plans.h"

#include <algorithm>
#include <numeric>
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

Shape shape_of(const Fields& problem, Element element) {
  return {problem.number("outer"),    problem.number("channels"),  problem.number("plane"), element,
          problem.number("segments"), problem.number("extra_rows")};
}

// As Python's `problem_of` has it.
Shape shape_of(const Question& q) {
  const int64_t values = q.segment_size * q.plane, extra = q.batch % q.segment_size * q.plane;
  const int64_t inner = q.channels == 1 ? std::gcd(values, extra) : q.channels_last ? 1 : q.plane;
  return {values / inner, q.channels, inner, q.element, q.batch / q.segment_size, extra / inner};
}

void check_range(const Shape& shape) {
  require(shape.outer > 0 && within(shape.channels, 1, 1 << 30) && shape.inner > 0 &&
              shape.segments > 0 && within(shape.extra, 0, shape.outer - 1) &&
              double(shape.segments) * double(shape.outer) * double(shape.channels) *
                      double(shape.inner) <
                  0x1p56,
          "shape out of range");
}

}  // namespace

py::object Plans::plan_for(const Question& q, const Shape& shape, const Key& key) {
  const Key of_group{shape.segments, shape.channels, shape.extra, 0, key[4], key[5]};
  if (const auto found = groups_.find(of_group); found != groups_.end()) {
    for (const Group& group : found->second) {
      if (group.outers.has(shape.outer) && group.planes.has(shape.inner)) return group.plan;
    }
  }
  // Other threads may run, and change every map, while Python is asked.
  const py::tuple answer =
      dispatch_(py::make_tuple(q.batch, q.channels, q.plane), size_of(q.element), q.channels_last,
                q.segment_size, q.backward, q.aligned, q.piecewise_linear, q.other_activation,
                q.residual, q.only_writes, q.padded, kVariants[q.variant]);
  const Shape planned = shape_of(Attributes(answer[0]), q.element);
  require(planned.outer == shape.outer && planned.channels == shape.channels &&
              planned.inner == shape.inner && planned.segments == shape.segments &&
              planned.extra == shape.extra,
          "the plan is for another shape");
  const auto sizes = [&](int index) {
    const Attributes range(py::reinterpret_borrow<py::object>(item(answer[2], index)));
    return Sizes{range.number("start"), range.number("stop"), range.number("step")};
  };
  const Group group{sizes(0), sizes(1), answer[1]};
  if (++group_count_ > kMost) groups_.clear(), group_count_ = 1;
  groups_[of_group].push_back(group);
  return group.plan;
}

std::shared_ptr<const Prepared> Plans::prepare(py::object question, Element element,
                                               py::object plan) const {
  const Attributes problem(question);
  const auto flag = [&](const char* name) { return problem.number(name) != 0; };
  const Shape shape = shape_of(problem, element);
  check_range(shape);
  return backend_.prepare(
      {shape, device_, flag("backward"), flag("residual"), flag("piecewise_linear"),
       flag("other_activation"), flag("only_writes"), flag("padded")},
      Attributes(plan));
}

std::shared_ptr<const Prepared> Plans::find(const Question& q) {
  int64_t flags = int64_t(q.element) * 4 + q.variant;
  for (bool flag : {q.channels_last, q.backward, q.aligned, q.piecewise_linear, q.other_activation,
                    q.residual, q.only_writes, q.padded}) {
    flags = flags * 2 + flag;
  }
  const Key key{q.batch, q.channels, q.plane, q.segment_size, flags, call(state_).cast<int64_t>()};
  if (const auto found = recent_.find(key); found != recent_.end()) return found->second;

  const auto found = older_.find(key);
  auto plan = found != older_.end() ? found->second : nullptr;
  if (!plan) {
    require(q.segment_size > 0 && q.plane > 0, "shape out of range");
    const Shape shape = shape_of(q);
    check_range(shape);
    plan = backend_.prepare({shape, device_, q.backward, q.residual, q.piecewise_linear,
                             q.other_activation, q.only_writes, q.padded},
                            Attributes(plan_for(q, shape, key)));
  }
  if (recent_.size() >= kMost / 2) older_ = std::exchange(recent_, {});
  return recent_[key] = plan;
}

}  // namespace bn::python
