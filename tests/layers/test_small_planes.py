"""A group norm with small planes is PyTorch's to compute, by one rule and with no warning."""

import copy
import itertools

import pytest
import torch
from torch import nn

import bnkernels
from backends import FASTEST, REAL, using
from bnkernels._activations import activate
from oracle import assert_within
from steps import megabytes


@pytest.fixture(params=[FASTEST, *REAL])
def ruled(request):
    with using(request.param, keeps_the_rule=True) as backend:
        yield backend


def _drawn(shape, device, dtype=torch.float32, last=False):
    x = torch.randn(shape, device=device).to(dtype)
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x).requires_grad_()


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_keeps_our_type_layout_activation_and_residual(ruled, activation, dtype):
    shapes, parameters = (
        [(6, 8), (3, 8, 3), (3, 8, 2, 2)],
        [(True, True), (True, False), (False,) * 2],
    )
    for shape, last, adds, (has_weight, has_bias) in itertools.product(
        shapes, (False, True), (False, True), [*parameters, (False, True)]
    ):
        x, residual = (_drawn(shape, ruled.device, dtype, last) for _ in range(2))
        weight, bias = (_drawn(8, ruled.device) if has else None for has in (has_weight, has_bias))
        leaves = [t for t in (x, residual if adds else None, weight, bias) if t is not None]
        y = bnkernels.group_norm(
            x, 2, weight, bias, activation=activation, residual=residual if adds else None
        )
        assert (y.dtype, y.stride()) == (dtype, x.stride()) and not ruled.calls

        groups = x.double().reshape(len(x), 2, -1)
        z = groups - groups.mean(-1, keepdim=True)
        z = (z / (z.square().mean(-1, keepdim=True) + 1e-5).sqrt()).view(shape).movedim(1, -1)
        z = z * (1 if weight is None else weight) + (0 if bias is None else bias)
        z = z.movedim(-1, 1) + (residual if adds else 0)
        want = activate(z, activation, 0.01) if activation else z
        grad = torch.randn_like(y) * (z.abs() > 0.1)  # near a kink rounding decides
        results = ([each, *torch.autograd.grad(each, leaves, grad.to(each))] for each in (y, want))
        for pair in zip(*results):
            assert_within(*pair, 3e-2 if dtype is torch.bfloat16 else None)


@pytest.mark.parametrize("after", [nn.Identity(), nn.SiLU(), nn.LeakyReLU(inplace=True)], ids=str)
@pytest.mark.parametrize(
    "shape", [(1024, 128), (64, 128, 2, 2), (16, 64, 7, 7), (8, 64, 8, 8)], ids=str
)
def test_it_keeps_at_most_a_tenth_more_than_stock(ruled, shape, after):
    mix = (lambda c: nn.Linear(c, c)) if len(shape) == 2 else (lambda c: nn.Conv2d(c, c, 1))
    stock = nn.Sequential(mix(shape[1]), nn.GroupNorm(2, shape[1]), after, mix(shape[1]))
    ours = bnkernels.convert(copy.deepcopy(stock.to(ruled.device)), fuse=True)
    x, losses = _drawn(shape, ruled.device, last=True), []
    kept = [megabytes(lambda m=m: losses.append(m(x).sum()), x.device)[0] for m in (ours, stock)]
    assert 0 < kept[0] <= 1.1 * kept[1]


@pytest.mark.parametrize(("side", "is_ours"), [(1, False), (4, False), (16, True)])
def test_summary_and_explain_say_who_computes_it(ruled, side, is_ours):
    layer, x = bnkernels.GroupNorm(2, 8).to(ruled.device), _drawn((2, 8, side, side), ruled.device)
    row = bnkernels.summary(layer, x).to_dict()["layers"]["the model"]
    plan = bnkernels.explain(x.shape, device=x.device, num_groups=2)
    assert row["served_by"] == ("bnkernels" if is_ours else "PyTorch")
    assert (plan.variant != "pytorch") == is_ours == bool(ruled.calls)
    assert is_ours or ("planes are so small" in plan.reason and plan.reason == row["reason"])


@pytest.mark.parametrize("shape", [(4, 2048, 8, 8), (2, 102400, 4, 4)], ids=str)
def test_one_large_group_of_small_planes_is_pytorchs_on_a_cpu(shape):
    with using(FASTEST, keeps_the_rule=True) as cpu:
        bnkernels.GroupNorm(1, shape[1])(torch.randn(shape)).sum().backward()
    assert not cpu.calls


def test_the_kernels_keep_what_they_win_and_what_is_asked_of_them(ruled):
    x = _drawn((2, 8, 8, 8), ruled.device, torch.bfloat16)
    for options, calls in (
        ({}, 0),
        ({"activation": "silu"}, 1),
        ({"variant": "channel_parallel"}, 2),
    ):
        bnkernels.GroupNorm(2, 8, **options).to(x.device, x.dtype)(x)
        assert len(ruled.calls) == calls


@pytest.mark.parametrize("activation", ["other", ["relu"]], ids=str)
@pytest.mark.parametrize("side", [2, 16])
def test_a_wrong_activation_gets_the_usual_error(side, activation):
    with pytest.raises(ValueError, match="activation must be None or one of"):
        bnkernels.group_norm(torch.randn(2, 4, side, side), 2, activation=activation)


def test_an_input_with_no_gradient_in_channels_last(ruled):
    layer, x = (
        bnkernels.GroupNorm(2, 8).to(ruled.device),
        _drawn((2, 8, 2, 2), ruled.device, last=True),
    )
    layer(x.detach()).sum().backward()
    assert layer.bias.grad.tolist() == [8] * 8
