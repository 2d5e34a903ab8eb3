"""Statistics for each segment of the batch, on every back end. Segments of one sample are instance
norm's, and longer ones are ghost batches."""

import itertools

import pytest
import torch

import bnkernels
from backends import CARDS, EVERY, using
from oracle import (
    ACTIVATIONS,
    DTYPES,
    FORCED,
    LAYOUTS,
    SMOOTH,
    check,
    check_variants,
    draw,
    name_of,
    ours,
)
from rebuilding import check_rebuilt_from, forwards

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Shapes with a segment's samples. They take every pattern, with and without a remainder.
CASES = [
    ((3, 5, 8, 8), 1),
    ((3, 7, 13, 13), 1),
    ((4, 20, 3, 3), 1),
    ((7, 5, 8, 8), 2),
    ((8, 3, 13, 13), 3),
    ((7, 58, 7, 7), 3),
    ((59, 5, 1, 1), 12),
    ((50, 16), 16),
    ((11, 1, 3, 5), 4),
]


def drawn(backend, shape, dtype=torch.float32, layout="nchw", **options):
    return draw(shape, dtype, layout, backend.device, by_sample=True, **options)


@each_dtype
@each_layout
def test_both_variants_in_every_pattern(backend, dtype, layout):
    for shape, size in CASES:
        check_variants(backend, drawn(backend, shape, dtype, layout), ghost_size=size)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_and_the_residual(backend, activation):
    # Each of these cycles has a length that shares no factor with the others'.
    modes = itertools.cycle([*itertools.product(FORCED, [False, True]), ("auto", False)])
    dtypes = itertools.cycle([*DTYPES, *DTYPES[:3]])
    for (shape, size), layout in itertools.product(CASES, LAYOUTS):
        variant, adds = next(modes)
        adds &= activation not in SMOOTH
        data = drawn(backend, shape, next(dtypes), layout, residual=adds)
        data.weight *= 3  # so that values lie beyond every kink
        backend.calls.clear()
        check(data, activation=activation, variant=variant, ghost_size=size)
        assert [call.activation for call in backend.calls] == [activation] * 2


@each_dtype
def test_an_output_is_rebuilt_to_the_bit(backend, dtype):
    activations = itertools.cycle([None, "leaky_relu", "silu", "relu", "gelu"])
    for (shape, size), layout in itertools.product(CASES, LAYOUTS):
        backend.calls.clear()
        data = drawn(backend, shape, dtype, layout, mean=3.0)
        check_rebuilt_from(data, activation=next(activations), ghost_size=size)
        assert forwards(backend) == 2


@each_dtype
def test_parameters_of_either_type_or_absent(main_backend, dtype):
    for parameters, absent in itertools.product(
        (dtype, torch.float32), ([], ["weight"], ["bias"], ["weight", "bias"])
    ):
        data = drawn(main_backend, (7, 5, 4, 4), dtype, parameters=parameters)
        vars(data).update(dict.fromkeys(absent))
        check(data, ghost_size=2)


@each_layout
def test_misaligned_tensors(backend, layout):
    for shape, size in CASES:
        data = drawn(backend, shape, torch.float16, layout)
        memory = data.x.new_empty(data.x.numel() + 1)
        data.x = memory.as_strided(shape, data.x.stride(), 1).copy_(data.x)
        check_variants(backend, data, ghost_size=size)


@each_layout
def test_segments_whose_means_are_far_apart(backend, layout):
    data = drawn(backend, (6, 5, 9, 9), layout=layout)
    data.x += 1e4 * torch.tensor([-3, -3, 0, 0, 5, 5], device=backend.device).view(-1, 1, 1, 1)
    for size in (1, 2):
        check_variants(backend, data, ghost_size=size)


@each_layout
def test_an_overflow_stays_in_its_own_segment_and_channel(backend, layout):
    data = drawn(backend, (6, 5, 4, 4), layout=layout)
    clean = ours(data, ghost_size=2)
    data.x[2, 1, 0, 0] = torch.inf
    got = ours(data, ghost_size=2)
    for name in ("output", "grad_input"):
        clean[name].detach()[2:4, 1] = torch.nan
    clean["grad_weight"][1] = torch.nan
    for name in ("running_mean", "running_var"):
        clean[name][1] = getattr(data, name)[1]
    torch.testing.assert_close(got, clean, equal_nan=True)


MANY = [((66000, 1, 8), "nchw", 1), ((66000 * 8 + 3, 2), "nchw", 8), ((66000, 4, 8), "nhwc", 1)]


@pytest.mark.parametrize("backend", [name for name in EVERY if name not in CARDS], indirect=True)
@pytest.mark.parametrize(("shape", "layout", "size"), MANY, ids=name_of)
@pytest.mark.slow
def test_over_65535_segments(backend, shape, layout, size):
    check_variants(backend, drawn(backend, shape, layout=layout), ghost_size=size)


@pytest.mark.parametrize(("backend", "case"), [*zip(CARDS, MANY)], indirect=["backend"], ids=str)
@pytest.mark.slow
def test_over_65535_segments_on_an_emulated_card(backend, case):
    """One case each, since so many blocks are slow to emulate."""
    shape, layout, size = case
    check(drawn(backend, shape, layout=layout), ghost_size=size)


@each_layout
def test_results_repeat_to_the_bit(backend, layout):
    data = drawn(backend, (37, 9, 12, 12), layout=layout)
    for variant in FORCED:
        first = ours(data, ghost_size=2, variant=variant)
        if backend.emulator:
            backend.emulator.reverse = not backend.emulator.reverse
        torch.testing.assert_close(ours(data, ghost_size=2, variant=variant), first, rtol=0, atol=0)


@pytest.mark.parametrize("card", CARDS)
@each_layout
def test_launches_do_not_grow_with_the_segments(card, layout):
    """Each direction has its kernel, and one that reduces what the segments have in common."""
    for batch in (2, 300):
        with using(card) as backend:
            data = drawn(backend, (batch, 8, 4, 4), layout=layout)
            check(data, ghost_size=1)
            assert len(backend.emulator.launches) == 4
            bnkernels.instance_norm(data.x.requires_grad_()).backward(data.grad)
            assert len(backend.emulator.launches) == 6


@each_layout
def test_the_layout_is_kept_and_nothing_is_copied(cpu, layout):
    data = drawn(cpu, (4, 6, 5, 5), layout=layout)
    with torch.profiler.profile() as profile:
        y = bnkernels.instance_norm(x := data.x.requires_grad_(), activation="leaky_relu")
        (grad,) = torch.autograd.grad(y, x, data.grad)
    assert y.stride() == grad.stride() == x.stride()
    names = {event.name for event in profile.events()}
    assert any(name.startswith("bnkernels") for name in names) and "aten::copy_" not in names
