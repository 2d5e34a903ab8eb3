"""batch_norm on every kind of tensor, and stock's behaviour where it must be kept."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F

import bnkernels
from bnkernels._runtime import native
from oracle import LAYOUTS, assert_within, check, compare, draw, expected, name_of, ours


def _stored_as(tensor, order):
    inverse = [order.index(axis) for axis in range(tensor.ndim)]
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)


@pytest.mark.parametrize(
    "shape",
    [(1, 3, 5, 6), (4, 1, 3, 2), (5, 3, 1, 4), (6, 3, 1, 1), (3, 4, 2, 5), (4, 3, 5)],
    ids=name_of,
)
def test_every_pair_of_input_and_gradient_strides(cpu, shape):
    data = draw(shape)
    x, grad, want = data.x, data.grad, expected(data)
    for x_order, grad_order in itertools.product(
        itertools.permutations(range(len(shape))), repeat=2
    ):
        data.x, data.grad = _stored_as(x, x_order), _stored_as(grad, grad_order)
        compare(ours(data), want)


VIEWS = {
    "expanded": lambda t: t[:1].expand_as(t),
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "negated": torch._neg_view,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("which", ["x", "grad", "weight", "bias", "residual"])
def test_views(main_backend, view, which):
    data = draw((6, 5, 4, 4), device=main_backend.device, residual=True)
    setattr(data, which, VIEWS[view](getattr(data, which)))
    check(data, activation="relu")


def test_strided_buffers_are_updated_in_place(main_backend):
    data = draw((6, 5, 4, 4), device=main_backend.device)
    both = torch.stack([data.running_mean, data.running_var], 1)
    bnkernels.batch_norm(data.x, both[:, 0], both[:, 1], training=True)
    want = expected(data)
    assert_within(both, torch.stack([want["running_mean"], want["running_var"]], 1))


@pytest.mark.parametrize("shape", [(4, 3, 5), (4, 3, 5, 6), (4, 3, 2, 5, 6)], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sliced", [False, True])
def test_results_have_stocks_memory_format(cpu, shape, layout, sliced):
    data = draw(shape, layout=layout)
    if sliced:
        data.x, data.grad = data.x[:, :, 1:], data.grad[:, :, 1:]
    got = check(data)
    assert (
        got["output"].stride()
        == got["grad_input"].stride()
        == F.batch_norm(data.x, None, None, training=True).stride()
    )


def test_an_eval_backward_uses_the_statistics_of_its_forward(main_backend):
    data = draw((6, 5, 4, 4), device=main_backend.device)
    want = expected(data, training=False)
    leaves = data.x.requires_grad_(), data.weight.requires_grad_()
    y = bnkernels.batch_norm(data.x, data.running_mean, data.running_var, data.weight)
    bnkernels.batch_norm(
        data.x * 5, data.running_mean, data.running_var, training=True, momentum=1.0
    )
    for name, got in zip(("grad_input", "grad_weight"), torch.autograd.grad(y, leaves, data.grad)):
        assert_within(got, want[name])


def test_bfloat16_parameters_with_float32_buffers(main_backend):
    data = draw((6, 5, 4, 4), torch.bfloat16, device=main_backend.device)
    data.weight, data.bias = data.weight.bfloat16(), data.bias.bfloat16()
    assert check(data)["grad_weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("momentum", [0, 1, -0.5, 2.5, torch.tensor(0.25)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_any_momentum_in_any_grad_mode(main_backend, momentum, mode):
    data = draw((6, 5, 4, 4), device=main_backend.device)
    got, want = ([data.running_mean.clone(), data.running_var.clone()] for _ in range(2))
    with mode():
        bnkernels.batch_norm(data.x, *got, training=True, momentum=momentum)
        F.batch_norm(data.x, *want, training=True, momentum=float(momentum))
    assert_within(torch.stack(got), torch.stack(want))


@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4, 4), (2, 3, 0), (0,)], ids=name_of)
@pytest.mark.parametrize("training", [True, False])
def test_an_empty_input(shape, training):
    x, weight, bias = (
        torch.empty(shape, requires_grad=True),
        *(torch.ones(3, requires_grad=True) for _ in range(2)),
    )
    mean, var = torch.full([3], 2.0), torch.full([3], 3.0)
    y = bnkernels.batch_norm(x, mean, var, weight, bias, training)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape
    assert not weight.grad.any() and not bias.grad.any() and (mean == 2).all() and (var == 3).all()


def test_saved_tensors_may_come_back_in_another_layout(cpu):
    data = draw((6, 5, 4, 4), layout="nhwc")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, torch.clone):
        check(data, activation="relu")


def test_a_device_without_kernels_goes_to_pytorch_with_one_warning(monkeypatch):
    reason = native._find(torch.device("mps"))
    monkeypatch.setitem(native.backends, torch.device("cpu"), reason)
    data = draw((6, 5, 4, 4), residual=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(data, activation="relu")
        data.residual = None
        y, mean, invstd = bnkernels.batch_norm_forward(data.x, data.weight, data.bias)
        grads = bnkernels.batch_norm_backward(data.grad, data.x, data.weight, mean, invstd)
    assert len(caught) == 1 and "no kernels for mps" in str(caught[0].message)
    want = expected(data)
    for name, got in zip(("output", "grad_input", "grad_weight", "grad_bias"), (y, *grads)):
        assert_within(got, want[name])
