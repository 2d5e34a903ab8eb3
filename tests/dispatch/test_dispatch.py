import csv
import itertools
import math
import statistics
from dataclasses import replace
from pathlib import Path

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
    gpu,
    problem_of,
)
from bnkernels._dispatch.cpu import PIECE
from cases import FAMILIES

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


def test_the_variant_costs_at_most_3_percent_on_the_prototypes_h200_timings():
    regrets = []
    with Path(__file__).with_name("h200-variants.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            times = {
                "channel_parallel": row["channel_parallel"],
                "spatial_reduction": row["spatial_one_launch"],
            }
            problem = problem_of([int(row[axis]) for axis in "NCHW"], 2, row["layout"] == "nhwc")
            plan = choose(problem._replace(backward=row["direction"] == "bwd"), CARDS["sm_90"])
            assert times[plan.variant], "chose a variant that was too hopeless to time"
            if all(times.values()):
                regrets.append(float(times[plan.variant]) / min(map(float, times.values())))
    assert len(regrets) == 118
    assert statistics.mean(regrets) <= 1.03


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


def _suite_plans(card, choose=choose):
    for shape, itemsize, last, backward, relu, residual, variant in itertools.product(
        SUITE, (2, 4, 8), *[(False, True)] * 4, VARIANTS
    ):
        problem = problem_of(shape, itemsize, last)
        problem = problem._replace(backward=backward, piecewise_linear=relu, residual=residual)
        yield problem, choose(problem, card, variant)


def _gathering(problem, plan, card):
    """The share of the call's bytes that gathering partial sums reads, and its round trips."""
    read = plan.splits**2 * problem.channels * problem.sums * problem.real_size
    lanes = card.lanes
    while lanes * plan.tile_channels > plan.threads:
        lanes //= 2
    trips = len(range(0, plan.splits, lanes * (32 // problem.real_size)))
    return read / (problem.nbytes * (problem.inputs + 1)), trips


@pytest.mark.parametrize("cooperative", [True, False])
@pytest.mark.parametrize("name", CARDS)
def test_gathering_partial_sums_costs_little_beside_the_work(name, cooperative):
    card = CARDS[name]._replace(cooperative=CARDS[name].cooperative and cooperative)
    shares, trips = zip(
        *(
            _gathering(problem, plan, card)
            for problem, plan in _suite_plans(card)
            if plan.splits > 1 and problem.nbytes >= 4e6
        )
    )
    assert max(shares) <= 0.1 and max(trips) <= 5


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
def test_plans_fill_the_card_unless_more_splits_would_gather_too_much(name):
    for cooperative in {CARDS[name].cooperative, False}:
        card = CARDS[name]._replace(cooperative=cooperative)
        for problem in _calls_that_should_fill_a_card():
            plan = choose(problem, card)
            if min(plan.concurrent_tiles, plan.tiles) * plan.splits < 0.7 * card.multiprocessors:
                share, trips = _gathering(problem, replace(plan, splits=plan.splits + 1), card)
                assert not problem.only_writes and (share > 0.1 or trips > 5), (problem, plan)


def test_the_limit_on_splits_changes_no_sm_90_plan_that_it_need_not(monkeypatch):
    card = CARDS["sm_90"]
    plans = list(_suite_plans(card))
    monkeypatch.setattr(gpu, "_most_splits", lambda *_: 10**9)
    for (problem, plan), (_, unlimited) in zip(plans, _suite_plans(card, choose.__wrapped__)):
        share, trips = _gathering(problem, unlimited, card)
        assert plan == unlimited or share > 0.1 or trips > 5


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
