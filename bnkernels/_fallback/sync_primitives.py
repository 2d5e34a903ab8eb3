"""SyncBatchNorm from torch operations, for higher derivatives and for calls that are handed to
PyTorch. Stock SyncBatchNorm cannot take those: it runs only on GPUs, and sends other records."""

from typing import Any

import torch
from torch import Tensor

from .._activations import DEFINITIONS, PIECEWISE_LINEAR
from .._arguments import real_dtype
from .._call import Call, Result, State
from .._masks import Maybe, real
from . import handoff, primitives, records
from .segments import axes_of, spread


def _filled(direction: int, values: Tensor, count: Any = 0) -> Tensor:
    record = records.new(direction, values.shape[1], values.device)
    record[records.COUNT].fill_(count)
    records.values_in(record, values.shape[1]).copy_(values)
    return record


def _nan_unless_in_step(values: Tensor, everyones: Tensor) -> Tensor:
    return torch.where(records.are_in_step(everyones), values, torch.nan)


def forward(call: Call, input: Tensor, residual: Tensor | None, group: Any) -> Result:
    """A synchronised forward. The activation's bits come as a tensor of bools."""
    residual = None if residual is None else residual.to(input.dtype)
    x, channels = real(input, call.mask).double(), input.shape[1]
    count = primitives.own_count(x, call.mask)
    base = x.sum(axes_of(x)) / (count + (count == 0))
    m2 = real(x - spread(base, x), call.mask).square().sum(axes_of(x))
    zeros = torch.zeros_like(base)
    record = _filled(records.FORWARD, torch.stack([base, zeros, m2, zeros]), count)
    everyones = records.exchange(record, group)

    counts, (bases, shifts, m2s, _) = everyones[:, :1], records.values_in(everyones, channels)
    total, means = counts.sum().clamp(min=1), bases + shifts
    mean = _nan_unless_in_step((counts * means).sum(0) / total, everyones)
    m2 = (m2s + counts * (means - mean).square()).sum(0)
    fixed = call._replace(running_mean=mean, running_var=m2 / total, training=False)
    normalised = primitives.normalise(x, fixed)[0].to(input.dtype)
    z = handoff.epilogue_of(call._replace(activation=None), normalised, residual)
    y = handoff.epilogue(z, None, call.activation, call.negative_slope)

    wide, unbiased = real_dtype(input.dtype), m2 / (total - 1).clamp(min=1)
    primitives.update_running(call, mean, unbiased, *records.counts_and_moves(everyones))
    invstd = (m2 / total + call.eps).rsqrt()
    slope = invstd if call.weight is None else invstd * call.weight
    rounded = mean.to(wide).double()[None]
    offset = primitives.normalise(rounded, fixed._replace(mask=None))[0][0]
    statistics = torch.stack([mean, slope, offset, invstd, unbiased]).to(wide)
    passed = DEFINITIONS[call.activation].passes(z) if call.activation in PIECEWISE_LINEAR else None  # type: ignore[misc]
    return y, passed, State(call, None, statistics, None)


class _Summed(torch.autograd.Function):
    """The sum over all processes, which is its own derivative."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        everyones = records.exchange(_filled(records.HIGHER, values), group)
        totals = records.values_in(everyones, values.shape[1]).sum(1)
        return _nan_unless_in_step(totals, everyones)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.group), None


class AsIfAveraged(torch.autograd.Function):
    """`primitives.as_if_averaged`, over all processes. Only its backward communicates."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, count: Any, group: Any) -> Tensor:
        ctx.count, ctx.group = count, group
        return torch.zeros_like(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = grad.double()
        totals = _Summed.apply(torch.cat([own, torch.zeros_like(own) + ctx.count]), ctx.group)
        return totals[:2] / totals[2:].detach().clamp(min=1), None, None


class _BackwardsTotals(torch.autograd.Function):
    """Everyone's Σd, Σg·d, Σg and Σd², through a backward's record, and everyone's count.

    The record has no room for Σd², which comes back as zero: only its derivative is needed.
    """

    @staticmethod
    def forward(
        ctx: Any, sums: Tensor, centre: Tensor, count: Any, group: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.group = group
        record = _filled(records.BACKWARD, torch.stack([*sums[:3], centre]), count)
        everyones = records.exchange(record, group)
        counts, (d, gd, g, centres) = everyones[:, :1], records.values_in(everyones, len(centre))
        gaps, total = centres - centre, counts.sum().clamp(min=1)
        ctx.mark_non_differentiable(total)
        totals = torch.stack([d + gaps * counts, gd + gaps * g, g, torch.zeros_like(g)]).sum(1)
        return _nan_unless_in_step(totals, everyones), total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _Summed.apply(grad, ctx.group), None, None, None


def gradients(
    grad_output: Tensor,
    input: Tensor,
    weight: Any,
    mean: Tensor,
    invstd: Tensor,
    group: Any,
    mask: Maybe,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, weight and bias. They can be differentiated, through every process."""
    x, centre, saved_invstd = input.to(real_dtype(input.dtype)), mean.double(), invstd.double()
    g, d = real(grad_output, mask).to(x.dtype), real(x - spread(centre, x), mask)
    own = torch.stack([terms.sum(axes_of(x)) for terms in (d, g * d, g, d * d)]).double()
    totals, count = _BackwardsTotals.apply(own, centre, primitives.own_count(x, mask), group)
    lost, mean_gd, mean_g, mean_dd = totals / count  # `lost` is the mean, less the centre
    # The forward's invstd, with the derivatives of the variance that it came from.
    variance = mean_dd - lost.square()
    invstd = saved_invstd * (1 + saved_invstd.square() * (variance - variance.detach())).rsqrt()
    slope = (mean_gd - lost * mean_g) * invstd.square()
    grad_input = g - spread(mean_g, x) - (d - spread(lost, x)) * spread(slope, x)
    gain = invstd if weight is None else invstd * weight
    return real(grad_input * spread(gain, x), mask), (own[1] - lost * own[2]) * invstd, own[2]
