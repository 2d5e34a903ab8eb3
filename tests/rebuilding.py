"""Helpers for the tests of `recompute()`."""

import contextlib
import weakref
from unittest import mock

import torch

import bnkernels
from bnkernels._ops.recompute.watch import Watch


class Use(torch.autograd.Function):
    """Saves its input as a convolution would, and lists what its backward is given back."""

    @staticmethod
    def forward(ctx, y, unpacked):
        ctx.save_for_backward(y)
        ctx.unpacked = unpacked
        return y.new_zeros(())

    @staticmethod
    def backward(ctx, _):
        (y,) = ctx.saved_tensors
        ctx.unpacked(y.detach())
        return torch.ones_like(y), None


def memory_of(tensor):
    """Called, it gives None once the tensor's memory is freed."""
    return weakref.ref(tensor.untyped_storage())


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def check_rebuilt(forward, view=lambda y: y):
    """The output of `forward()` is freed, and comes back with its bits, type and strides."""
    unpacked = []
    with bnkernels.recompute():
        y = view(forward())
        loss = Use.apply(y, unpacked.append)
    want, strides, memory = y.detach().clone(), y.stride(), memory_of(y)
    del y
    assert memory() is None, "the output was kept"
    loss.backward()
    (got,) = unpacked
    assert (got.dtype, got.stride()) == (want.dtype, strides), "rebuilt in another layout"
    assert torch.equal(bits(got), bits(want)), "rebuilt with other bits"


def check_rebuilt_from(data, training=True, **options):
    x = data.x.detach().requires_grad_()
    weight = data.weight.detach().requires_grad_()
    buffers = data.running_mean.clone(), data.running_var.clone()
    if groups := data.num_groups:
        options.pop("ghost_size", None)
        return check_rebuilt(lambda: bnkernels.group_norm(x, groups, weight, data.bias, **options))
    options["mask"] = data.mask
    check_rebuilt(lambda: bnkernels.batch_norm(x, *buffers, weight, data.bias, training, **options))


def forwards(backend):
    return sum(not call.backward and call.writes for call in backend.calls)


def not_counting_checks(backend):
    """A convolution that oneDNN does not serve asks to write to its input, which is then also
    rebuilt to see if it has changed. That happens on one thread, and on AVX2 under autocast."""
    check = Watch._is_as_made

    def uncounted(watch):
        if torch.get_num_threads() > 1 and watch.output.dtype is not torch.bfloat16:
            return check(watch)
        with mock.patch.object(backend, "calls", []):
            return check(watch)

    return mock.patch.object(Watch, "_is_as_made", uncounted)


def block(recomputes):
    return bnkernels.recompute() if recomputes else contextlib.nullcontext()


def assert_identical(first, second):
    """Two models' buffers and gradients."""
    states = [[*m.buffers(), *(p.grad for p in m.parameters())] for m in (first, second)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
