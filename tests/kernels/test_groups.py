"""Group norm, and a weight and bias for each sample, on every back end."""

import itertools
import math

import pytest
import torch

import bnkernels
from backends import CARDS, plans_changed, using
from bnkernels._dispatch import CARDS as KNOWN_CARDS
from oracle import (
    ACTIVATIONS,
    DTYPES,
    FORCED,
    LAYOUTS,
    SMOOTH,
    assert_within,
    check,
    check_variants,
    draw,
    name_of,
    ours,
)
from rebuilding import check_rebuilt_from, forwards

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
# Shapes with their numbers of groups. They take every pattern, and groups that cross tiles.
CASES = [
    ((2, 5, 8, 8), 5),  # 1 channel in a group
    ((3, 6, 13, 13), 2),  # 3
    ((1, 20, 8, 8), 2),  # 10, and a batch of one
    ((2, 80, 3, 3), 2),  # 40
    ((2, 7, 5, 7), 1),  # one group
    ((5, 120, 1, 1), 12),  # planes of one element
    ((4, 24), 2),
    ((2, 6, 37), 3),
    ((2, 4, 3, 4, 5), 2),
]


def drawn(backend, case, dtype=torch.float32, layout="nchw", **options):
    shape, groups = case
    return draw(shape, dtype, layout, backend.device, by_sample=True, num_groups=groups, **options)


def with_rows(data, names=("weight", "bias")):
    for name in names:
        own = getattr(data, name)
        setattr(data, name, own + torch.randn(data.x.shape[:2]).to(own))
    return data


@each_dtype
@each_layout
def test_both_variants_in_every_pattern(backend, dtype, layout):
    for case in CASES:
        check_variants(backend, drawn(backend, case, dtype, layout))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_and_the_residual(backend, activation):
    # Each of these cycles has a length that shares no factor with the others'.
    modes = itertools.cycle([*itertools.product(FORCED, [False, True]), ("auto", False)])
    dtypes = itertools.cycle([*DTYPES, *DTYPES[:3]])
    for case, layout in itertools.product(CASES[1:6], LAYOUTS):
        variant, adds = next(modes)
        adds &= activation not in SMOOTH
        data = drawn(backend, case, next(dtypes), layout, residual=adds)
        data.weight *= 3  # so that values lie beyond every kink
        backend.calls.clear()
        check(data, activation=activation, variant=variant)
        assert [call.activation for call in backend.calls] == [activation] * 2


@each_layout
def test_a_batch_over_768(backend, layout):
    check_variants(backend, drawn(backend, ((769, 2, 2, 2), 1), layout=layout))


@pytest.mark.parametrize(
    "case", [((1, 300, 6, 6), 1), ((2, 2100), 1), ((1, 2400, 1, 2), 3)], ids=name_of
)
def test_groups_that_no_tile_can_hold(backend, case):
    for layout, dtype in zip(LAYOUTS, (torch.bfloat16, torch.float32)):
        check(drawn(backend, case, dtype, layout), activation="silu")


@each_layout
@pytest.mark.parametrize("splits", [1, 3])
def test_tiles_that_cut_groups_anywhere(cpu, layout, splits):
    def change(_, __, plan):
        tile_channels = 16 if plan.pattern == "columns" else 7
        return {"tile_channels": tile_channels, "splits": splits, "merged_rows": 1, "workers": 2}

    with plans_changed(change):
        for dtype, groups in itertools.product(DTYPES, (1, 2, 8, 40)):
            check(drawn(cpu, ((2, 80, 9, 9), groups), dtype, layout), activation="gelu")


