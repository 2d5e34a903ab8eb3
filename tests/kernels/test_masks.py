"""Padding masks on every back end, against gathering, float64 and scattering."""

import itertools

import pytest
import torch

import bnkernels
from backends import CARDS, plans_changed, using
from bnkernels._runtime.native import AVAILABLE_INSTRUCTION_SETS
from oracle import (
    ACTIVATIONS,
    DTYPES,
    FORCED,
    LAYOUTS,
    MASKS,
    PATTERN_SHAPES,
    SMOOTH,
    assert_within,
    check,
    check_variants,
    draw,
    gather,
    name_of,
    ours,
    padded,
    with_mask,
)
from rebuilding import check_rebuilt_from, forwards

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Beyond the patterns: merged rows with some left over, one channel, planes of several pieces, and
# every rank.
SHAPES = [*PATTERN_SHAPES, (101, 3, 2), (70, 2), (9, 1, 37), (2, 2, 2100), (3, 8, 2, 3, 4)]
PADDINGS = [torch.nan, 1e30]


def drawn(
    backend, shape, dtype=torch.float32, layout="nchw", kind="random", padding=torch.nan, **options
):
    return padded(draw(shape, dtype, layout, backend.device, **options), kind, padding)


@each_dtype
@each_layout
def test_each_kind_of_mask_in_every_pattern(backend, dtype, layout):
    for number, (shape, kind) in enumerate(itertools.product(SHAPES, MASKS)):
        check_variants(backend, drawn(backend, shape, dtype, layout, kind, PADDINGS[number % 2]))


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_mask_with_every_activation_and_the_residual(backend, activation):
    # Each of these cycles has a length that shares no factor with the others'.
    variants, dtypes = itertools.cycle([*FORCED, "auto"]), itertools.cycle([*DTYPES, *DTYPES[:3]])
    kinds = itertools.cycle([*MASKS, *MASKS, "random"])
    for shape, layout, training in itertools.product(SHAPES, LAYOUTS, (True, False)):
        adds = activation not in SMOOTH and len(shape) % 2 == 0
        data = drawn(backend, shape, next(dtypes), layout, next(kinds), residual=adds)
        data.weight *= 3  # so that values lie beyond every kink
        backend.calls.clear()
        got = check(data, training, activation=activation, variant=next(variants))
        assert [call.activation for call in backend.calls] == [activation] * 2
        for name in {"output", "grad_input", "grad_residual"} & got.keys():
            assert not got[name].masked_select(~data.mask).any(), name


@each_layout
def test_a_smooth_activation_after_a_residual(backend, layout):
    for shape, activation in zip(SHAPES, itertools.cycle(SMOOTH)):
        data = drawn(backend, shape, layout=layout, residual=True)
        want = check(data, activation=activation)["output"]  # where PyTorch applies it
        options = {"activation": activation, "residual": data.residual, "mask": data.mask}
        got = bnkernels.batch_norm(data.x, None, None, data.weight, data.bias, True, **options)
        assert backend.calls[-1][1:3] == (activation, True)
        assert_within(got, want)


@each_layout
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_what_the_padding_holds_changes_no_bit(backend, layout, activation):
    for shape in PATTERN_SHAPES:
        results = []
        for padding in (0.0, -torch.inf, *PADDINGS):
            torch.manual_seed(1)
            data = drawn(
                backend, shape, layout=layout, padding=padding, residual=activation != "silu"
            )
            results.append(ours(data, activation=activation))
            if backend.emulator:
                backend.emulator.reverse = not backend.emulator.reverse
        torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@each_layout
def test_the_pivot_comes_from_real_positions(backend, layout):
    """About zeros, or about the outliers at the start of each sequence, these sums would cancel."""
    data = draw((64, 3, 2500), layout=layout, device=backend.device, mean=1e4)
    data.mask = torch.arange(2500, device=backend.device).expand(64, 1, -1) < 500
    data.x.masked_fill_(~data.mask, 0)[:, :, 0] += 30
    check_variants(backend, data)


