"""Moves the running statistics by the kernels' rule, which keeps an overflow out of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call


def guarded(call: Call, moved: Sequence[Tensor], is_usable: Tensor) -> Iterator[Tensor]:
    """What the running mean and variance become, by the kernels' rule. `moved` is their update, in
    a type that is wide enough, and `is_usable` says which channels' batch statistics are finite."""
    for running, values in zip((call.running_mean, call.running_var), moved):
        assert running is not None
        largest = min(torch.finfo(running.dtype).max, torch.finfo(values.dtype).max)
        is_cumulative = call.cumulative or call.momentum is None
        otherwise = torch.nan if is_cumulative else running.detach().to(values.dtype)
        yield torch.where(is_usable, values.clamp(-largest, largest), otherwise)


def update(
    call: Call, mean: Tensor, unbiased_variance: Tensor, steps: Any = 1, moves: Any = None
) -> None:
    """Never reads the counter on the host, so that a cumulative average can be compiled. `steps`
    and `moves` may be boolean tensors, which say whether the counter and the statistics change."""
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(
            steps.to(call.num_batches_tracked.device) if isinstance(steps, Tensor) else steps
        )
    if call.running_mean is None or call.running_var is None:
        return
    if moves is None and call.mask is not None:
        moves = call.mask.sum() > 1
    factor = call.momentum
    if factor is None:
        assert call.num_batches_tracked is not None
        factor = call.num_batches_tracked.to(mean).reshape(()).reciprocal()  # type: ignore[assignment]
    assert factor is not None
    buffers, of_batch = (call.running_mean, call.running_var), (mean, unbiased_variance)
    old = [running.detach().to(mean.dtype) for running in buffers]
    moved = [own * (1 - factor) + new.detach() * factor for own, new in zip(old, of_batch)]
    is_usable = mean.isfinite() & unbiased_variance.isfinite()
    for running, own, new in zip(buffers, old, list(guarded(call, moved, is_usable))):
        running.copy_(new if moves is None else torch.where(moves, new, own))
