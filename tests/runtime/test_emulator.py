from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bnkernels
from backends import plans_changed, using
from bnkernels._dispatch import CARDS
from bnkernels._runtime import native, settings
from emulator import Emulator, emulated, load
from oracle import check, draw


@pytest.mark.parametrize(
    ("kernel", "in_a_cluster", "early", "message"),
    [
        (0, False, False, b"deadlock: threads"),
        (1, False, False, b"deadlock: threads"),
        (2, False, False, b"deadlock: blocks"),
        (3, False, False, b"misaligned"),
        (4, False, False, b"missed arrival"),
        (5, True, False, b"missed arrival"),
        (6, True, False, b"a block ends while its cluster"),
        (7, False, True, b"without its wait for the earlier launch"),
        (8, False, True, b"used before the wait for the earlier launch"),
    ],
)
def test_a_faulty_kernel_fails_and_does_not_hang(kernel, in_a_cluster, early, message):
    assert message in load("sm_90").run_faulty(kernel, in_a_cluster, early)
    with emulated("sm_90"):
        check(draw((4, 3, 8, 8)))


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_calls_follow_the_cards_plan_on_the_given_stream(card):
    shape, is_hopper = (32, 3, 32, 32), card == "sm_90"
    with emulated(card) as gpu:
        assert native.backends[torch.device("cpu")].describe() == CARDS[card]
        check(draw(shape))
    plan, launch = bnkernels.explain(shape, device=card), gpu.launches[-1]
    assert plan.variant == "spatial_reduction" and plan.clustered == launch.early == is_hopper
    assert launch.cluster == (plan.splits if is_hopper else 1)
    assert (launch.blocks, launch.threads) == (plan.concurrent_tiles * plan.splits, plan.threads)
    assert launch.stream == Emulator.STREAM
    check(draw(shape))
    assert len(gpu.launches) == (2 if is_hopper else 4)


@pytest.mark.slow
def test_code_for_sm_80_on_a_newer_card_neither_starts_early_nor_asks_for_clusters():
    cluster = {"splits": 4, "clustered": True, "cooperative": False}  # as in a plans file
    with using("sm_80", **CARDS["sm_90"]._asdict()) as backend:
        assert backend.native.describe() == CARDS["sm_90"]._replace(largest_cluster=1)
        for fields in ({}, cluster):
            with plans_changed(lambda *_, f=fields: f):
                check(draw((32, 3, 32, 32), by_sample=True), ghost_size=16)
    assert {(launch.early, launch.cluster) for launch in backend.emulator.launches} == {(0, 1)}


@pytest.mark.slow
def test_hip_takes_two_launches_whatever_it_is_told(monkeypatch):
    monkeypatch.setattr(settings, "COOPERATIVE", "1")
    with using("gfx942", cooperative=True) as backend:  # as real AMD cards say of themselves
        assert not backend.native.describe().cooperative
        with plans_changed(lambda *_: {"cooperative": True}):
            check(draw((32, 3, 32, 32)))
    assert [launch.cooperative for launch in backend.emulator.launches] == [0] * 4


@pytest.mark.parametrize("name", ["gfx90a", "gfx1100", "sm_75", "sm_80", "sm_120"])
def test_a_card_describes_itself_as_the_table_does(name):
    with emulated("gfx942" if name.startswith("gfx") else "sm_90", **CARDS[name]._asdict()):
        assert native.backends[torch.device("cpu")].describe() == CARDS[name]


def _in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_call_on_another_device_creates_no_context_on_device_0():
    library = load("sm_90")
    with emulated("sm_90"), emulated("sm_90", multiprocessors=3):  # so that it is not the first
        index = native.backends[torch.device("cpu")].index
        library.forget_contexts()
        left = _in_a_new_thread(lambda: (check(draw((4, 3, 8, 8))), library.selected_device())[1])
    assert left == -1 and library.has_context(index) and not library.has_context(0)


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_a_call_leaves_the_threads_device_selected(card):
    library = load(card)
    with emulated(card, multiprocessors=5):
        other = native.backends[torch.device("cpu")].index

    def call():
        library.select_device(other)
        with emulated(card, multiprocessors=3):
            check(draw((4, 3, 8, 8)))
        return library.selected_device()

    assert _in_a_new_thread(call) == other


@pytest.mark.parametrize("cause", ["setting", "card", "several processes"])
def test_two_plain_launches_where_a_cooperative_one_is_unsafe(cause, monkeypatch):
    if cause == "setting":
        monkeypatch.setattr(settings, "COOPERATIVE", "0")
    if cause == "several processes":
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with using("sm_90", cooperative=cause != "card", largest_cluster=1) as backend:
        check(draw((32, 3, 32, 32)))
    assert [launch.cooperative for launch in backend.emulator.launches] == [0] * 4
