"""Higher derivatives of SyncBatchNorm, in real processes."""

import contextlib
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist

import bnkernels
from backends import FASTEST, using
from oracle import assert_within, primitive
from processes import in_processes
from shares import as_one_function


def _penalty(normalise, x, scores):
    scale = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    x = x * scale
    (grad,) = torch.autograd.grad((normalise(x) * scores).sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), scale)[0]


def _gradient_penalty(rank):
    x, scores = torch.tensor([[0, 1, 3, 7], [1, -2, 0.5, 3]]).double()[..., None]
    layer = bnkernels.SyncBatchNorm(1, eps=1).double()
    with pytest.warns(UserWarning, match="first derivatives"):
        got = _penalty(layer, x.chunk(2)[rank], scores.chunk(2)[rank])
    dist.all_reduce(got)
    assert_within(got, _penalty(lambda x: primitive(x, None, None, 1)[0], x, scores))


def test_a_gradient_penalty_matches_one_process():
    in_processes(2, _gradient_penalty)


def _checks(rank, handed_over, activations):
    warnings.filterwarnings("ignore", "bnkernels")
    with contextlib.ExitStack() as stack:
        backend = stack.enter_context(using(FASTEST))
        if rank in handed_over:
            bnkernels._runtime.native.backends[torch.device("cpu")] = "a test says so"
        for shares, activation in itertools.product([(1, 2), (0, 3)], activations):
            layer = bnkernels.SyncBatchNorm(2, activation=activation).double()
            shapes = [(3, 2, 2), (2,), (2,), *[(3, 2, 2)] * ("relu" in str(activation))]
            tensors = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
            whole = as_one_function(layer, rank, shares)
            assert torch.autograd.gradcheck(whole, tensors)
            assert torch.autograd.gradgradcheck(whole, tensors)

        def gradient(*tensors):
            return torch.autograd.grad(whole(*tensors).sin().sum(), tensors[0], create_graph=True)

        assert torch.autograd.gradgradcheck(gradient, tensors, fast_mode=True)  # the third
    assert bool(backend.calls) == (rank not in handed_over)


@pytest.mark.parametrize("handed_over", [(), pytest.param((1,), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(
    "activations",
    [(None, "relu"), pytest.param(("leaky_relu", "silu"), marks=pytest.mark.slow)],
    ids=str,
)
def test_gradgradcheck_fused_or_not_with_uneven_and_empty_ranks(handed_over, activations):
    in_processes(2, _checks, handed_over, activations)
