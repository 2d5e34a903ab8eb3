"""No route makes the host wait for a card: none copies from the host, or reads a value."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import bnkernels
from backends import using
from bnkernels._runtime import native
from cards import needs_a_card

pytestmark = [
    needs_a_card,
    pytest.mark.filterwarnings("ignore:bnkernels", "ignore:Synchronization"),
]
CARD = torch.device("cuda", 0)
ROUTES = ["kernels", "operators", "pytorch"]


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return operator(*arguments, **keywords or {})


@contextlib.contextmanager
def served(route):
    """Under a dispatch mode the kernels run as operators."""
    with using("cuda") as backend, contextlib.ExitStack() as stack:
        if route == "operators":
            stack.enter_context(Watching())
        elif route == "pytorch":
            stack.enter_context(mock.patch.dict(native.backends, {CARD: "a test says so"}))
        yield
    assert bool(backend.calls) == (route != "pytorch")


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def drawn(*shape):
    return torch.randn(shape or (4, 3, 2, 2), device=CARD, requires_grad=True)


@never_waiting()
def take_steps(layer, x):
    """With and without a residual, recomputed, and to the second derivative."""
    layer(x, drawn(*x.shape)).sum().backward()
    with bnkernels.recompute():
        y = layer(x).sin()
    y.sum().backward()
    (slope,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    with torch.no_grad():
        layer(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda t: t.sum().item(),
        lambda t: t[t > 0],
        lambda t: t.cpu(),
        lambda t: t.copy_(torch.ones(3)),
        lambda t: t.new_tensor([1, 2]),
    ],
)
def test_each_kind_of_wait_is_seen(wait):
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        wait(torch.zeros(3, device=CARD))


@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_layer(route, activation):
    # Stock's operator takes the momentum as a number, so for it the counter must be read.
    momenta = [0.1] if route == "pytorch" else [0.1, None]
    with served(route):
        for momentum, training in itertools.product(momenta, (True, False)):
            layer = bnkernels.BatchNorm2d(3, momentum=momentum, activation=activation, device=CARD)
            take_steps(layer.train(training), drawn())
        with never_waiting():
            layer.train()(drawn(0, 3, 2, 2))


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_segments(route, activation):
    options = {
        "affine": True,
        "track_running_stats": True,
        "activation": activation,
        "device": CARD,
    }
    with served(route):
        take_steps(bnkernels.InstanceNorm2d(3, **options), drawn())
        take_steps(bnkernels.BatchNorm2d(3, ghost_size=2, **options), drawn(5, 3, 2, 2))


@pytest.fixture
def two_processes():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_synchronised_layer(two_processes, route, activation):
    with served(route):
        for momentum, batch in ((0.1, 4), (None, 4), (None, 0)):
            layer = bnkernels.SyncBatchNorm(
                3, momentum=momentum, activation=activation, device=CARD
            )
            take_steps(layer, drawn(batch, 3, 2, 2))


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_mask(two_processes, route, activation):
    with served(route):
        for cls, training in (
            (bnkernels.BatchNorm2d, False),
            (bnkernels.BatchNorm2d, True),
            (bnkernels.SyncBatchNorm, True),
        ):
            layer = cls(3, activation=activation, device=CARD).train(training)
            take_steps(functools.partial(layer, mask=drawn(4, 1, 2) > 0), drawn())


@pytest.mark.parametrize("route", ROUTES)
def test_the_bare_functions(route):
    with served(route), never_waiting():
        for x in (drawn(), drawn(0, 3)):
            y, mean, invstd = bnkernels.batch_norm_forward(x, drawn(3), drawn(3))
            buffers = {"grad_weight": torch.zeros_like(mean), "grad_bias": torch.zeros_like(mean)}
            bnkernels.batch_norm_backward(y, x, None, mean, invstd, accumulate=True, **buffers)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_compiled_layer_with_bits(layout):
    torch.compiler.reset()
    layer = bnkernels.BatchNorm2d(3, momentum=None, activation="relu6", device=CARD)
    run, x = torch.compile(layer, backend="aot_eager"), drawn().contiguous(memory_format=layout)
    with served("kernels"):
        run(x).sum().backward(retain_graph=True)
        with never_waiting():
            run(x).sum().backward()
