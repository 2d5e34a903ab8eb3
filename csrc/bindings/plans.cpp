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

}  // namespace

std::shared_ptr<const Prepared> Plans::ask(const Question& q) const {
  const py::tuple answer =
      dispatch_(py::make_tuple(q.batch, q.channels, q.plane), size_of(q.element), q.channels_last,
                q.segment_size, q.backward, q.aligned, q.two_sloped, q.other_activation, q.residual,
                q.only_writes, q.padded, kVariants[q.variant]);
  const Attributes problem(answer[0]);
  const int64_t values = problem.number("outer") * problem.number("plane");
  require(values == q.segment_size * q.plane &&
              problem.number("segments") == q.batch / q.segment_size &&
              problem.number("extra_rows") * problem.number("plane") ==
                  q.batch % q.segment_size * q.plane &&
              problem.number("channels") == q.channels,
          "the plan is for another shape");
  return prepare(answer[0], q.element, answer[1]);
}

std::shared_ptr<const Prepared> Plans::prepare(py::object question, Element element,
                                               py::object plan) const {
  const Attributes problem(question);
  const auto flag = [&](const char* name) { return problem.number(name) != 0; };
  const Shape shape{problem.number("outer"),    problem.number("channels"),
                    problem.number("plane"),    element,
                    problem.number("segments"), problem.number("extra_rows")};
  require(shape.outer > 0 && within(shape.channels, 1, 1 << 30) && shape.inner > 0 &&
              shape.segments > 0 && within(shape.extra, 0, shape.outer - 1) &&
              double(shape.segments) * double(shape.outer) * double(shape.channels) *
                      double(shape.inner) <
                  0x1p56,
          "shape out of range");
  return backend_.prepare({shape, device_, flag("backward"), flag("residual"), flag("two_sloped"),
                           flag("other_activation"), flag("only_writes"), flag("padded")},
                          Attributes(plan));
}

std::shared_ptr<const Prepared> Plans::find(const Question& q) {
  int64_t flags = int64_t(q.element) * 4 + q.variant;
  for (bool flag : {q.channels_last, q.backward, q.aligned, q.two_sloped, q.other_activation,
                    q.residual, q.only_writes, q.padded}) {
    flags = flags * 2 + flag;
  }
  const Key key{q.batch, q.channels, q.plane, q.segment_size, flags, call(state_).cast<int64_t>()};
  if (const auto found = recent_.find(key); found != recent_.end()) return found->second;

  const auto found = older_.find(key);
  // Other threads may run, and change both maps, while Python is asked.
  const auto plan = found != older_.end() ? found->second : ask(q);
  if (recent_.size() >= kMost / 2) older_ = std::exchange(recent_, {});
  return recent_[key] = plan;
}

}  // namespace bn::python
