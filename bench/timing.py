"""The package's racer, with its results as the benchmarks record them."""

import resource
import statistics
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from bnkernels._measuring import racing
from bnkernels._measuring.racing import Step

__all__ = ["Step", "Time", "quartiles", "race", "settle_heap", "speed_up"]


class Time(NamedTuple):
    median: float  # microseconds per step
    spread: float  # interquartile range over the median
    samples: list[float]  # one from each round


def race(
    steps: Mapping[str, Step], device: torch.device, seconds: float, rounds: int = 7, **options: Any
) -> dict[str, Time]:
    times = {}
    for name, samples in racing.race(steps, device, rounds, seconds, **options).items():
        microseconds = [1e6 * sample for sample in samples]
        median, spread = racing.median_and_spread(microseconds)
        times[name] = Time(round(median, 1), round(spread / median, 2), microseconds)
    return times


def settle_heap(steps: Collection[Step], quiet_rounds: int = 3, most_rounds: int = 30) -> None:
    """Runs the steps until they cause no page faults. For an aligned block, glibc looks for a hole
    that is a little larger than a freed one, so the heap grows by a tensor in each early step."""
    faults: list[int] = []
    while len(faults) < most_rounds and faults.count(max(faults, default=0)) <= quiet_rounds:
        for step in steps:
            step(0)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)


def quartiles(values: list[float]) -> tuple[float, float, float]:
    low, median, high = (round(q, 3) for q in statistics.quantiles(values, method="inclusive"))
    return low, median, high


def speed_up(peer: Time, ours: Time) -> tuple[float, float, float]:
    """The quartiles of the peer's time over ours, round by round."""
    return quartiles(racing.ratios(peer.samples, ours.samples))
