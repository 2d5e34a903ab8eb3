"""A dispatch mode sees every kernel that runs, so a graph that it records can be replayed."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from backends import FASTEST, using
from oracle import DTYPES, assert_within, draw
from processes import in_processes
from shares import check_share


def assert_replays(backend, function, *shapes):
    graph = make_fx(function)(*(torch.randn(shape, device=backend.device) for shape in shapes))
    inputs = [3 * torch.randn(shape, device=backend.device) + 1 for shape in shapes]
    backend.calls.clear()
    got = graph(*copy.deepcopy(inputs))
    assert backend.calls
    for pair in zip(got, function(*inputs), strict=True):
        assert_within(*pair)


SHAPE = (6, 3, 4, 4)


def test_the_bare_forward(main_backend):
    assert_replays(main_backend, lambda *given: bnkernels.batch_norm_forward(*given), SHAPE, 3, 3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("accumulate", [False, True])
def test_the_bare_backward(main_backend, training, accumulate):
    def function(grad, x, mean, invstd, *buffers):
        options = {"grad_weight": buffers[0], "grad_bias": buffers[1], "accumulate": accumulate}
        return bnkernels.batch_norm_backward(
            grad, x, None, mean, invstd, training=training, **options
        )

    assert_replays(main_backend, function, SHAPE, SHAPE, 3, 3, 3, 3)


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_backward_whose_forward_was_not_seen(main_backend, activation):
    x = torch.randn(SHAPE, device=main_backend.device, requires_grad=True)
    layer = bnkernels.BatchNorm2d(3, activation=activation).to(x.device)
    with bnkernels.recompute():
        y = layer(x).sin()
    assert_replays(main_backend, lambda g: torch.autograd.grad(y, x, g, retain_graph=True), SHAPE)


def test_a_step_with_an_output_that_is_rebuilt(main_backend):
    model = nn.Sequential(bnkernels.BatchNorm2d(3, activation="silu"), nn.Conv2d(3, 3, 3))

    def step(x):
        with bnkernels.recompute():
            loss = model.to(x.device)(x).sin().sum()
        return torch.autograd.grad(loss, [*model.parameters()])

    assert_replays(main_backend, step, SHAPE)


def _synchronised(rank):
    with using(FASTEST) as backend:
        for dtype, shares in zip(DTYPES, [(3, 5), (0, 8), (1, 7), (4, 4)]):
            with FlopCounterMode(display=False):
                check_share(
                    rank, shares, draw((8, 5, 4, 4), dtype, residual=True), activation="relu"
                )
        layer = bnkernels.SyncBatchNorm(3, activation="silu")
        torch.manual_seed(rank)

        def step(x):
            return (y := layer(x)), *torch.autograd.grad(y.sin().sum(), [*layer.parameters()])

        assert_replays(backend, step, SHAPE)
        assert layer.num_batches_tracked == 3
        x = torch.randn(SHAPE, requires_grad=True)
        with pytest.raises(NotImplementedError, match="batched gradients"):
            torch.autograd.grad(layer(x), x, torch.ones(2, *SHAPE), is_grads_batched=True)


def test_sync_which_also_refuses_batched_gradients():
    in_processes(2, _synchronised)
