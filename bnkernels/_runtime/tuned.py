"""The plans that `tune` or `load_plans` have put in place of the dispatcher's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _dispatch
from .._dispatch import Cpu, CpuPlan, Gpu, GpuPlan, Problem
from .._dispatch.plan import AUTO, ceil_div, variant_of
from .._dispatch.similar import Similar, alone, similar_to


class Tuned(NamedTuple):
    settings: dict[str, Any]
    speed_up: float  # over the dispatcher's plan, when it was tuned


# By device, and then by problem.
plans: dict[str, dict[Problem, Tuned]] = {}


def identity_of(name: str, device: Cpu | Gpu) -> str:
    """What tuned plans are filed under. Devices with the same identity share them."""
    if isinstance(device, Cpu):
        return f"{name} ({device.instruction_set}, threads: {device.threads})"
    return f"{name} ({device.multiprocessors} multiprocessors)"


def plan_from(tuned: Tuned, problem: Problem, device: Cpu | Gpu) -> CpuPlan | GpuPlan:
    plan = replace(_dispatch.choose(problem, device, AUTO), **tuned.settings)
    if isinstance(plan, GpuPlan) and isinstance(device, Gpu):  # the process may now have peers
        plan = replace(plan, cooperative=plan.cooperative and device.cooperative)
    return replace(
        plan,
        variant=variant_of(plan.splits),
        reason=f"it was tuned here, and was {tuned.speed_up:.2f}× as fast as the dispatcher's plan",
        tiles=ceil_div(problem.channels, max(1, plan.tile_channels)),
    )


def sharing_a_plan(
    identity: Callable[[], str], describe: Callable[[], Cpu | Gpu], problem: Problem
) -> Similar:
    """The shapes for which `choose` gives this problem's plan. A tuned plan is for one alone."""
    similar = similar_to(problem, describe())
    for other in plans.get(identity(), {}) if plans else ():
        is_among = other.outer in similar.outers and other.plane in similar.planes
        if is_among and similar.first(other) == similar.first(problem):
            return alone(problem)
    return similar


def choose(
    identity: Callable[[], str], describe: Callable[[], Cpu | Gpu], problem: Problem, variant: str
) -> CpuPlan | GpuPlan:
    """The tuned plan if there is one and no variant is forced, and otherwise the dispatcher's."""
    if plans and variant == AUTO and (tuned := plans.get(identity(), {}).get(problem)):
        return plan_from(tuned, problem, describe())
    return _dispatch.choose(problem, describe(), variant)
