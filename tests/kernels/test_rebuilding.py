"""A rebuilt output has the forward's bits, on every back end."""

import itertools

import pytest
import torch

import bnkernels
from oracle import ACTIVATIONS, DTYPES, FORCED, LAYOUTS, PATTERN_SHAPES, draw, draw_mask, name_of
from rebuilding import check_rebuilt, check_rebuilt_from, forwards


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_in_every_pattern_with_every_activation(backend, dtype):
    # Five, against nine activations, so that each meets every mode.
    modes = itertools.cycle(
        [*itertools.product([True, False], ["auto", FORCED[1]]), (True, FORCED[0])]
    )
    for shape, layout in itertools.product(PATTERN_SHAPES, LAYOUTS):
        for activation in (None, *ACTIVATIONS):
            training, variant = next(modes)
            data = draw(shape, dtype, layout, backend.device, mean=3.0)
            data.weight *= 3
            backend.calls.clear()
            check_rebuilt_from(data, training, activation=activation, variant=variant)
            assert forwards(backend) == 2
            assert backend.calls[1].activation == activation


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_inputs_that_the_forward_had_to_copy(main_backend, activation):
    data = draw((6, 5, 8, 9), torch.float16, device=main_backend.device, parameters=torch.float16)
    x = data.x
    misaligned = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    for data.x in (x[..., 1:], x.transpose(2, 3), x[:1].expand(x.shape), misaligned, x[:, :, 0]):
        check_rebuilt_from(data, activation=activation)


@pytest.mark.parametrize("training", [True, False])
def test_signed_zeros_and_infinite_slopes(main_backend, training):
    data = draw((8, 4, 4, 4), device=main_backend.device)
    data.weight.copy_(torch.tensor([-0.0, 0.0, torch.inf, -1]))
    data.bias.fill_(-0.0)
    data.x[:, 3], data.running_mean[3] = 2, 2
    check_rebuilt_from(data, training)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_with_a_residual_that_is_rebuilt_too(backend, dtype):
    activations = itertools.cycle([None, "relu", "relu6", "leaky_relu", "relu"])
    for shape, layout, option in itertools.product(PATTERN_SHAPES, LAYOUTS, ("", "mask", "ghosts")):
        data, activation = draw(shape, dtype, layout, backend.device), next(activations)
        options = {"mask": {"mask": draw_mask(data.x)}, "ghosts": {"ghost_size": 2}}.get(option, {})

        def normalise(x, data=data, options=options, **more):
            arguments = x.detach().requires_grad_(), None, None, data.weight, data.bias, True
            return bnkernels.batch_norm(*arguments, **options, **more)

        backend.calls.clear()
        check_rebuilt(
            lambda d=data, a=activation: normalise(d.x, activation=a, residual=normalise(d.grad))
        )
        assert [call.has_residual for call in backend.calls if not call.backward] == [
            False,
            True,
        ] * 2
