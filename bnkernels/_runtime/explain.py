"""`explain`: the dispatcher's choice, without running anything."""

import dataclasses
import math
import operator
from collections.abc import Sequence

import torch

from .._arguments import check_dtype, check_ghost_size, check_num_groups
from .._dispatch import CARDS, Plan, choose, problem_of, small_planes
from . import tuned
from .native import Backend, backends

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def _backend_named(name: str | torch.device) -> Backend:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"device must be a torch device or one of {', '.join(CARDS)}, but got {name!r}"
        ) from None
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise RuntimeError(f"device {device} is not present; name a card, such as 'sm_90'")
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
    backend = backends[device]
    if isinstance(backend, str):
        raise RuntimeError(f"PyTorch computes the norms on device {device}: {backend}")
    return backend


def explain(
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    memory_format: torch.memory_format = torch.contiguous_format,
    *,
    ghost_size: int | None = None,
    num_groups: int | None = None,
) -> Plan:
    """The plan for the backward of such an input: see its `variant` and `reason`, or print it.

    The reason says so if the plan was tuned.

    Args:
        shape: The input's, from (N, C) up.
        dtype: The input's.
        device: A torch device, or a card that need not be here, such as "sm_90" or "gfx942".
        memory_format: The input's layout.
        ghost_size: The layer's. With 1, this is the plan of an instance norm.
        num_groups: For the plan of a group norm with no activation. Its variant is "pytorch" if
            its planes are so small that PyTorch computes it.
    """
    shape = tuple(map(operator.index, shape))
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"shape must have at least 2 sizes, all positive, but got {shape}")
    check_dtype(dtype)
    channels_last = memory_format != torch.contiguous_format
    if channels_last and _RANKS.get(memory_format) != len(shape):
        raise RuntimeError(f"memory_format {memory_format} does not suit shape {shape}")
    if num_groups is not None and ghost_size is not None:
        raise ValueError("give num_groups or ghost_size, but not both")
    size = check_ghost_size(ghost_size) if num_groups is None else 1
    problem = problem_of(shape, dtype.itemsize, channels_last, size)
    if num_groups is not None:
        problem = problem._replace(
            group_channels=shape[1] // check_num_groups(num_groups, shape[1])
        )
        plane, on_cpu = math.prod(shape[2:]), str(device).startswith("cpu")
        if small_planes.is_left_to_pytorch(plane, dtype.itemsize, on_cpu, channels_last):
            return Plan("pytorch", small_planes.REASON, "none", 0, 0, 0, 0)
    if isinstance(device, str) and device in CARDS:
        return choose(problem, CARDS[device])
    backend = _backend_named(device)
    plan, plans = backend.plan_for(problem, "auto"), tuned.plans.get(backend.identity(), {})
    if problem not in plans and (others := sum(other[:4] == problem[:4] for other in plans)):
        more = (
            f"; the plans of other calls of this shape, such as fused ones, were tuned ({others})"
        )
        return dataclasses.replace(plan, reason=plan.reason + more)
    return plan
