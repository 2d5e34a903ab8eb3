"""A call with an input bias gives what the norm of `input + bias` would, on every back end."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bnkernels._call import Call
from bnkernels._kinds import BATCH, GROUP
from bnkernels._ops.normalise import normalise
from oracle import (
    ACTIVATIONS,
    DTYPES,
    FORCED,
    LAYOUTS,
    assert_within,
    draw,
    in_groups,
    in_segments,
    name_of,
    primitive,
)
from rebuilding import check_rebuilt

# The call's own fields, its shape, and whether the bias has a row for each sample.
CASES = {
    "batch": ({}, (6, 5, 8, 8), False),
    "eval": ({"training": False}, (5, 7, 13, 13), False),
    "ghost": ({"segment_size": 2}, (7, 20, 3, 3), False),
    "instance": ({"segment_size": 1}, (3, 6, 7, 7), False),
    "group": ({"segment_size": 1, "num_groups": 2}, (3, 6, 13, 13), False),
    "group, by sample": ({"segment_size": 1, "num_groups": 2}, (2, 80, 3, 3), True),
    "one large group": ({"segment_size": 1, "num_groups": 1}, (1, 300, 4, 4), True),
}


def _call_of(case, dtype, layout, device, spread, **options):
    fields, shape, has_rows = CASES[case]
    data = draw(shape, dtype, layout, device, by_sample=True)
    bias = (spread * torch.randn(shape[not has_rows : 2])).to(data.weight)
    buffers = () if "num_groups" in fields else (data.running_mean + bias, data.running_var)
    leaves = [t.requires_grad_() for t in (data.x, data.weight, data.bias, bias)]
    return data, Call(*leaves[1:3], *buffers, input_bias=bias, momentum=1.0, **fields, **options)


def _run(call, x):
    return normalise(call, x, None, GROUP if call.num_groups else BATCH)


def _wanted(call, x, weight, bias, input_bias):
    """The output, and the running mean after it."""
    x, mean = x + input_bias[..., None, None], call.running_mean
    if call.num_groups:
        y = in_groups(x, call.num_groups, weight, bias)
    elif call.training:
        y, mean, _ = in_segments(x, weight, bias, call.segment_size)
    else:
        y = primitive(x, weight, bias, 1e-5, mean.cpu().double(), call.running_var.cpu().double())[
            0
        ]
    return ACTIVATIONS[call.activation](y, 0) if call.activation else y, mean


def _check(data, call):
    leaves = data.x, call.weight, call.bias, call.input_bias
    exact = [t.detach().cpu().double().requires_grad_() for t in leaves]
    want, mean = _wanted(call, *exact)
    got = _run(call, data.x)
    assert_within(got, want)
    if mean is not None:
        assert_within(call.running_mean, mean)
    *grads, of_bias = torch.autograd.grad(got, leaves, data.grad)
    *wanted, wanted_of_bias = torch.autograd.grad(want, exact, data.grad.cpu().double())
    for pair in zip(grads, wanted):
        assert_within(*pair)
    if call.training and not call.num_groups:
        assert not of_bias.any() and of_bias.shape == call.input_bias.shape
    else:
        assert_within(of_bias, wanted_of_bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_each_kind_of_norm(backend, dtype):
    """The biases are of one standard deviation, or of a hundred."""
    options = itertools.cycle(itertools.product([1, 100], FORCED))
    for case, layout, activation in itertools.product(CASES, LAYOUTS, [None, "silu"]):
        spread, variant = next(options)
        spread = 1 if case == "eval" and dtype.itemsize < 8 else spread  # whose buffer rounds it
        own = {"variant": variant, "activation": activation}
        _check(*_call_of(case, dtype, layout, backend.device, spread, **own))
        next(options) if activation else None


def test_a_bias_that_cancels_large_means_of_a_groups_channels(main_backend):
    data, call = _call_of("group", torch.float32, "nchw", main_backend.device, 30)
    data.x.data -= call.input_bias[:, None, None]
    _check(data, call)


@pytest.mark.parametrize("case", CASES)
def test_its_output_is_rebuilt(main_backend, case):
    data, call = _call_of(case, torch.float32, "nhwc", main_backend.device, 3, activation="relu")
    check_rebuilt(lambda: _run(call, data.x))


@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_second_derivatives(cpu, case, activation):
    data, call = _call_of(case, torch.float64, "nchw", "cpu", 2, activation=activation)
    leaves, results = (data.x, call.weight, call.bias, call.input_bias), []
    for y in (_wanted(call, *leaves)[0], _run(call, data.x)):
        slopes = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        penalty = sum((slope + 1).square().sum() for slope in slopes)
        results.append(torch.cat([g.flatten() for g in torch.autograd.grad(penalty, leaves)]))
    assert_within(*results)


@pytest.mark.parametrize("case", CASES)
def test_a_dispatch_mode_around_the_backward_alone(cpu, case):
    data, call = _call_of(case, torch.float64, "nchw", "cpu", 2)
    y = _run(call, data.x)
    (want,) = torch.autograd.grad(y, call.input_bias, data.grad, retain_graph=True)
    with FlopCounterMode(display=False):
        assert torch.equal(torch.autograd.grad(y, call.input_bias, data.grad)[0], want)
