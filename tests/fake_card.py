"""Runs our Python on fake CUDA tensors, and lists whatever would make the host wait for a card.

The emulators use CPU tensors, on which a copy from the host or a read of a value costs nothing.
"""

import contextlib
import ctypes
import heapq
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bnkernels import _torch
from bnkernels._activations import TWO_SLOPED
from bnkernels._call import ROWS, State, segments_of
from bnkernels._ops import bare, node, operators, route
from bnkernels._runtime import launch, native

CARD = torch.device("cuda", 0)
aten = torch.ops.aten
# The host needs a value for the result of these, or for its size.
_READS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_COPIES = (aten.copy_, aten._to_copy)


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        tensors = [t for t in tree_leaves((arguments, result)) if isinstance(t, torch.Tensor)]
        if operator.namespace == "aten" and CARD in (devices := {t.device for t in tensors}):
            crosses = operator.overloadpacket in _COPIES and len(devices) > 1
            is_literal = operator.overloadpacket is aten.lift_fresh  # as in torch.tensor([1])
            if crosses or is_literal or any(tag in operator.tags for tag in _READS):
                ours = [f for f in traceback.extract_stack() if "/bnkernels/_" in f.filename]
                self.found.append(f"{operator} in {ours[-1].line if ours else 'the test'}")
        return result


class Kernels:
    """Allocates as the launcher does, and computes nothing."""

    stream, alignment = None, 16

    def __init__(self):
        self.calls, self.launcher = 0, self

    def prepare(self, *_):
        return 64

    def forward(self, call, x, *_):
        self.calls += 1
        bits = x.new_empty(64, dtype=torch.uint8) if call.activation in TWO_SLOPED else None
        return (
            torch.empty_like(x),
            bits,
            State(call, self, x.new_empty(len(ROWS), segments_of(call, x) * x.shape[1]), False),
        )

    def rebuild(self, _, x):
        return torch.empty_like(x)

    def backward(self, state, grad, saved, needed, *_):
        self.calls += 1
        likes = grad, grad, *[state.statistics[0, : grad.shape[1]]] * 2
        return [torch.empty_like(like) if flag else None for like, flag in zip(likes, needed)]


@contextlib.contextmanager
def _a_guard_for_cuda():
    """A torch that was built for the CPU alone lacks one. The CPU's does nothing."""
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    cpu, cuda = 0, 1  # in c10::DeviceType
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    before = guards[cuda]
    guards[cuda] = before or guards[cpu]
    try:
        yield
    finally:
        guards[cuda] = before


@contextlib.contextmanager
def fake_card(served_by, by_operators=False):
    """Yields the list of waits. `served_by` is `Kernels()`, or the reason why there are none."""
    with (
        _a_guard_for_cuda(),
        FakeTensorMode(shape_env=ShapeEnv()),
        mock.patch.dict(native.backends, {CARD: served_by}),
        # The fakes are to take the routes that plain tensors take.
        mock.patch.multiple(route, _has_no_data=lambda _: False, PLAIN_TYPES={FakeTensor}),
        mock.patch.object(node, "Tensor", FakeTensor),
        mock.patch.object(bare, "check_memory", lambda _, tensor: tensor),
        mock.patch.object(operators, "or_launch", lambda: operators if by_operators else launch),
        mock.patch.object(_torch, "dispatch_modes", lambda: by_operators),
        Waits() as waits,
    ):
        yield waits.found


def backward(output, create_graph=False):
    """The gradients of the leaves. Autograd's engine would ask the card for its streams."""
    pending, queue, found = {}, [], []

    def send(step, index, grad):
        if step not in pending:
            heapq.heappush(queue, (-step._sequence_nr(), id(step), step))
        grads = pending.setdefault(step, [None] * len(step._input_metadata))
        wanted = step._input_metadata[index]
        grad = grad.sum_to_size(wanted.shape).to(wanted.dtype)
        grads[index] = grad if grads[index] is None else grads[index] + grad

    with torch.set_grad_enabled(create_graph):
        send(output.grad_fn, output.output_nr, torch.ones_like(output))
        while queue:
            step = heapq.heappop(queue)[2]
            grads = getattr(step, "apply", step)(*pending.pop(step))
            grads = grads if isinstance(grads, tuple) else (grads,)
            if hasattr(step, "apply"):  # which has a gradient for arguments that are no tensors too
                grads = [g for g, needed in zip(grads, step.needs_input_grad) if needed]
                edges = [edge for edge in step.next_functions if edge[0] is not None]
            else:
                edges = step.next_functions
            for (following, index), grad in zip(edges, grads):
                if hasattr(following, "variable"):
                    found += [grad] * (grad is not None)
                elif following is not None and grad is not None:
                    send(following, index, grad)
    return found
