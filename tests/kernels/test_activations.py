"""Every activation, in the kernels of every back end."""

import itertools
import logging
import math

import pytest
import torch
import torch.nn.functional as F

import bnkernels
from backends import CARDS, plans_changed, using
from bnkernels._activations import DEFINITIONS
from bnkernels._runtime.native import AVAILABLE_INSTRUCTION_SETS
from oracle import (
    ACTIVATIONS,
    DTYPES,
    FORCED,
    LAYOUTS,
    PATTERN_SHAPES,
    SMOOTH,
    STOCK,
    assert_within,
    check,
    draw,
    expected,
    name_of,
    ours,
    primitive,
    spread,
)

OTHERS = [name for name in ACTIVATIONS if name != "relu"]  # which test_epilogue.py has


def test_these_tests_know_every_activation():
    assert [*ACTIVATIONS] == [*STOCK] == [*DEFINITIONS]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", OTHERS)
def test_meets_the_bounds_in_every_pattern(backend, activation, dtype):
    for shape, layout in itertools.product(PATTERN_SHAPES, LAYOUTS):
        data = draw(shape, dtype, layout, backend.device, residual=activation not in SMOOTH)
        data.weight *= 3  # so that many values lie beyond every kink
        data.weight[0] = 0
        for variant, training in itertools.product(FORCED, (True, False)):
            check(data, training, activation=activation, negative_slope=0.2, variant=variant)
    assert {call.activation for call in backend.calls} == {activation}
    assert {call.splits > 1 for call in backend.calls} == {False, True}


@pytest.mark.parametrize("activation", SMOOTH)
def test_a_large_mean_does_not_move_the_rebuilt_value(main_backend, activation):
    check(draw((8, 5, 8, 8), device=main_backend.device, mean=1e4), activation=activation)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", AVAILABLE_INSTRUCTION_SETS)
def test_stores_that_bypass_the_cache(name, activation, layout):
    """In one direction or both, which must agree on the activation's bits."""
    for dtype, directions in itertools.product(DTYPES[:3], [{False}, {True}, {False, True}]):
        change = plans_changed(lambda problem, *_, d=directions: {"bypass": problem.backward in d})
        with using(name) as backend, change:
            check(draw((9, 32, 8, 12), dtype, layout), activation=activation)
        assert backend.calls


