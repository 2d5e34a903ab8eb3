"""Batch norm from differentiable torch operations, for derivatives that the kernels do not have.

Stock batch norm is not used for these: its third and nested forward derivatives are wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import KINDS
from .._arguments import real_dtype
from .._call import INVSTD, MEAN, OFFSET, Call, State


def axes_of(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def spread(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def _centre(x: Tensor) -> tuple[Tensor, Tensor]:
    """x less its mean, and the mean. The second step removes what rounding the first mean lost."""
    rough = x.detach().mean(axes_of(x))
    shifted = x - spread(rough, x)
    rest = shifted.mean(axes_of(x))
    return shifted - spread(rest, x), rough + rest


def normalise(input: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The output before any residual or activation, the mean and the biased variance, as Real."""
    x = input.to(real_dtype(input.dtype))
    if call.training:
        centred, mean = _centre(x)
        variance = centred.square().mean(axes_of(x))
    else:
        assert call.running_mean is not None and call.running_var is not None
        mean, variance = call.running_mean.to(x.dtype), call.running_var.to(x.dtype)
        centred = x - spread(mean, x)
    y = centred * spread((variance + call.eps).rsqrt(), x)
    if call.weight is not None:
        y = y * spread(call.weight, x)
    return (y if call.bias is None else y + spread(call.bias, x)), mean, variance


def gradients(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    eps: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, weight and bias, as Real. Given `eps`, a batch's invstd is computed again, so
    that the result can be differentiated through it."""
    x = input.to(real_dtype(input.dtype))
    g, axes = grad_output.to(x.dtype), axes_of(x)
    centred = _centre(x)[0] if training else x - spread(mean, x)
    if training and eps is not None:
        invstd = (centred.square().mean(axes) + eps).rsqrt()
    normalised = centred * spread(invstd, x)
    grad_weight, grad_bias = (g * normalised).sum(axes), g.sum(axes)
    if training:
        count = x.numel() // x.shape[1]
        g = g - (spread(grad_bias, x) + normalised * spread(grad_weight, x)) / count
    return g * spread(invstd if weight is None else invstd * weight, x), grad_weight, grad_bias


def as_if_averaged(sums: Tensor, count: int, _group: None) -> Tensor:
    """Returns zeros whose derivatives are those of each channel's mean."""
    return (sums - sums.detach()) / count


def through_smooth(
    grad_output: Tensor, input: Tensor, weight: Any, state: State, averaged: Callable[..., Tensor]
) -> Tensor:
    """The gradient before the activation. The value there comes from the saved statistics, and its
    derivatives from terms that are zero. `averaged` is like `as_if_averaged`."""
    x, call, bias = input.to(real_dtype(input.dtype)), state.call, state.call.bias
    mean, invstd, offset = (state.statistics[row] for row in (MEAN, INVSTD, OFFSET))
    d = x - spread(mean, x)
    if call.training:
        sums = torch.stack([d.sum(axes_of(x)), d.square().sum(axes_of(x))])
        shift, square = averaged(sums, x.numel() // x.shape[1], state.group)
        d = d - spread(shift, x)
        invstd = invstd * (1 + invstd.square() * (square - shift.square())).rsqrt()
    if bias is not None:
        offset = offset + (bias - bias.detach())
    z = d * spread(invstd if weight is None else invstd * weight, x) + spread(offset, x)
    return grad_output * KINDS[call.activation].derivative(z)  # type: ignore[index, misc]


def guarded(call: Call, moved: Sequence[Tensor], is_usable: Tensor) -> Iterator[Tensor]:
    """What the running mean and variance become, by the kernels' rule. `moved` is their update, in
    a type that is wide enough, and `is_usable` says which channels' batch statistics are finite."""
    for running, values in zip((call.running_mean, call.running_var), moved):
        assert running is not None
        largest = min(torch.finfo(running.dtype).max, torch.finfo(values.dtype).max)
        is_cumulative = call.cumulative or call.momentum is None
        otherwise = torch.nan if is_cumulative else running.detach().to(values.dtype)
        yield torch.where(is_usable, values.clamp(-largest, largest), otherwise)


def update_running(
    call: Call, mean: Tensor, unbiased_variance: Tensor, counts: Any = 1, moves: Any = None
) -> None:
    """Never reads the counter on the host, so that a cumulative average can be compiled. `counts`
    and `moves` may be boolean tensors, which say whether the counter and the statistics change."""
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(
            counts.to(call.num_batches_tracked.device) if isinstance(counts, Tensor) else counts
        )
    if call.running_mean is None or call.running_var is None:
        return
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


def of_empty(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    """An empty output, through which every parameter gets a zero gradient."""
    y = input.clone() if residual is None else input + residual.to(input.dtype)
    for parameter in (call.weight, call.bias):
        if parameter is not None:
            y = y + parameter.sum().to(y.dtype)
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return y
