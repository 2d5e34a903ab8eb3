"""Chooses a variant and a launch plan, for speed only: every plan gives a right result.

Pure Python that imports neither torch nor a native module, so it is tested without a device.
"""

import functools
import math
from collections.abc import Sequence

from .cpu import CpuPlan, plan_cpu
from .devices import CARDS, INSTRUCTION_SETS, Cpu, Gpu
from .gpu import GpuPlan, plan_gpu
from .plan import VARIANTS, Plan, Problem

__all__ = [
    "CARDS",
    "INSTRUCTION_SETS",
    "VARIANTS",
    "Cpu",
    "CpuPlan",
    "Gpu",
    "GpuPlan",
    "Plan",
    "Problem",
    "choose",
    "problem_of",
]


def problem_of(shape: Sequence[int], itemsize: int, channels_last: bool) -> Problem:
    """The batch size ends here, multiplied into N·H·W."""
    channels, plane = shape[1], math.prod(shape[2:])
    values = shape[0] * plane
    # A single channel is one long plane in either layout.
    adjacent = values if channels == 1 else 1 if channels_last else plane
    return Problem(values, adjacent, channels, itemsize)


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, device: Cpu | Gpu, variant: str = "auto") -> CpuPlan | GpuPlan:
    if isinstance(device, Cpu):
        return plan_cpu(problem, device, variant)
    return plan_gpu(problem, device, variant)
