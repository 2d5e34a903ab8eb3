"""The package's racer, with its results as the benchmarks record them."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from bnkernels._measuring import racing
from bnkernels._measuring.racing import Step

__all__ = ["Step", "Time", "race", "speed_up"]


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


def speed_up(peer: Time, ours: Time) -> tuple[float, float, float]:
    """The quartiles of the peer's time over ours, round by round."""
    ratios = racing.ratios(peer.samples, ours.samples)
    low, median, high = (round(q, 3) for q in statistics.quantiles(ratios, method="inclusive"))
    return low, median, high
