import itertools
import math
import random
import re
import statistics
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bnkernels import explain
from bnkernels._dispatch import (
    CARDS,
    INSTRUCTION_SETS,
    VARIANTS,
    Cpu,
    Problem,
    choose,
    problem_of,
)
from bnkernels._dispatch.cpu import PIECE
from bnkernels._dispatch.gpu import plan_gpu
from bnkernels._dispatch.gpu.splitting import _most_splits
from bnkernels._dispatch.gpu.tiling import choose_tiling
from bnkernels._dispatch.plan import size_in_words
from cases import FAMILIES
from problems import any_problem, measured

SUITE = [shape for family in FAMILIES.values() for shape in family]
CPUS = [Cpu(threads, name) for threads in (1, 2, 16, 128) for name in INSTRUCTION_SETS]
devices = st.sampled_from([*CARDS.values(), *CPUS])
sizes = st.integers(1, 20) | st.integers(1, 300)
problems = st.builds(
    problem_of,
    st.tuples(sizes | st.integers(1, 10**6), st.integers(1, 4096), sizes, sizes),
    st.sampled_from([2, 4, 8]),
    st.booleans(),
    st.none() | sizes,
)


@pytest.mark.parametrize("device", ["cpu", *CARDS])
@pytest.mark.parametrize("channels", [1, 3, 64, 258])
def test_channels_last_plans_do_not_depend_on_the_batch_size(device, channels):
    shapes = [(n, channels, 3072 // n, 4) for n in (1, 16, 768, 1024, 3072)] + [
        (12288, channels, 1, 1)
    ]
    assert (
        len({explain(shape, torch.float16, device, torch.channels_last) for shape in shapes}) == 1
    )


@pytest.mark.parametrize("device", [CARDS["sm_90"], CARDS["gfx942"], Cpu(2, "avx2")])
def test_values_and_plane_each_change_the_variant_alone(device):
    def variant(values, plane):
        return choose(Problem(values, plane, 256, 4), device).variant

    assert (variant(64, 1), variant(4096, 1)) == ("channel_parallel", "spatial_reduction")
    assert (variant(4096, 64), variant(4096, 1)) == ("channel_parallel", "spatial_reduction")


@pytest.mark.parametrize("device", ["cpu", "sm_90", "gfx942"])
def test_segments_are_planned_by_their_values_and_their_number(threads, device):
    threads(4)

    def plan(batch, side, size):
        shape = batch, 32, side, side
        return explain(shape, torch.float16, device, torch.channels_last, ghost_size=size)

    assert plan(8, 64, 1) == plan(32, 32, 4) == plan(2048, 4, 256)
    assert plan(2, 64, 1).variant == "spatial_reduction"
    assert plan(1024, 64, 1).variant == "channel_parallel" or device == "gfx942"
    assert plan(7, 64, 4) == plan(7, 64, None)


def test_sm_90_gets_every_plan_that_was_measured():
    names = "pattern tile_channels threads splits concurrent_tiles stages prefetch_depth"
    assert len(measured()) == 658
    for problem, row in measured():
        plan = plan_gpu(problem, CARDS["sm_90"], "auto")
        assert [str(getattr(plan, name)) for name in names.split()] == [
            row[n] for n in names.split()
        ]
        assert (plan.cooperative, plan.clustered) == (
            row["cooperative"] == "1",
            row["clustered"] == "1",
        )


def test_the_variant_costs_at_most_3_percent_on_the_h100s_timings():
    regrets = []
    for problem, row in measured():
        times = {variant: row[f"best_{variant}_us"] for variant in VARIANTS[1:]}
        chosen = times[choose(problem, CARDS["sm_90"]).variant]
        assert chosen, "chose a variant that was too hopeless to time"
        if all(times.values()):
            regrets.append(float(chosen) / min(map(float, times.values())))
    assert len(regrets) > 400 and statistics.mean(regrets) <= 1.03


@pytest.mark.parametrize("name", CARDS)
def test_a_gpu_plans_reason_is_true(name):
    generator, card, seen = random.Random(0), CARDS[name], set()
    for problem in (any_problem(generator) for _ in range(2000)):
        assert plan_gpu(problem, card, generator.choice(VARIANTS[1:])).reason == "it was asked for"
        plan, tiling = plan_gpu(problem, card, "auto"), choose_tiling(problem, card)
        tiles, shared = problem.segments * plan.tiles, card.shared_per_multiprocessor
        start, _, reason = plan.reason.partition(", ")
        assert start == f"N·H·W makes a tile {size_in_words(tiling.nbytes)}"
        numbers = [float(number) for number in re.findall(r"[\d.]+", reason)]
        seen.add(words := re.sub(r"[\d.]+", "#", reason))
        if "nothing is summed" in words:
            assert problem.only_writes and not (plan.cooperative or plan.clustered)
        elif "too little to share" in words:
            assert plan.splits == 1 and tiling.nbytes <= 64 << 10
        elif "keep the card busy" in words:
            assert plan.splits == 1 and tiling.nbytes <= numbers[0] * shared
            assert tiles == numbers[1] >= 0.7 * card.multiprocessors
        elif "keep more of it on chip" in words:
            assert plan.splits > 1 and (plan.clustered or plan.cooperative), plan
        elif "too many partial sums" in words:
            assert plan.splits == 1 and _most_splits(tiling, card) < 2
        else:
            assert words == "and the call has # for a card that runs # blocks at once"
            assert tiles == numbers[0] and (plan.splits > 1) == (2 * tiles <= numbers[1]), plan
    assert len(seen) >= 4


@settings(max_examples=500)
@given(problems, devices, st.sampled_from(VARIANTS))
def test_any_plan_obeys_and_stays_within_its_memory(problem, device, variant):
    backward = choose(problem._replace(piecewise_linear=True), device, variant)
    forward = choose(problem._replace(piecewise_linear=True, backward=False, residual=True), device)
    assert variant in ("auto", backward.variant)
    on_cpu = problem.channels * 8
    of_member = (
        on_cpu
        if isinstance(device, Cpu)
        else backward.tiles * backward.tile_channels * problem.real_size
    )
    partial = (backward.splits > 1) * backward.splits * 3 * of_member * problem.segments
    is_least = problem.segments > 1 and backward.splits == 2  # which only asking for it gives
    assert partial <= max(10**6, problem.nbytes / 100) or (is_least and variant != "auto")
    assert (forward.pattern, forward.merged_rows) == (backward.pattern, backward.merged_rows)


def _suite_plans(card):
    for shape, itemsize, last, backward, relu, residual, variant in itertools.product(
        SUITE, (2, 4, 8), *[(False, True)] * 4, VARIANTS
    ):
        problem = problem_of(shape, itemsize, last)
        problem = problem._replace(backward=backward, piecewise_linear=relu, residual=residual)
        yield problem, choose(problem, card, variant)


def _gathered_share(problem, plan):
    """Of the call's bytes, that gathering partial sums from global memory reads."""
    read = plan.splits**2 * problem.channels * (4 if problem.backward else 2) * problem.real_size
    return 0 if plan.clustered else read / max(problem.nbytes * (problem.inputs + 1), 4e6)


def _most_gathered(card):
    return 0.5 if card.async_copies else 0.125


@pytest.mark.parametrize("cooperative", [True, False])
@pytest.mark.parametrize("name", CARDS)
def test_gathering_partial_sums_stays_within_its_share_of_the_work(name, cooperative):
    card = CARDS[name]._replace(cooperative=CARDS[name].cooperative and cooperative)
    shares = [_gathered_share(*each) for each in _suite_plans(card) if each[1].splits > 2]
    assert 0 < max(shares) <= _most_gathered(card)


def _calls_that_should_fill_a_card():
    """The suite from 4 MB, and in eval also ResNet-50's layers at small batches, from 1.5 MB."""
    small = [(n, *shape[1:]) for shape in FAMILIES["resnet50"] for n in (1, 2, 8)]
    for shape, itemsize, last, backward, relu, residual, only_writes in itertools.product(
        {*SUITE, *small}, (2, 4, 8), *[(False, True)] * 5
    ):
        problem = problem_of(shape, itemsize, last)
        if problem.nbytes >= (1.5e6 if only_writes else 4e6):
            yield problem._replace(
                backward=backward, piecewise_linear=relu, residual=residual, only_writes=only_writes
            )


@pytest.mark.parametrize("name", CARDS)
def test_plans_fill_the_card_unless_more_splits_would_idle_or_gather_too_much(name):
    for cooperative in {CARDS[name].cooperative, False}:
        card = CARDS[name]._replace(cooperative=cooperative)
        for problem in _calls_that_should_fill_a_card():
            plan = plan_gpu(problem, card, "auto")
            if min(plan.concurrent_tiles, plan.tiles) * plan.splits < 0.7 * card.multiprocessors:
                share = _gathered_share(problem, replace(plan, splits=plan.splits + 1))
                tiling = choose_tiling(problem, card)
                has_a_step_each = tiling.slots >= 128 * tiling.unroll * (plan.splits + 1)
                gathers_much = not problem.only_writes and share > _most_gathered(card)
                is_small = not problem.only_writes and tiling.nbytes <= 48 << 10
                assert gathers_much or is_small or not has_a_step_each, (problem, plan)


@pytest.mark.parametrize("name", [name for name in CARDS if name.startswith("gfx")])
def test_no_plan_for_an_amd_card_is_cooperative(name):
    assert not any(plan.cooperative for _, plan in _suite_plans(CARDS[name]))


def test_a_block_gets_whole_granules_of_shared_memory():
    problem = problem_of((32, 64, 56, 56), 2, False)
    fine, coarse = (CARDS["gfx942"]._replace(shared_granule=size) for size in (1, 24 << 10))
    assert choose(problem, fine).blocks_per_multiprocessor == 3
    assert choose(problem, coarse).blocks_per_multiprocessor == 2


def test_a_tensor_beyond_32_bit_indices_gets_the_64_bit_kernel():
    assert not explain((1024, 64, 256, 256), torch.float16, "sm_90").narrow
    assert explain((4096, 64, 256, 256), torch.float16, "sm_90").narrow


def _loads(problem, plan):
    """Each worker's elements, as the native code shares them out."""
    rows = (
        problem.outer * math.ceil(problem.plane / PIECE)
        if plan.pattern == "planes"
        else problem.outer // plan.merged_rows
    )
    work = [
        min(plan.tile_channels, problem.channels - tile * plan.tile_channels)
        * (rows * (rank + 1) // plan.splits - rows * rank // plan.splits)
        for rank in range(plan.splits)
        for tile in range(plan.tiles)
    ]
    cuts = [len(work) * worker // plan.workers for worker in range(plan.workers + 1)]
    return [sum(work[begin:end]) for begin, end in itertools.pairwise(cuts)]


@pytest.mark.parametrize("threads", [1, 2, 16, 128])
@pytest.mark.parametrize("channels_last", [False, True])
def test_cpu_work_is_balanced(threads, channels_last):
    for shape in SUITE:
        problem = problem_of(shape, 4, channels_last)
        loads = _loads(problem, choose(problem, Cpu(threads, "avx2")))
        useful = max(1, min(threads, math.prod(shape) // 2**14))
        assert max(loads) <= 1.25 * sum(loads) / useful, shape


@pytest.mark.parametrize("shape", [(256, 320, 1, 1), (4, 768, 7, 7), (1, 1024, 14, 14)])
@pytest.mark.parametrize("only_writes", [False, True])
def test_cpu_threads_share_no_short_row(shape, only_writes):
    problem = problem_of(shape, 4, True)._replace(only_writes=only_writes)
    plan = choose(problem, Cpu(2, "avx2"))
    assert (plan.workers, plan.tiles) == (2, 1)


def test_explain_prints_its_choice_and_reason():
    plan = explain((8, 3, 1024, 1024), torch.float16, "sm_90")
    assert str(plan).startswith(f"spatial_reduction: {plan.reason}\n") and "N·H·W" in plan.reason


@pytest.mark.parametrize(
    ("arguments", "exception", "message"),
    [
        ({"shape": (8,)}, ValueError, r"shape.*\(8,\)"),
        ({"shape": (0, 3)}, ValueError, "positive"),
        ({"shape": (2.5, 3)}, TypeError, "integer"),
        ({"dtype": torch.int8}, NotImplementedError, "int8"),
        ({"device": "sm_1"}, ValueError, "sm_90.*sm_1"),
        ({"device": "cuda:99"}, RuntimeError, "not present"),
        ({"device": "meta"}, RuntimeError, "no kernels"),
        ({"memory_format": torch.channels_last_3d}, RuntimeError, "memory_format"),
    ],
)
def test_explain_refuses_bad_arguments(arguments, exception, message):
    with pytest.raises(exception, match=message):
        explain(**{"shape": (2, 3, 4, 4), **arguments})
