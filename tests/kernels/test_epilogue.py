"""The fused ReLU and residual."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import bnkernels
from backends import EVERY, using
from bnkernels._call import Call
from bnkernels._ops import operators
from bnkernels._runtime.launch import bytes_of_bits
from cases import FAMILIES
from oracle import (
    DTYPES,
    FORCED,
    LAYOUTS,
    PATTERN_SHAPES,
    assert_within,
    check,
    draw,
    in_layout,
    name_of,
    ours,
)

OPTIONS = [("relu", False), (None, True), ("relu", True)]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("activation", "residual"), OPTIONS)
def test_matches_the_composition(backend, dtype, layout, activation, residual):
    for shape in PATTERN_SHAPES:
        data = draw(shape, dtype, layout, backend.device, residual=residual)
        data.weight[0], data.weight[1] = 0, -data.weight[1].abs()
        for variant in FORCED:
            for training in (True, False):
                check(data, training, activation=activation, variant=variant)
    assert {(c.relu, c.has_residual) for c in backend.calls if not c.backward} == {
        (bool(activation), residual)
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_lets_through_exactly_what_torch_relu_does(backend, dtype):
    data = draw((4, 6, 7, 7), dtype, device=backend.device, residual=True)
    data.weight.zero_(), data.residual.zero_()
    # Zero, NaN, and either side of where a float16 or a bfloat16 output rounds to zero.
    data.bias.copy_(torch.tensor([0, torch.nan, 2.0**-25, 2.0**-24, 2.0**-134, 2.0**-133]))
    got = ours(data, activation="relu")
    before = data.bias.to(dtype).view(-1, 1, 1).expand_as(data.x).clone().requires_grad_()
    want = torch.relu(before)
    torch.testing.assert_close(got["output"], want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got["grad_residual"], torch.autograd.grad(want, before, data.grad)[0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("activation", "residual"), OPTIONS)
def test_gradcheck(main_backend, activation, residual, training):
    data = draw((3, 2, 2, 2), torch.float64, device=main_backend.device, residual=residual)
    leaves = [
        t.requires_grad_() for t in (data.x, data.weight, data.bias, data.residual) if t is not None
    ]

    def function(x, weight, bias, residual=None):
        buffers = data.running_mean.clone(), data.running_var.clone()
        return bnkernels.batch_norm(
            x, *buffers, weight, bias, training, activation=activation, residual=residual
        )

    assert torch.autograd.gradcheck(function, leaves)
    with pytest.warns(UserWarning, match="first derivatives"):
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_the_output_may_be_changed_in_place(main_backend):
    data = draw((6, 5, 8, 8), device=main_backend.device)
    want = ours(data, activation="relu")["grad_input"]
    x = data.x.requires_grad_()
    y = bnkernels.batch_norm(x, None, None, data.weight, data.bias, True, activation="relu")
    assert torch.equal(torch.autograd.grad(y.sub_(100), x, data.grad)[0], want)


def test_a_misaligned_gradient_keeps_the_forwards_mask(main_backend):
    data = draw((6, 5, 8, 8), device=main_backend.device)
    data.grad = torch.cat([data.grad.new_zeros(1), data.grad.flatten()])[1:].view_as(data.grad)
    check(data, activation="relu")


def test_the_thread_count_may_change_before_the_backward(cpu, threads):
    data = draw((64, 200, 3, 3), layout="nchw")
    want = ours(data, activation="relu")["grad_input"]
    call = Call(data.weight, data.bias, activation="relu")
    threads(7)
    y, *_ = operators.run_forward(call, data.x.requires_grad_(), None, data.x.numel(), None)
    threads(1)
    assert_within(torch.autograd.grad(y, data.x, data.grad)[0], want)


@pytest.mark.parametrize("kind", ["other strides", "expanded", "the input", "float64", "float16"])
def test_unusual_residuals_give_stocks_result(cpu, kind):
    data = draw((6, 5, 8, 8))
    x, base = data.x.requires_grad_(), torch.randn_like(data.x).requires_grad_()
    residual = {
        "other strides": in_layout(base, "nhwc"),
        "expanded": base[:1].expand_as(x),
        "the input": x,
        "float64": base.double(),
        "float16": base.half(),
    }[kind]
    got = bnkernels.batch_norm(x, None, None, training=True, activation="relu", residual=residual)
    want = F.batch_norm(x, None, None, training=True).add_(residual).relu_()
    assert got.dtype == want.dtype and got.stride() == want.stride()
    assert_within(got, want)
    for a, b in zip(*(torch.autograd.grad(y, (x, residual), data.grad) for y in (got, want))):
        assert a.dtype == b.dtype
        assert_within(a, b)


def test_saves_the_input_a_mask_and_statistics_only(main_backend):
    data = draw((8, 64, 14, 14), torch.float16, device=main_backend.device, residual=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(data, activation="relu")
    assert sum(t.untyped_storage().nbytes() for t in saved) <= 1.15 * data.x.nbytes


@pytest.mark.parametrize("name", EVERY)
def test_what_is_saved_on_resnet50_is_at_most_115_percent_of_the_input(name):
    with using(name) as backend:
        for (n, c, h, w), dtype, last in itertools.product(
            FAMILIES["resnet50"], (torch.float16, torch.float32), (False, True)
        ):
            bits = bytes_of_bits(backend.native.launcher, (n, c, h, w), dtype, last, None)
            statistics_and_weight = 3 * 4 * c
            assert bits + statistics_and_weight <= 0.15 * n * c * h * w * dtype.itemsize
