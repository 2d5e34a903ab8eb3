"""Shapes of about one size share a plan, so that a new size in each step costs nothing."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bnkernels
from backends import plans_changed
from bnkernels._dispatch import CARDS, INSTRUCTION_SETS, Cpu, choose, problem_of
from bnkernels._dispatch.cpu import plan_cpu
from bnkernels._dispatch.gpu import plan_gpu
from bnkernels._dispatch.similar import similar_to
from oracle import check, draw, padded

sizes = st.integers(1, 20) | st.integers(1, 600) | st.integers(1, 20_000)


@settings(max_examples=500)
@given(
    st.tuples(sizes, st.integers(1, 300), sizes),
    st.sampled_from([2, 4, 8]),
    st.booleans(),
    st.sampled_from([*CARDS.values(), *(Cpu(n, i) for n in (2, 16) for i in INSTRUCTION_SETS)]),
    st.randoms(use_true_random=False),
)
def test_all_in_a_group_agree_on_it_and_keep_their_pattern(shape, itemsize, last, device, rng):
    problem = problem_of(shape, itemsize, last)
    similar = similar_to(problem, device)
    assert problem.outer in similar.outers and problem.plane in similar.planes
    outer, plane = rng.choice(similar.outers), rng.choice(similar.planes)
    other = problem._replace(values=outer * plane, plane=plane)
    assert similar_to(other, device) == similar
    shared = choose(other, device)
    own = (plan_cpu if isinstance(device, Cpu) else plan_gpu)(other, device, "auto")
    assert (shared.pattern, shared.merged_rows) == (own.pattern, own.merged_rows)


@pytest.mark.parametrize("has_mask", [False, True])
def test_new_row_counts_seldom_reach_the_dispatcher(cpu, has_mask):
    layer, asked = bnkernels.BatchNorm1d(64), []
    with plans_changed(lambda problem, *_: asked.append(problem) or {}):
        for rows in range(2000, 2300):
            options = {"mask": torch.rand(rows) < 0.75} if has_mask else {}
            layer(torch.randn(rows, 64), **options).sum().backward()
    assert len(cpu.calls) == 600 and 0 < len(asked) < 60


def test_a_shared_plan_is_right_for_each_size(main_backend):
    rng = random.Random(0)
    for _ in range(6):
        size, channels = rng.randrange(128, 700), rng.choice([1, 3, 16])
        for step in (0, 2, 8):
            for shape in ((size + step, channels), (3, channels, size + step)):
                data = draw(shape, device=main_backend.device)
                check(padded(data) if step == 2 else data, activation="relu")