def test_each_sample_of_the_pivot_is_found_among_few_real_positions(backend):
    for count in (2, 3, 5, 9, 70):
        data = drawn(backend, (5, 2, 1999), mean=1e3, kind="all true")
        data.mask = (torch.randperm(5 * 1999) < count).view(5, 1, -1).to(backend.device)
        data.x.masked_fill_(~data.mask, torch.nan)
        got = bnkernels.batch_norm(data.x, None, None, training=True, mask=data.mask)
        assert_within(got, with_mask(data.x.double(), data.mask))


@pytest.mark.parametrize("channels", [2, 3, 5, 6, 8, 12, 58, 72, 4200])
def test_channels_last_masks_for_any_number_of_channels(main_backend, channels):
    """A vector has part of one position, or several. The mean tests every channel's pivot."""
    shape = (8, channels, 1, 3 if channels > 100 else 37)
    check_variants(main_backend, drawn(main_backend, shape, torch.float16, "nhwc"))
    data = drawn(main_backend, shape, layout="nhwc", mean=1e3)
    got = bnkernels.batch_norm(data.x, None, None, training=True, mask=data.mask)
    assert_within(got, with_mask(data.x.double(), data.mask))


def test_a_mask_that_is_all_true_gives_the_bits_of_none(backend):
    """So the pivot has the same samples, which are chosen by their rank."""
    data = drawn(backend, (37, 3, 64), torch.float64, kind="all true")
    got = ours(data)
    data.mask = None
    torch.testing.assert_close(got, ours(data), rtol=0, atol=0)


@each_layout
def test_misaligned_tensors_with_a_mask(backend, layout):
    for shape in SHAPES:
        data = drawn(backend, shape, torch.float16, layout)
        for name in ("x", "mask"):
            tensor = getattr(data, name)
            memory = tensor.new_empty(tensor.numel() + 1)
            setattr(data, name, memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor))
        check_variants(backend, data)


@each_layout
def test_any_byte_but_zero_is_true(backend, layout):
    data = drawn(backend, (5, 3, 300), torch.bfloat16, layout)
    arguments = data.x, None, None, data.weight, data.bias, True
    odd = (data.mask * torch.randint_like(data.mask, 1, 256, dtype=torch.uint8)).view(torch.bool)
    want = bnkernels.batch_norm(*arguments, mask=data.mask)
    assert torch.equal(bnkernels.batch_norm(*arguments, mask=odd), want)


@each_dtype
def test_a_masked_output_is_rebuilt_to_the_bit(backend, dtype):
    activations = itertools.cycle([None, "leaky_relu", "silu"])
    for shape, layout in itertools.product(PATTERN_SHAPES, LAYOUTS):
        backend.calls.clear()
        check_rebuilt_from(drawn(backend, shape, dtype, layout), activation=next(activations))
        assert forwards(backend) == 2


@each_layout
def test_an_overflow_at_a_real_position_leaves_the_padding_zero(backend, layout):
    for activation in (None, "gelu"):
        data = drawn(backend, (6, 5, 8, 8), layout=layout)
        data.x[:, 1] = torch.inf
        got = ours(data, activation=activation)
        for name in ("output", "grad_input"):
            assert gather(got[name], data.mask)[:, 1].isnan().all()
            assert not gather(got[name], ~data.mask).any()
        assert (got["running_var"] == data.running_var).tolist() == [
            False,
            True,
            False,
            False,
            False,
        ]


@pytest.mark.parametrize("backend", AVAILABLE_INSTRUCTION_SETS, indirect=True)
@each_layout
def test_masked_outputs_that_bypass_the_cache(backend, layout):
    with plans_changed(lambda *_: {"bypass": True}):
        for dtype, activation in itertools.product(DTYPES[:3], (None, "relu", "silu")):
            data = drawn(backend, (9, 64, 8, 8), dtype, layout, residual=activation == "relu")
            check(data, activation=activation)


@pytest.mark.parametrize("card", CARDS)
def test_a_mask_adds_two_small_launches_and_in_eval_one(card):
    for training, launches in ((True, 6), (False, 4)):
        with using(card) as backend:
            check(drawn(backend, (6, 5, 8, 8)), training, variant="channel_parallel")
            assert len(backend.emulator.launches) == launches