def _with_a_gradient_about_zero(*arguments, **options):
    """The CPU then keeps a 2-byte gradient between its passes, as it does in most real steps."""
    data = draw(*arguments, **options)
    data.grad.normal_()
    return data


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu"])
@pytest.mark.parametrize("name", AVAILABLE_INSTRUCTION_SETS)
def test_the_cpus_loops_end_anywhere(name, activation, dtype):
    """Planes and rows of each length, with each number of rows left over."""
    lengths = [*range(1, 50), *range(63, 131, 11)]
    shapes = [(3, 2, length + 64 * (length < 32)) for length in lengths]
    shapes += [(1, 2, 2048 + length) for length in lengths[:40:3]]
    shapes += [(24 + length % 9, length, 1) for length in lengths]
    with using(name) as backend:
        for shape, variant in zip(shapes, itertools.cycle([*FORCED, "auto"])):
            data = _with_a_gradient_about_zero(shape, dtype)
            check(data, activation=activation, variant=variant)
    assert len(backend.calls) == 2 * len(shapes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("activation", SMOOTH)
def test_a_gradient_that_mostly_cancels_keeps_its_digits(backend, activation, dtype):
    """Rounding it between the two passes would leave little but the rounding."""
    for layout, variant in itertools.product(LAYOUTS, FORCED):
        data = _with_a_gradient_about_zero((6, 5, 9, 9), dtype, layout, backend.device)
        data.weight.uniform_(0.3, 0.4), data.bias.fill_(6)
        noise, centred = data.grad, data.x - data.x.mean((0, 2, 3), keepdim=True)
        for data.grad in (noise, noise + 16, noise + 16 * centred):
            got = ours(data, activation=activation, variant=variant)
            assert_within(got["grad_input"], expected(data, activation=activation)["grad_input"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("activation", SMOOTH)
def test_each_two_byte_value_is_within_one_step(backend, activation, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.abs() <= 8][:: 7 if backend.emulator else 1]
    got = _applied_to(values, activation, 0, backend.device)[0].double()
    want, limits = ACTIVATIONS[activation](values.double(), 0), torch.finfo(dtype)
    torch.testing.assert_close(got, want, rtol=limits.eps, atol=limits.tiny)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_each_round_rebuilds_with_its_own_channels(card, reverse, training):
    fields = {"threads": 128, "splits": 1, "concurrent_tiles": 2, "stages": 2, "prefetch_depth": 2}
    fields |= {"clustered": False}
    with using(card, reverse=reverse) as backend, plans_changed(lambda *_: fields):
        for layout in LAYOUTS:
            check(draw((9, 200, 8, 8), layout=layout), training, activation="hardswish")
    assert backend.calls


def _applied_to(values, activation, slope, device):
    """The output and the gradient, for exactly these values before the activation."""
    x = values.to(device).view(1, 1, -1).clone().requires_grad_()
    zero, one = torch.zeros(1, device=device), torch.ones(1, device=device)
    options = {"eps": 0.0, "activation": activation, "negative_slope": slope}
    y = bnkernels.batch_norm(x, zero, one, **options)
    return y.detach().flatten().cpu(), torch.autograd.grad(y, x, x.new_ones(x.shape))[
        0
    ].flatten().cpu()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_follows_torch_at_kinks_and_extremes(backend, activation, dtype):
    values = [0, -0.0, 3, -3, 6, 20, -20, 100, -100, 1e4, -1e4, math.inf, -math.inf, math.nan]
    # One at a time, in float64: for these values torch's own vector loops disagree with the rest.
    each = [torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in values]
    outputs = [STOCK[activation](z, 0.25) for z in each]
    want = torch.cat(outputs).detach(), torch.cat(torch.autograd.grad(outputs, each))
    # Before 2.16, torch's slope at NaN depended on the tensor's size for these two.
    want[1][-1] = {"relu6": 0, "hardswish": math.nan}.get(activation, want[1][-1])
    got = _applied_to(torch.tensor(values, dtype=dtype), activation, 0.25, backend.device)
    for ours_, stock in zip(got, want):
        torch.testing.assert_close(ours_, stock.to(dtype), equal_nan=True)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.float64, 1e-13)])
@pytest.mark.parametrize("activation", SMOOTH)
def test_each_value_is_accurate_by_itself(backend, activation, dtype, most):
    values = torch.linspace(-30, 30, 4000, dtype=dtype)
    z = values.double().requires_grad_()
    y = ACTIVATIONS[activation](z, 0)
    got = _applied_to(values, activation, 0, backend.device)
    for ours_, want in zip(got, (y.detach(), torch.autograd.grad(y.sum(), z)[0])):
        torch.testing.assert_close(ours_.double(), want, rtol=2 * most, atol=2 * most)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
@pytest.mark.parametrize("activation", SMOOTH)
def test_a_layer_that_lies_wholly_in_a_tail(backend, activation, dtype):
    """No larger value then hides the error of the small ones."""
    # Beyond these, float32 has no room for the results or no digits for the exponent.
    furthest = {"gelu": 10, "gelu_tanh": 7}.get(activation, 40)
    for bias in (b for b in (2.5, 4, 5.5, 7, 10, 15, 25, 40) if b <= furthest):
        for sign in (-1, 1):
            data = draw((6, 5, 8, 8), dtype, device=backend.device)
            data.weight.fill_(0.3), data.bias.fill_(sign * bias)
            check(data, activation=activation)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_relu6_stops_what_rounds_to_six(backend, dtype):
    data = draw((4, 3, 7, 7), dtype, device=backend.device, residual=True)
    data.weight.zero_(), data.residual.zero_()
    half_a_step = 2 * torch.finfo(dtype).eps
    data.bias.copy_(6 - half_a_step * torch.tensor([0.99, 1, 1.01]))
    got = ours(data, activation="relu6")
    before = spread(data.bias.to(dtype), data.x).expand_as(data.x).clone().requires_grad_()
    want = F.relu6(before)
    assert torch.equal(got["output"], want)
    assert torch.equal(got["grad_residual"], torch.autograd.grad(want, before, data.grad)[0])


