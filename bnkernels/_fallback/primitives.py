"""Batch norm from differentiable torch operations, for derivatives that the kernels do not have.

Stock batch norm is not used for these: its third and nested forward derivatives are wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import DEFINITIONS
from .._arguments import real_dtype
from .._call import INVSTD, MEAN, SHIFT, Call, State
from .._masks import Maybe, real
from .segments import Size, averaged, centred, counts, scaled, spread, summed


def _counts(x: Tensor, size: Size, mask: Maybe) -> Any:
    return x.numel() // x.shape[1] if size is None and mask is None else counts(x, size, mask)


def own_count(x: Tensor, mask: Maybe) -> Any:
    """Of each channel's real values. It may be 0, and with a mask it is a tensor."""
    return x.numel() // x.shape[1] if mask is None else mask.sum()


def normalise(input: Tensor, call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The output before any residual or activation, the mean and the biased variance, as Real."""
    x, size, mask = input.to(real_dtype(input.dtype)), call.segment_size, call.mask
    if call.training:
        deviations, mean = centred(x, size, mask)
        variance = averaged(deviations.square(), size, mask)
    else:
        assert call.running_mean is not None and call.running_var is not None
        mean, variance = call.running_mean.to(x.dtype), call.running_var.to(x.dtype)
        deviations = real(x - spread(mean, x), mask)
    invstd = (variance + call.eps).rsqrt()
    return real(scaled(deviations, invstd, size, call.weight, call.bias), mask), mean, variance


def unbiased(variance: Tensor, input: Tensor, size: Size, mask: Maybe = None) -> Tensor:
    count = _counts(input, size, mask)
    return variance * (count / (count - 1))


def _gain(invstd: Tensor, weight: Tensor | None) -> Tensor:
    return invstd if weight is None else (invstd.reshape(-1, len(weight)) * weight).reshape(-1)


def gradients(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    training: bool,
    eps: float | None = None,
    size: Size = None,
    mask: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, weight and bias, as Real. Given `eps`, a batch's invstd is computed again, so
    that the result can be differentiated through it."""
    x = input.to(real_dtype(input.dtype))
    g = real(grad_output, mask).to(x.dtype)
    deviations = centred(x, size, mask)[0] if training else real(x - spread(mean, x), mask)
    if training and eps is not None:
        invstd = (averaged(deviations.square(), size, mask) + eps).rsqrt()
    normalised = deviations * spread(invstd, x, size)
    grad_weight, grad_bias = summed(g * normalised, size), summed(g, size)
    if training:
        count = _counts(x, size, mask)
        g = (
            g
            - spread(grad_bias / count, x, size)
            - normalised * spread(grad_weight / count, x, size)
        )
    if size is not None:
        grad_weight, grad_bias = (
            t.reshape(-1, x.shape[1]).sum(0) for t in (grad_weight, grad_bias)
        )
    return real(g * spread(_gain(invstd, weight), x, size), mask), grad_weight, grad_bias


def as_if_averaged(sums: Tensor, count: Any, _group: None) -> Tensor:
    """Returns zeros whose derivatives are those of each channel's mean."""
    return (sums - sums.detach()) / count


def through_smooth(
    grad_output: Tensor, input: Tensor, weight: Any, state: State, average: Callable[..., Tensor]
) -> Tensor:
    """The gradient before the activation. The value there comes from the saved statistics, and its
    derivatives from terms that are zero. `average` is like `as_if_averaged`."""
    x, call, bias = input.to(real_dtype(input.dtype)), state.call, state.call.bias
    mean, invstd, offset = (state.statistics[row] for row in (MEAN, INVSTD, SHIFT))
    size, mask = call.segment_size, call.mask
    d = real(x - spread(mean, x, size), mask)
    if call.training:
        sums = torch.stack([summed(d, size), summed(d.square(), size)])
        count = _counts(x, size, mask) if state.group is None else own_count(x, mask)
        shift, square = average(sums, count, state.group)
        d = d - spread(shift, x, size)
        invstd = invstd * (1 + invstd.square() * (square - shift.square())).rsqrt()
    offset = spread(offset, x, size)
    if bias is not None:
        offset = offset + spread(bias - bias.detach(), x)
    z = d * spread(_gain(invstd, weight), x, size) + offset
    return real(grad_output, mask) * DEFINITIONS[call.activation].derivative(z)  # type: ignore[index, misc]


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


def of_empty(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    """An empty output, through which every parameter gets a zero gradient."""
    y = input.clone() if residual is None else input + residual.to(input.dtype)
    for parameter in (call.weight, call.bias):
        if parameter is not None:
            y = y + parameter.sum().to(y.dtype)
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return y
