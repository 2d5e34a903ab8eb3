"""The backward in torch's elementary operations, which autograd can differentiate again.

With g as the output's gradient, x̂ = (x - mean) * invstd, and averages over each channel or group:

    grad_bias = Σ g        grad_weight = Σ g * x̂
    grad_input = invstd * (weight * g - average(weight * g) - x̂ * average(weight * g * x̂))

The mean and invstd are the forward's saved ones. A higher derivative needs them as functions of x.
So they get terms such as `t - t.detach()`, which are zero, but have the right derivatives.
"""

from typing import Any

import torch
from torch import Tensor

from .._activations import DEFINITIONS, SMOOTH
from .._arguments import real_dtype
from .._call import INVSTD, MEAN, SHIFT, State
from .._masks import real
from . import sync
from .segments import counts, over_groups, spread, spread_parameter, summed


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    """There is a value for each channel of each segment."""
    if weight is None:
        return values
    return (values.reshape(-1, weight.shape[-1] or 1) * weight).reshape(-1)


def _after_change(invstd: Tensor, change: Tensor) -> Tensor:
    """What invstd becomes when the variance changes by this much."""
    return invstd * (1 + invstd.square() * change).rsqrt()


def _deviations(input: Tensor, state: State) -> Tensor:
    x = input.to(real_dtype(input.dtype))
    return real(x - spread(state.statistics[MEAN], x, state.call.segment_size), state.call.mask)


def through_smooth(grad_output: Tensor, input: Tensor, weight: Any, state: State) -> Tensor:
    """The gradient before a smooth activation, whose input is worked out again."""
    call, d, invstd = state.call, _deviations(input, state), state.statistics[INVSTD]
    size, mask = call.segment_size, call.mask
    if call.training:
        sums = torch.stack([summed(d, size), summed(d.square(), size)])
        if state.peers is None:
            changes = (sums - sums.detach()) / counts(d, size, mask)
            of_mean, of_square = (over_groups(t, d, call.num_groups) for t in changes)
        else:
            of_mean, of_square = sync.Averaged.apply(sums, sync.own_count(d, mask), state.peers)
        d = d - spread(of_mean, d, size)
        invstd = _after_change(invstd, of_square - of_mean.square())
    z = d * spread(_weighted(invstd, weight), d, size) + spread(state.statistics[SHIFT], d, size)
    if call.bias is not None:
        z = z + spread_parameter(call.bias - call.bias.detach(), d)
    return real(grad_output, mask) * DEFINITIONS[call.activation].derivative(z)  # type: ignore[index, misc]


def gradients(
    grad: Tensor, input: Tensor, weight: Any, state: State
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of the input, the weight and the bias, in float32 or wider. `grad` is that of the
    output, or already has passed a piecewise-linear activation."""
    call, d, invstd = state.call, _deviations(input, state), state.statistics[INVSTD]
    size, mask = call.segment_size, call.mask
    if call.activation in SMOOTH:
        grad = through_smooth(grad, input, weight, state)
    g = real(grad, mask).to(d.dtype)
    sum_gd, sum_g = summed(g * d, size), summed(g, size)
    if weight is not None:
        g = g * spread_parameter(weight, d)
    if call.training:
        sums = summed(d, size), sum_gd, sum_g, summed(d.square(), size)
        if state.peers is None:
            averages = [total / counts(d, size, mask) for total in sums]
        else:
            averages = sync.averages(sums, sync.own_count(d, mask), state)
        lost, mean_gd, mean_g, mean_dd = averages  # `lost` is the true mean minus the saved one
        weighted = lost, _weighted(mean_gd, weight), _weighted(mean_g, weight), mean_dd
        lost, mean_gd, mean_g, mean_dd = (over_groups(t, d, call.num_groups) for t in weighted)
        variance = mean_dd - lost.square()
        invstd = _after_change(invstd, variance - variance.detach())
        slope = (mean_gd - lost * mean_g) * invstd.square()
        g = g - spread(mean_g, d, size) - (d - spread(lost, d, size)) * spread(slope, d, size)
        sum_gd = sum_gd - lost * sum_g
    of_weight, of_bias = sum_gd * invstd, sum_g
    if size is not None:
        rows = (t.reshape(-1, d.shape[1]) for t in (of_weight, of_bias))
        of_weight, of_bias = (t if call.by_segment else t.sum(0) for t in rows)
    return real(g * spread(invstd, d, size), mask), of_weight, of_bias
