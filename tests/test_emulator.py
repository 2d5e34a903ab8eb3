import pytest
import torch

import bnkernels
from backends import using
from bnkernels import _native, _settings
from bnkernels._dispatch import CARDS
from emulator import Emulator, emulated, load
from oracle import check, draw


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (0, b"deadlock: threads"),
        (1, b"deadlock: threads"),
        (2, b"deadlock: blocks"),
        (3, b"misaligned"),
    ],
)
def test_a_faulty_kernel_fails_and_does_not_hang(kernel, message):
    assert message in load("sm_90").run_faulty(kernel)
    with emulated("sm_90"):
        check(draw((4, 3, 8, 8)))


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_calls_follow_the_cards_plan_on_the_given_stream(card):
    shape = (32, 3, 32, 32)
    with emulated(card) as gpu:
        assert _native.backends[torch.device("cpu")].describe() == CARDS[card]
        check(draw(shape))
    plan, launch = bnkernels.explain(shape, device=card), gpu.launches[-1]
    assert plan.variant == "spatial_reduction" and launch.cooperative
    assert (launch.blocks, launch.threads) == (plan.teams * plan.team, plan.threads)
    assert launch.stream == Emulator.STREAM
    check(draw(shape))
    assert len(gpu.launches) == 2


@pytest.mark.parametrize("cause", ["setting", "card", "several processes"])
def test_two_plain_launches_where_a_cooperative_one_is_unsafe(cause, monkeypatch):
    if cause == "setting":
        monkeypatch.setattr(_settings, "COOPERATIVE", "0")
    if cause == "several processes":
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with using("sm_90", cooperative=cause != "card") as backend:
        check(draw((32, 3, 32, 32)))
    assert [launch.cooperative for launch in backend.emulator.launches] == [0] * 4
