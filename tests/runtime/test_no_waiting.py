"""No route makes the host wait for a card: none copies from the host, or reads a value."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import bnkernels
from fake_card import CARD, Kernels, backward, fake_card

pytestmark = pytest.mark.filterwarnings("ignore:bnkernels")
ROUTES = ["kernels", "operators", "pytorch"]


@contextlib.contextmanager
def never_waiting(route):
    kernels = Kernels()
    with fake_card("no code" if route == "pytorch" else kernels, route == "operators") as waits:
        yield
    waits = [wait for wait in waits if "__init__" not in wait]  # stock's makes the counter
    assert waits == []
    assert route != "kernels" or kernels.calls


def drawn(*shape):
    return torch.randn(shape or (4, 3, 2, 2), device=CARD, requires_grad=True)


def take_steps(layer, x):
    """With and without a residual, recomputed, and to the second derivative."""
    assert len(backward(layer(x, drawn(*x.shape)))) == 4
    with bnkernels.recompute():
        y = layer(x).sin()
    assert len(backward(y)) == 3
    first = backward(layer(x).sin(), create_graph=True)
    assert backward(sum(grad.square().sum() for grad in first))
    with torch.no_grad():
        layer(x)


@pytest.mark.parametrize(
    "wait",
    [
        lambda t: t.__setitem__(0, 1),
        lambda t: t.sum().item(),
        lambda t: t[t > 0],
        lambda t: t.cpu(),
        lambda t: t.copy_(torch.ones(3)),
        lambda t: t.new_tensor([1, 2]),
    ],
)
def test_each_kind_of_wait_is_seen(wait):
    with fake_card(Kernels()) as waits:
        wait(torch.zeros(3, device=CARD))
    assert waits


@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_layer(route, activation):
    # Stock's operator takes the momentum as a number, so for it the counter must be read.
    momenta = [0.1] if route == "pytorch" else [0.1, None]
    with never_waiting(route):
        for momentum, training in itertools.product(momenta, (True, False)):
            layer = bnkernels.BatchNorm2d(3, momentum=momentum, activation=activation, device=CARD)
            take_steps(layer.train(training), drawn())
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
    with never_waiting(route):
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
    with never_waiting(route):
        for momentum, batch in ((0.1, 4), (None, 4), (None, 0)):
            layer = bnkernels.SyncBatchNorm(
                3, momentum=momentum, activation=activation, device=CARD
            )
            take_steps(layer, drawn(batch, 3, 2, 2))


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_mask(two_processes, route, activation):
    with never_waiting(route):
        for cls, training in (
            (bnkernels.BatchNorm2d, False),
            (bnkernels.BatchNorm2d, True),
            (bnkernels.SyncBatchNorm, True),
        ):
            layer = cls(3, activation=activation, device=CARD).train(training)
            take_steps(functools.partial(layer, mask=drawn(4, 1, 2) > 0), drawn())


@pytest.mark.parametrize("route", ROUTES)
def test_the_bare_functions(route):
    with never_waiting(route):
        for x in (drawn(), drawn(0, 3)):
            y, mean, invstd = bnkernels.batch_norm_forward(x, drawn(3), drawn(3))
            buffers = {"grad_weight": torch.zeros_like(mean), "grad_bias": torch.zeros_like(mean)}
            bnkernels.batch_norm_backward(y, x, None, mean, invstd, accumulate=True, **buffers)
