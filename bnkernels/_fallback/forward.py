"""The forward in torch's elementary operations, for every kind of norm.

    y = weight * (x - mean) / √(variance + eps) + bias

It serves the calls that stock has no operator for, and the derivatives that the kernels lack. Stock
batch norm cannot serve those: its third and nested forward derivatives are wrong. The functions
take plain arguments, so that every tracer and compiler can record them.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._activations import activate
from .._masks import check_mask, expanded, real
from .._torch import is_tracing
from .segments import (
    averaged,
    averaged_over_segments,
    counts,
    over_groups,
    spread,
    spread_parameter,
)


def scaled(
    deviations: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    size: int | None,
) -> Tensor:
    """The formula above, given x - mean."""
    return affine(deviations * spread((variance + eps).rsqrt(), deviations, size), weight, bias)


def affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        y = y * spread_parameter(weight, y)
    return y if bias is None else y + spread_parameter(bias, y)


def by_own_statistics(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    size: int | None,
    mask: Tensor | None,
    groups: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the mean and the biased variance, each in float32 or wider."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    # The mean is taken in two steps. The second recovers what rounding the first has lost.
    rough = over_groups(averaged(real(x.detach(), mask), size, mask), x, groups)
    shifted = real(x - spread(rough, x, size), mask)
    rest = over_groups(averaged(shifted, size, mask), x, groups)
    deviations = real(shifted - spread(rest, x, size), mask)
    variance = over_groups(averaged(deviations.square(), size, mask), x, groups)
    return real(scaled(deviations, variance, weight, bias, eps, size), mask), rough + rest, variance


def unbiased(variance: Tensor, input: Tensor, size: int | None, mask: Tensor | None) -> Tensor:
    count = counts(input, size, mask)
    return variance * count / (count - 1)


def assign(running: Tensor, values: Tensor) -> None:
    running.copy_(values)


def as_stock(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    size: int | None,
    mask: Tensor | None,
) -> Tensor:
    """What `F.batch_norm` would do if it took segments of `size` samples, or a user's mask."""
    if mask is not None:
        check_mask(mask, input)
        mask = expanded(mask, input)
    if size is not None and size == 1:
        return F.instance_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    # Stock deals with an empty input, and refuses a single value.
    is_trivial = mask is None and not is_tracing() and input.numel() <= input.shape[1]
    if is_trivial or not training:
        x = real(input, mask)
        y = F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        return real(y, mask)
    y, mean, variance = by_own_statistics(input, weight, bias, eps, size, mask)
    if running_mean is not None and running_var is not None:
        variance = unbiased(variance, input, size, mask)
        for running, values in ((running_mean, mean), (running_var, variance)):
            of_batch = averaged_over_segments(values.detach(), input, size)
            moved = running * (1 - momentum) + of_batch * momentum
            assign(running, moved if mask is None else torch.where(mask.sum() > 1, moved, running))
    return y.to(input.dtype)


def with_input_bias(input: Tensor, bias: Tensor | None) -> Tensor:
    """What the convolution would have given with its bias."""
    return input if bias is None else input + spread_parameter(bias, input)


def epilogue(
    y: Tensor, residual: Tensor | None, activation: str | None = None, slope: float = 0.0
) -> Tensor:
    """What follows the norm itself: the add, and then the activation."""
    if residual is not None:
        y = (y + residual).to(y.dtype)
    return y if activation is None else activate(y, activation, slope)


def gathered(normalise: Callable[[Tensor], Tensor], input: Tensor, mask: Tensor) -> Tensor:
    """Applies a mask for code that takes none, by giving that code each real position as a sample.
    The number of those decides a shape, so the host waits for the device."""
    check_mask(mask, input)
    positions = expanded(mask, input).squeeze(1).clone()
    rows = input.movedim(1, -1)[positions]
    y = normalise(rows.view(*rows.shape, *[1] * (input.ndim - 2)))
    output = torch.zeros_like(input, dtype=y.dtype)
    output.movedim(1, -1)[positions] = y.flatten(1)
    return output
