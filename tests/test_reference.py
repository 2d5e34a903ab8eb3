import numpy as np
import pytest
import torch

from bnkernels import reference
from oracle import MASKS, assert_within, draw, expected, padded


@pytest.mark.parametrize("shape", [(7, 3), (4, 3, 5), (3, 2, 4, 3)])
@pytest.mark.parametrize("training", [True, False])
def test_against_autograd_and_finite_differences(shape, training):
    data = draw(shape, torch.float64)
    fixed = {} if training else {"mean": data.running_mean.numpy(), "var": data.running_var.numpy()}
    inputs, grad = [t.numpy() for t in (data.x, data.weight, data.bias)], data.grad.numpy()
    y, mean, invstd = reference.forward(*inputs, **fixed)
    grads = reference.backward(grad, *inputs[:2], mean, invstd, training=training)

    want = expected(data, training)
    for name, got in zip(("output", "grad_input", "grad_weight", "grad_bias"), (y, *grads)):
        assert_within(torch.from_numpy(got), want[name], what=name)

    for which, got in enumerate(grads):
        for index in np.ndindex(got.shape):
            losses = []
            for step in (1e-6, -1e-6):
                moved = [array.copy() for array in inputs]
                moved[which][index] += step
                losses.append((reference.forward(*moved, **fixed)[0] * grad).sum())
            assert got[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-6)


@pytest.mark.parametrize("size", [1, 2, 3, 9])
def test_segments(size):
    data = draw((7, 3, 5), torch.float64, by_sample=True)
    x, weight, bias, grad = (t.numpy() for t in (data.x, data.weight, data.bias, data.grad))
    y, mean, invstd = reference.forward(x, weight, bias, ghost_size=size)
    grads = reference.backward(grad, x, weight, mean, invstd, ghost_size=size)
    assert mean.shape == invstd.shape == (max(1, 7 // size), 3)
    want = expected(data, ghost_size=size)
    for name, got in zip(("output", "grad_input", "grad_weight", "grad_bias"), (y, *grads)):
        assert_within(torch.from_numpy(got), want[name], what=name)


@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("training", [True, False])
def test_masks(kind, training):
    data = padded(draw((7, 3, 5), torch.float64), kind)
    fixed = {} if training else {"mean": data.running_mean.numpy(), "var": data.running_var.numpy()}
    x, weight, bias, grad = (t.numpy() for t in (data.x, data.weight, data.bias, data.grad))
    want = expected(data, training)
    for mask in (data.mask.numpy(), data.mask[:, 0].tolist()):
        y, mean, invstd = reference.forward(x, weight, bias, mask=mask, **fixed)
        grads = reference.backward(grad, x, weight, mean, invstd, training=training, mask=mask)
        for name, got in zip(("output", "grad_input", "grad_weight", "grad_bias"), (y, *grads)):
            assert_within(torch.from_numpy(got), want[name], what=name)


def test_a_mask_that_does_not_fit_is_refused():
    x = np.ones((7, 3, 5))
    for mask in (np.ones((7, 5)), np.ones((5, 7), bool), np.ones((7, 3, 5), bool), [True] * 5):
        with pytest.raises(ValueError, match=r"\(7, 5\) or \(7, 1, 5\), and True means real"):
            reference.forward(x, mask=mask)
    with pytest.raises(ValueError, match="ghost_size"):
        reference.forward(x, mask=np.ones((7, 5), bool), ghost_size=2)