@pytest.mark.parametrize("slope", [-0.5, 0, 1, 3])
def test_any_finite_slope(main_backend, slope):
    data = draw((6, 5, 8, 8), device=main_backend.device)
    check(data, activation="leaky_relu", negative_slope=slope)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("activation", OTHERS)
def test_gradcheck(main_backend, activation, residual, training):
    data = draw((3, 2, 2), torch.float64, device=main_backend.device, residual=residual)
    leaves = [data.x, 3 * data.weight, data.bias, *[data.residual] * residual]
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def function(x, weight, bias, residual=None):
        buffers = data.running_mean.clone(), data.running_var.clone()
        options = {"activation": activation, "negative_slope": 0.2, "residual": residual}
        return bnkernels.batch_norm(x, *buffers, weight, bias, training, **options)

    assert torch.autograd.gradcheck(function, leaves)
    with pytest.warns(UserWarning, match="first derivatives"):
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("activation", OTHERS)
def test_derivatives_up_to_the_third_are_the_oracles(cpu, activation):
    data = draw((5, 3, 4), torch.float64)
    leaves = [t.requires_grad_() for t in (data.x, data.weight.mul(3), data.bias)]

    def derivatives(y):
        for _ in range(3):
            y = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
            yield (y := torch.cat([part.flatten() for part in y]))

    got = bnkernels.batch_norm(leaves[0], None, None, *leaves[1:], True, activation=activation)
    want = ACTIVATIONS[activation](primitive(*leaves)[0], 0.01)
    with pytest.warns(UserWarning, match="first derivatives"):
        for pair in zip(derivatives(got), derivatives(want)):
            assert_within(*pair)


@pytest.mark.parametrize("activation", SMOOTH)
def test_after_a_residual_pytorch_applies_a_smooth_one_for_a_gradient(
    main_backend, activation, caplog
):
    data = draw((6, 5, 8, 8), device=main_backend.device, residual=True)
    arguments = data.x, None, None, data.weight, data.bias, True
    with caplog.at_level(logging.WARNING, "bnkernels"):
        fused = bnkernels.batch_norm(*arguments, activation=activation, residual=data.residual)
        assert not caplog.text
        assert_within(fused, check(data, activation=activation)["output"])
    assert f"PyTorch applies the {activation}" in caplog.text
    forwards = [(c.activation, c.has_residual) for c in main_backend.calls if not c.backward]
    assert forwards == [(activation, True), (None, True)]


@pytest.mark.parametrize("activation", OTHERS)
def test_saves_neither_the_output_nor_the_value_before_it(main_backend, activation):
    data, saved = draw((8, 64, 14, 14), torch.float16, device=main_backend.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(data, activation=activation)
    most = 1.01 if activation in SMOOTH else 1.15
    assert sum(t.untyped_storage().nbytes() for t in saved) <= most * data.x.nbytes


def test_the_bias_may_change_before_the_backward_as_with_stock(cpu):
    data = draw((6, 5, 8, 8))
    want = ours(data, activation="silu")["grad_input"]
    x = data.x.requires_grad_()
    y = bnkernels.batch_norm(x, None, None, data.weight, data.bias, True, activation="silu")
    data.bias += 1
    assert torch.equal(torch.autograd.grad(y, x, data.grad)[0], want)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_out_to_the_largest_value_of_the_type(backend, activation, dtype):
    largest = torch.finfo(dtype).max
    sizes = torch.logspace(3, math.log10(largest) - 0.01, 300, dtype=torch.float64).to(dtype)
    values = torch.cat([sizes, sizes.new_tensor([largest])])
    values = torch.cat([values, -values])
    slopes = torch.where(values > 0, 1.0, 0.25 * (activation == "leaky_relu")).to(dtype)
    want = values * slopes, slopes
    if activation == "relu6":
        want = values.clamp(0, 6), torch.zeros_like(values)
    torch.testing.assert_close(_applied_to(values, activation, 0.25, backend.device), want)


def test_gelus_gradient_where_nearly_all_of_it_cancels(backend):
    """With a small weight the slope is about a straight line, which the backward subtracts."""
    data = draw((16, 8, 16, 16), device=backend.device)
    data.weight.fill_(0.1), data.bias.zero_(), data.grad.fill_(1)
    got, want = (run(data, activation="gelu")["grad_input"] for run in (ours, expected))
    assert_within(got, want, 3e-5)
