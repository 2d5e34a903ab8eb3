#include "bindings/launcher.h"

namespace bn::python {
namespace {

const Backend& backend_at(uintptr_t address) {
  const Backend& backend = *reinterpret_cast<const Backend*>(address);
  require(backend.interface == kInterface, "the native module is from another version: reinstall");
  return backend;
}

}  // namespace

py::object Profiler::enter(const char* name) const {
  if (PyDict_GetItem(settings_.ptr(), is_on_.ptr()) != Py_True) return {};
  py::object range = range_(name);
  range.attr("__enter__")();
  return range;
}

Launcher::Launcher(uintptr_t backend, int64_t device, py::object dispatch, py::object state,
                   py::object stream)
    : plans(backend_at(backend), device, dispatch, state),
      alignment(backend_at(backend).alignment),
      stream(stream) {}

void Launcher::run(const char* name, const Prepared& plan, Arguments& arguments,
                   py::handle given) const {
  Call& call = arguments.call;
  py::object workspace, mask_workspace;
  if (plan.workspace_bytes && needs_sums(call)) {
    workspace = arguments.new_bytes(plan.workspace_bytes, call.workspace);
  }
  if (plan.mask_workspace_bytes) {
    mask_workspace = arguments.new_bytes(plan.mask_workspace_bytes, call.mask_workspace);
  }
  if (!stream.is_none()) call.stream = PyLong_AsVoidPtr(python::call(stream).ptr());
  const py::object kernel = profiler_.enter(name);
  const py::object variant =
      profiler_.enter(plan.splits == 1 ? "channel_parallel" : "spatial_reduction");
  {
    const py::gil_scoped_release unlocked;
    plan.run(call);  // if it throws, the ranges end when they are freed
  }
  profiler_.exit(variant);
  profiler_.exit(kernel);
  if (observer.is_none()) return;
  // The bytes that it has read and written, if each of its passes reads all of its inputs.
  const int64_t size = arguments.bytes_of_input(), passes = needs_sums(call) + bool(call.out);
  const int64_t tensors =
      passes * (1 + bool(call.other)) + bool(call.out) + bool(call.grad_residual);
  const int64_t bits = call.activation_bits ? plan.bytes_of_bits * (call.backward ? passes : 1) : 0;
  observer(bool(call.backward), item(given, call_.activation), !call.backward && call.other,
           bool(call.out), plan.splits, size, tensors * size + bits);
}

Launcher::Result Launcher::run_forward(py::handle given, Arguments& arguments, bool saves,
                                       py::handle bits, bool writes) {
  Call& call = arguments.call;
  arguments.take_forward();
  const auto plan = arguments.plan(plans, call.other, alignment);
  Result result;
  py::object unsaved;
  if (writes && call.mode != Mode::kLocalSums) result.output = arguments.new_like_input(call.out);
  if (saves) {
    const py::handle state = result.state = state_.blank();
    state_.set(state, state_.call, given);
    state_.set(state, state_.launcher, py::cast(this));
    state_.set(state, state_.statistics, arguments.new_statistics());
    state_.set(state, state_.channels_last, py::bool_(arguments.channels_last()));
  } else if (arguments.has_segments() && call.mode == Mode::kBatch && call.running_mean.data) {
    unsaved = arguments.new_statistics();  // from which the running ones are averaged
  }
  if (arguments.piecewise_linear() && !bits.is_none()) {
    arguments.take_bits(bits, plan->bytes_of_bits);
  } else if (arguments.piecewise_linear() && saves) {
    result.bits = arguments.new_bytes(plan->bytes_of_bits, call.activation_bits);
  }
  run("bnkernels::forward_kernel", *plan, arguments, given);
  if (call.batches) torch_.note_change_of(item(given, call_.counter));
  return result;
}

py::object Launcher::forward(py::handle given, py::handle x, py::handle residual, bool saves,
                             py::handle exchange, py::handle bits, bool writes) try {
  Arguments arguments = arguments_of(given, x, torch_.view(x, true));
  if (!residual.is_none()) arguments.call.other = arguments.like_input(torch_.view(residual, true));
  arguments.take_exchange(exchange);
  const Result result = run_forward(given, arguments, saves, bits, writes);
  return py::make_tuple(result.output, result.bits, result.state);
} catch (const Unfit&) {
  return py::none();
}

Arguments Launcher::after(py::handle state, py::handle x) const {
  const bool channels_last = is_true(item(state, state_.channels_last));
  return arguments_of(item(state, state_.call), x, torch_.view(x), channels_last);
}

// It runs as eval does, with the saved scale and shift as the weight and bias. With no variance and
// an eps of 1, eval divides by exactly 1.
py::object Launcher::rebuild(py::handle state, py::handle x, py::handle residual) try {
  Arguments arguments = after(state, x);
  Call& call = arguments.call;
  if (!residual.is_none()) call.other = arguments.like_input(torch_.view(residual, true));
  const View statistics = torch_.view_of_new(item(state, state_.statistics));
  const auto values = [&](Row which) { return arguments.by_segment(statistics, which); };
  call.running_mean = values(kMean);
  call.weight = values(kScale);
  call.bias = values(kShift);
  call.mode = Mode::kFixed;
  call.eps = 1;
  const auto plan = arguments.plan(plans, call.other, alignment);
  py::object y = arguments.new_like_input(call.out);
  run("bnkernels::rebuild_kernel", *plan, arguments, item(state, state_.call));
  return y;
} catch (const Unfit&) {
  return py::none();
}

py::object Launcher::backward(py::handle state, py::handle grad_output, py::handle saved,
                              py::handle needed, py::handle exchange, py::handle into) try {
  const py::handle x = item(saved, 0), weight = item(saved, 1), given = item(state, state_.call);
  // If no result depends on the input, any tensor of its shape will do.
  Arguments arguments = after(state, x.is_none() ? grad_output : x);
  Call& call = arguments.call;
  call.backward = true;
  py::object copy;
  arguments.take_gradient(grad_output, copy);
  call.weight = arguments.per_channel(weight);
  arguments.take_exchange(exchange);
  const View statistics = torch_.view(item(state, state_.statistics));
  call.mean = arguments.row(statistics, kMean);
  call.invstd = arguments.row(statistics, kInvstd);
  const auto needs = [&](int index) { return is_true(item(needed, index)); };
  if (Smooth::has(call.activation)) {
    expect(!needs(1));
    call.shift = arguments.row(statistics, kShift);
  }

  py::object grads[] = {py::none(), py::none(), py::none(), py::none(), py::none()};
  arguments.take_input_bias();
  if (needs(4)) grads[4] = arguments.new_gradient_of_input_bias();
  if (into.is_none()) {
    if (needs(2)) grads[2] = arguments.new_gradient(weight, call.grad_weight);
    if (needs(3)) grads[3] = arguments.new_gradient(item(given, call_.bias), call.grad_bias);
  } else {
    call.grad_weight = arguments.per_channel(item(into, 0));
    call.grad_bias = arguments.per_channel(item(into, 1));
    call.accumulate = is_true(item(into, 2));
  }
  const auto plan = arguments.plan(plans, needs(1), alignment);
  if (arguments.piecewise_linear()) arguments.take_bits(item(saved, 2), plan->bytes_of_bits);
  if (needs(0)) grads[0] = arguments.new_like_input(call.out);
  if (needs(1)) grads[1] = arguments.new_like_input(call.grad_residual);
  run("bnkernels::backward_kernel", *plan, arguments, given);
  return py::make_tuple(grads[0], grads[1], grads[2], grads[3], grads[4]);
} catch (const Unfit&) {
  return py::none();
}

}  // namespace bn::python
