"""The ways in which a GPU's blocks wait for each other, and for the launch before."""

import itertools

import pytest
import torch

import bnkernels
from backends import CARDS, REAL, plans_changed, using
from oracle import LAYOUTS, check, draw

# Few tiles run at once, so that each block takes several, in rounds.
ROUNDS = {"threads": 128, "splits": 3, "concurrent_tiles": 2, "stages": 2, "prefetch_depth": 2}
WAYS = {
    "cluster": {"clustered": True, "cooperative": False},
    "cooperative": {"clustered": False, "cooperative": True},
    "two launches": {"clustered": False, "cooperative": False},
}


def _run(backend, data, way, **options):
    with plans_changed(lambda *_: ROUNDS | WAYS[way]):
        return check(data, **options)


def _assert_same_bits(results):
    assert all(torch.equal(each[name], results[0][name]) for each in results for name in each)


@pytest.mark.parametrize("name", [*CARDS, *REAL])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_every_way_of_waiting_gives_the_same_bits(name, layout, kind):
    """A race shows in one order of the threads or the other."""
    results, groups = [], 14 if kind == "group" else None
    with using(name) as backend:
        shape = (2, 56, 13, 13) if groups else (24, 56, 6, 6)
        data = draw(
            shape, layout=layout, device=backend.device, by_sample=bool(groups), num_groups=groups
        )
        for way, reverse in itertools.product(WAYS, (False, True)):
            if emulator := backend.emulator:
                emulator.reverse, emulator.launches[:] = reverse, []
            results.append(_run(backend, data, way, activation="relu"))
            if name == "sm_90":
                main = [
                    (each.cluster, each.cooperative)
                    for each in emulator.launches
                    if each.shared_bytes
                ]
                wanted = {
                    "cluster": [(3, 0)],
                    "cooperative": [(1, 1)],
                    "two launches": [(1, 0)] * 2,
                }
                assert main == wanted[way] * 2
    _assert_same_bits(results)


@pytest.mark.parametrize(
    ("way", "card"),
    [("cluster", {"largest_cluster": 2}), ("cooperative", {"refuse_cooperative": True})],
)
def test_two_launches_do_what_the_card_refuses(way, card):
    data, results = draw((24, 21, 13, 13)), []
    for changes in ({}, card):
        with using("sm_90", **changes) as backend:
            results.append(_run(backend, data, way))
    assert [(each.cluster, each.cooperative) for each in backend.emulator.launches] == [(1, 0)] * 4
    _assert_same_bits(results)


def test_every_launch_that_may_start_early_does():
    """The emulator fails any of them that touches memory too soon."""
    layer = bnkernels.InstanceNorm2d(3, affine=True, track_running_stats=True)
    with using("sm_90") as backend, plans_changed(lambda *_: ROUNDS | WAYS["two launches"]):
        layer(torch.randn(4, 3, 32, 32, requires_grad=True)).square().sum().backward()
    # In each direction: the sums, the writing, and the sum over the segments.
    assert [launch.early for launch in backend.emulator.launches] == [1] * 6


@pytest.mark.parametrize("name", [*CARDS, *REAL])
def test_a_tile_of_planes_that_cuts_very_many_groups(name):
    fields = {"tile_channels": 63, "threads": 128, "stages": 1, "prefetch_depth": 1, "splits": 1}
    with using(name) as backend, plans_changed(lambda *_: fields | WAYS["cooperative"]):
        check(draw((2, 126, 4, 4), device=backend.device, by_sample=True, num_groups=63))
