"""What SyncBatchNorm adds to `forward.py` and `backward.py`: sums over all processes.

Stock SyncBatchNorm cannot serve us, since it runs only on GPUs, and sends other records.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import DEFINITIONS, PIECEWISE_LINEAR
from .._arguments import real_dtype
from .._call import MEAN, Call, Result, State
from .._masks import mask_of_residual, real
from . import records, running
from .forward import epilogue, scaled
from .segments import axes_of, spread


def own_count(x: Tensor, mask: Tensor | None) -> Any:
    """How many real values each channel has in this process. With a mask it is a tensor."""
    return x.numel() // x.shape[1] if mask is None else mask.sum()


def _filled(direction: int, values: Tensor, count: Any = 0) -> Tensor:
    record = records.new(direction, values.shape[1], values.device)
    record[records.COUNT].fill_(count)
    records.values_in(record, values.shape[1]).copy_(values)
    return record


def _nan_unless_in_step(values: Tensor, everyones: Tensor) -> Tensor:
    return torch.where(records.are_in_step(everyones), values, torch.nan)


def forward(call: Call, input: Tensor, residual: Tensor | None, peers: Any) -> Result:
    """A synchronised forward. The activation's bits come as a tensor of bools."""
    residual = None if residual is None else real(residual.to(input.dtype), mask_of_residual(call))
    x, channels = real(input, call.mask).double(), input.shape[1]
    count = own_count(x, call.mask)
    base = x.sum(axes_of(x)) / (count + (count == 0))
    m2 = real(x - spread(base, x), call.mask).square().sum(axes_of(x))
    zeros = torch.zeros_like(base)
    record = _filled(records.FORWARD, torch.stack([base, zeros, m2, zeros]), count)
    everyones = records.exchange(record, peers)

    counts, (bases, shifts, m2s, _) = everyones[:, :1], records.values_in(everyones, channels)
    total, means = counts.sum().clamp(min=1), bases + shifts
    mean = _nan_unless_in_step((counts * means).sum(0) / total, everyones)
    m2 = (m2s + counts * (means - mean).square()).sum(0)
    variance, unbiased = m2 / total, m2 / (total - 1).clamp(min=1)

    def normalised(values: Tensor) -> Tensor:
        deviations = values - spread(mean, values)
        return scaled(deviations, variance, call.weight, call.bias, call.eps, None)

    z = epilogue(real(normalised(x), call.mask).to(input.dtype), residual)
    y = epilogue(z, None, call.activation, call.negative_slope)
    running.update(call, mean, unbiased, *records.counts_and_moves(everyones))
    wide, invstd = real_dtype(input.dtype), (variance + call.eps).rsqrt()
    scale = invstd if call.weight is None else invstd * call.weight
    shift = normalised(mean.to(wide).double()[None])[0]  # the output at the mean as it is saved
    statistics = torch.stack([mean, scale, shift, invstd, unbiased]).to(wide)
    passed = DEFINITIONS[call.activation].passes(z) if call.activation in PIECEWISE_LINEAR else None  # type: ignore[misc]
    return y, passed, State(call, None, statistics, None)


class _Summed(torch.autograd.Function):
    """The sum over all processes, which is its own derivative."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, peers: Any) -> Tensor:
        ctx.peers = peers
        everyones = records.exchange(_filled(records.HIGHER, values), peers)
        totals = records.values_in(everyones, values.shape[1]).sum(1)
        return _nan_unless_in_step(totals, everyones)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.peers), None


class Averaged(torch.autograd.Function):
    """Zeros, whose derivatives are those of the sums' averages over all processes. Only its
    backward communicates."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, count: Any, peers: Any) -> Tensor:
        ctx.count, ctx.peers = count, peers
        return torch.zeros_like(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.double()
        totals = _Summed.apply(torch.cat([own, torch.zeros_like(own) + ctx.count]), ctx.peers)
        return totals[:2] / totals[2:].detach().clamp(min=1), None, None


class _BackwardsTotals(torch.autograd.Function):
    """Everyone's Σd, Σg·d, Σg and Σd², through a backward's record, and everyone's count.

    The record has no room for Σd², which comes back as zero: only its derivative is needed.
    """

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, centre: Tensor, count: Any, peers: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.peers = peers
        record = _filled(records.BACKWARD, torch.stack([*sums[:3], centre]), count)
        everyones = records.exchange(record, peers)
        counts, (d, gd, g, centres) = everyones[:, :1], records.values_in(everyones, len(centre))
        gaps, total = centres - centre, counts.sum().clamp(min=1)
        ctx.mark_non_differentiable(total)
        totals = torch.stack([d + gaps * counts, gd + gaps * g, g, torch.zeros_like(g)]).sum(1)
        return _nan_unless_in_step(totals, everyones), total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _Summed.apply(grad, ctx.peers), None, None, None


def averages(sums: Sequence[Tensor], count: Any, state: State) -> list[Tensor]:
    """From this process's Σd, Σg·d, Σg and Σd², to their averages over all processes."""
    own, centre = torch.stack([*sums]).double(), state.statistics[MEAN].double()
    if state.call.input_bias is not None:  # which another process may have in its input
        centre = centre + state.call.input_bias.detach()
    totals, total_count = _BackwardsTotals.apply(own, centre, count, state.peers)
    return [*(totals / total_count)]