@each_layout
@pytest.mark.parametrize("spread", ["one channel", "every channel", "the whole group"])
def test_means_that_differ_greatly(backend, layout, spread):
    for groups in (1, 4):
        data = drawn(backend, ((2, 40, 6, 6), groups), layout=layout)
        means = {
            "one channel": (torch.arange(40) == 20) * 1e4,
            "every channel": 1e4 * torch.randn(40),
            "the whole group": 1e4 * (1 + torch.arange(40) // (40 // groups)),
        }
        data.x += means[spread].to(data.x).view(-1, 1, 1)
        check_variants(backend, data)


@each_layout
def test_a_gradient_that_nearly_cancels_keeps_its_digits(backend, layout):
    """The weights differ, and only their products with the gradient are alike."""
    data = drawn(backend, ((2, 8, 16, 16), 2), torch.bfloat16, layout)
    data.weight = torch.tensor([0.125, 0.25] * 4, device=backend.device)
    data.bias.fill_(20)
    data.grad = (0.02 * torch.randn_like(data.grad) + 1) / data.weight.view(-1, 1, 1).bfloat16()
    check(data, activation="silu")


def test_a_group_of_one_value_gives_the_bias(backend):
    got = ours(data := drawn(backend, ((3, 4), 4)))
    assert torch.equal(got["output"], data.bias.expand(3, 4))
    assert not got["grad_input"].any() and not got["grad_weight"].any()


@each_layout
def test_an_overflow_stays_in_its_own_group(backend, layout):
    data = drawn(backend, ((3, 6, 4, 4), 3), layout=layout)
    clean = ours(data)
    data.x[1, 2, 0, 0] = torch.inf
    for name in ("output", "grad_input"):
        clean[name].detach()[1, 2:4] = torch.nan
    clean["grad_weight"][2:4] = torch.nan
    torch.testing.assert_close(ours(data), clean, equal_nan=True)


@each_layout
def test_misaligned_tensors(main_backend, layout):
    for case in CASES[1:5]:
        data = drawn(main_backend, case, torch.float16, layout)
        memory = data.x.new_empty(data.x.numel() + 1)
        data.x = memory.as_strided(case[0], data.x.stride(), 1).copy_(data.x)
        check_variants(main_backend, data)


@each_dtype
def test_an_output_is_rebuilt_to_the_bit(backend, dtype):
    activations = itertools.cycle([None, "leaky_relu", "silu"])
    for number, (case, layout) in enumerate(itertools.product(CASES[1:5], LAYOUTS)):
        backend.calls.clear()
        data = drawn(backend, case, dtype, layout, mean=3.0)
        check_rebuilt_from(with_rows(data) if number % 4 else data, activation=next(activations))
        assert forwards(backend) == 2


@each_dtype
def test_parameters_for_each_sample_or_shared_or_absent(backend, dtype):
    others = zip(*map(itertools.cycle, (CASES[:5], LAYOUTS, [dtype, torch.float32, dtype])))
    for kinds in itertools.product(["rows", "shared", "absent"], repeat=2):
        case, layout, parameters = next(others)
        data = drawn(backend, case, dtype, layout, parameters=parameters)
        names = dict(zip(("weight", "bias"), kinds))
        vars(data).update({name: None for name, kind in names.items() if kind == "absent"})
        with_rows(data, [name for name, kind in names.items() if kind == "rows"])
        check(data, activation="silu", variant=FORCED[kinds[0] == kinds[1]])


def test_rows_that_are_chunks_of_one_tensor(main_backend):
    """As in diffusion models' `norm(h) * (1 + scale) + shift`."""
    data = drawn(main_backend, ((3, 6, 5, 5), 2))
    data.weight, data.bias = torch.randn(12, 3, device=main_backend.device).T.chunk(2, 1)
    check_variants(main_backend, data)


@each_layout
@pytest.mark.parametrize("use_input_stats", [True, False])
def test_instance_norm_with_rows(main_backend, layout, use_input_stats):
    data = with_rows(drawn(main_backend, ((3, 6, 5, 5), None), layout=layout))
    results = []
    for dtype in (torch.float32, torch.float64):
        given = (t.to(dtype, copy=True) for t in (data.x, data.weight, data.bias))
        x, weight, bias = leaves = [t.requires_grad_() for t in given]
        buffers = [t.to(dtype, copy=True) for t in (data.running_mean, data.running_var)]
        if dtype is torch.float32:
            y = bnkernels.instance_norm(x, *buffers, weight, bias, use_input_stats)
        else:
            y = torch.nn.functional.instance_norm(x, *buffers, None, None, use_input_stats)
            y = y * weight[..., None, None] + bias[..., None, None]
        grads = torch.autograd.grad(y, leaves, data.grad.to(dtype).contiguous())
        results.append([y, *buffers, *grads])
    for got, want in zip(*results):
        assert_within(got, want)


@each_layout
def test_results_repeat_to_the_bit(backend, layout):
    data = drawn(backend, ((2, 90, 12, 12), 3), layout=layout)
    for variant in FORCED:
        first = ours(data, variant=variant)
        if backend.emulator:
            backend.emulator.reverse = not backend.emulator.reverse
        torch.testing.assert_close(ours(data, variant=variant), first, rtol=0, atol=0)


@pytest.mark.parametrize("card", CARDS)
@each_layout
def test_at_most_one_more_launch_than_instance_norm(card, layout):
    for shape, variant in itertools.product([(1, 8, 16, 16), (40, 8, 4, 4)], FORCED):
        counts = []
        for groups in (8, 2):  # the first is an instance norm
            with using(card, multiprocessors=4) as backend:
                data, launches = (
                    drawn(backend, (shape, groups), layout=layout),
                    backend.emulator.launches,
                )
                leaves = data.x.requires_grad_(), data.weight.requires_grad_()
                y = bnkernels.group_norm(leaves[0], groups, leaves[1], variant=variant)
                forward = len(launches)
                y.backward(data.grad)
                counts.append((forward, len(launches) - forward))
        assert all(0 < own <= theirs + 1 for theirs, own in zip(*counts))


@pytest.mark.parametrize("card", KNOWN_CARDS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=name_of)
def test_a_batch_of_one_fills_the_card(request, card, layout):
    """Under 4 MB, gathering the partial sums may limit the blocks, as in any other norm."""
    if (card, layout) == ("gfx942", torch.channels_last):
        why = "at 64×64, the limit on gathering leaves it 104 to 208 blocks for 304 multiprocessors"
        request.applymarker(pytest.mark.xfail(reason=why, strict=True))
    for channels, size in ((128, 512), (256, 256), (512, 128), (512, 64), (320, 64), (960, 64)):
        shape, least = (1, channels, size, size), 0.7 * KNOWN_CARDS[card].multiprocessors
        plan = bnkernels.explain(shape, torch.float16, card, layout, num_groups=32)
        if 2 * math.prod(shape) < 4_000_000:
            instance = bnkernels.explain(shape, torch.float16, card, layout, ghost_size=1)
            least = min(least, instance.concurrent_tiles * instance.splits)
        assert plan.concurrent_tiles * plan.splits >= least, shape
