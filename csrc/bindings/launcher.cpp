#include "bindings/launcher.h"

namespace bn::python {
namespace {

// The fields of Python's tuples, in their order.
enum Saved { kSavedInput, kSavedWeight, kSavedStatistics, kSavedMask };
enum Wanted { kWantsInput, kWantsResidual, kWantsWeight, kWantsBias, kAccumulates };

const Backend& backend_at(uintptr_t address) {
  const Backend& backend = *reinterpret_cast<const Backend*>(address);
  require(backend.interface == kInterface, "the native module is from another version: reinstall");
  return backend;
}

void take_norm(Arguments& arguments, const py::tuple& norm) {
  Call& call = arguments.call;
  call.weight = arguments.per_channel(item(norm, kWeight));
  call.bias = arguments.per_channel(item(norm, kBias));
  call.running_mean = arguments.per_channel(item(norm, kMean));
  call.running_var = arguments.per_channel(item(norm, kVar));
  call.batches = arguments.counter(item(norm, kBatches));
  if (call.mode == Mode::kShare) call.batches = nullptr;  // until the collective has succeeded
  const bool averages = item(norm, kMomentum).is_none();
  call.cumulative = averages || is_true(item(norm, kCumulative));
  call.momentum = averages ? 0 : as_double(item(norm, kMomentum));
  call.eps = as_double(item(norm, kEps));
  arguments.take_activation(item(norm, kActivation));

  expect(!call.running_mean.data == !call.running_var.data);
  expect(call.mode == Mode::kFixed ? call.running_mean.data && call.eps >= 0 : call.eps > 0);
  expect(call.mode != Mode::kBatch || arguments.values_per_channel() > 1);
}

}  // namespace

Launcher::Launcher(uintptr_t backend, int64_t device, py::object dispatch, py::object state,
                   py::object stream)
    : plans(backend_at(backend), device, dispatch, state),
      alignment(backend_at(backend).alignment),
      stream_(stream) {}

void Launcher::run(const Prepared& plan, Arguments& arguments) const {
  Call& call = arguments.call;
  py::object workspace;
  if (plan.workspace_bytes && needs_sums(call)) {
    workspace = arguments.new_bytes(plan.workspace_bytes, call.workspace);
  }
  if (!stream_.is_none())
    call.stream = reinterpret_cast<void*>(python::call(stream_).cast<uintptr_t>());
  {
    const py::gil_scoped_release unlocked;
    plan.run(call);
  }
  if (observer.is_none()) return;
  const auto name_of = [](auto f) { return f.kName; };
  const char* const activation = arguments.two_sloped()  ? TwoSloped::with(call.activation, name_of)
                                 : arguments.is_smooth() ? Smooth::with(call.activation, name_of)
                                                         : nullptr;
  observer(bool(call.backward), activation, !call.backward && call.other, bool(call.out),
           plan.team);
}

py::object Launcher::forward(py::handle x, py::handle residual, const py::tuple& norm,
                             py::handle statistics, py::handle mask, py::handle exchange,
                             py::handle line) try {
  Arguments arguments(torch_, x);
  Call& call = arguments.call;
  if (!residual.is_none()) call.other = arguments.like_input(residual);
  arguments.take_exchange(exchange, is_true(item(norm, kTraining)));
  take_norm(arguments, norm);
  if (!line.is_none()) call.line = arguments.line(line);
  const auto plan =
      plans.find(arguments.question(item(norm, kVariant), call.other, false, alignment));

  py::object y = py::bool_(true), new_statistics = py::none(), new_mask = py::none();
  if (call.mode != Mode::kShare) y = arguments.new_like_input(call.out);
  if (PyLong_Check(statistics.ptr())) {
    new_statistics = arguments.new_statistics(statistics.cast<int64_t>());
  } else if (!statistics.is_none()) {
    arguments.take_statistics(statistics);
  }
  if (arguments.two_sloped() && !mask.is_none()) {
    arguments.take_mask(mask, plan->bytes_of_bits);
  } else if (arguments.two_sloped() && !statistics.is_none()) {
    void* bytes;
    new_mask = arguments.new_bytes(plan->bytes_of_bits, bytes);
    call.activation_bits = static_cast<uint8_t*>(bytes);
  }
  run(*plan, arguments);
  if (call.batches) torch_.note_change_of(item(norm, kBatches));
  if (statistics.is_none()) return y;
  return py::make_tuple(y, new_statistics, new_mask, arguments.channels_last());
} catch (const Unfit&) {
  return py::none();
}

py::object Launcher::rebuild(py::handle x, py::handle line, bool channels_last,
                             py::handle activation, py::handle variant) try {
  Arguments arguments(torch_, x, channels_last);
  arguments.follow_line(line);
  arguments.take_activation(activation);
  const auto plan = plans.find(arguments.question(variant, false, false, alignment));
  py::object y = arguments.new_like_input(arguments.call.out);
  run(*plan, arguments);
  return y;
} catch (const Unfit&) {
  return py::none();
}

py::object Launcher::backward(py::handle grad_output, const py::tuple& saved, bool channels_last,
                              bool training, py::handle variant, const py::tuple& wanted,
                              py::handle exchange, py::handle activation) try {
  Arguments arguments(torch_, item(saved, kSavedInput), channels_last);
  Call& call = arguments.call;
  call.backward = true;
  arguments.take_activation(activation);
  call.accumulate = is_true(item(wanted, kAccumulates));
  call.other = arguments.like_input(grad_output);
  call.weight = arguments.per_channel(item(saved, kSavedWeight));
  arguments.take_statistics(item(saved, kSavedStatistics));
  arguments.take_exchange(exchange, training);
  const bool wants_residual = is_true(item(wanted, kWantsResidual));
  expect(!wants_residual || !arguments.is_smooth());
  const bool of_parameters =
      !item(wanted, kWantsWeight).is_none() || !item(wanted, kWantsBias).is_none();
  const auto plan =
      plans.find(arguments.question(variant, wants_residual, of_parameters, alignment));
  if (arguments.two_sloped()) arguments.take_mask(item(saved, kSavedMask), plan->bytes_of_bits);

  const auto of_parameter = [&](Wanted which, PerChannel& to) {
    const auto given = py::reinterpret_borrow<py::object>(item(wanted, which));
    if (torch_.is_dtype(given))
      return arguments.new_per_channel(given, item(saved, kSavedWeight), to);
    return to = arguments.per_channel(given), given;
  };
  const py::tuple gradients = py::make_tuple(
      is_true(item(wanted, kWantsInput)) ? arguments.new_like_input(call.out) : py::none(),
      wants_residual ? arguments.new_like_input(call.grad_residual) : py::none(),
      of_parameter(kWantsWeight, call.grad_weight), of_parameter(kWantsBias, call.grad_bias));
  run(*plan, arguments);
  return gradients;
} catch (const Unfit&) {
  return py::none();
}

}  // namespace bn::python
