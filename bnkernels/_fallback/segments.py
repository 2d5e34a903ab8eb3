"""Sums over each channel of each segment of a batch, in torch's operations.

A segment is `size` adjacent samples, and the remainder joins the last. With a size of None the
batch is one segment. Statistics lie in one vector, as [segments, channels]. A mask is an
expanded one, and comes only with one segment.

TorchScript compiles this file, and a trace of it serves any batch size.
"""

from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from .._masks import Maybe, real

Size = Optional[int]  # noqa: UP045


def axes_of(x: Tensor) -> list[int]:
    return [0] + list(range(2, x.ndim))  # noqa: RUF005


def summed(x: Tensor, size: Size) -> Tensor:
    if size is None:
        return x.sum(axes_of(x))
    size = min(size, 1 << 31)  # so that no shape overflows
    samples = x if x.ndim == 2 else x.sum(axes_of(x)[1:])
    last = (x.shape[0] // size - 1) * size  # negative if there is only one, so it takes everything
    others = samples[:last].reshape(-1, size, x.shape[1]).sum(1)
    return torch.cat([others.reshape(-1), samples[last:].sum(0)])


def counts(x: Tensor, size: Size, mask: Maybe = None) -> Tensor:
    """How many values each sum has. If all are padding it is 1, so that their average is 0."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if mask is not None:
        return mask.sum().clamp(min=1).to(dtype)
    return summed(x.new_ones(x.shape[:2], dtype=dtype), size) * (
        x.numel() // x.shape[0] // x.shape[1]
    )


def averaged(x: Tensor, size: Size, mask: Maybe = None) -> Tensor:
    """Any padding must hold zeros."""
    if size is None and mask is None:
        return x.mean(axes_of(x))
    return summed(x, size) / counts(x, size, mask)


def _by_sample(values: Tensor, x: Tensor, size: int) -> Tensor:
    rows = values.reshape(-1, x.shape[1])
    segments = torch.arange(x.shape[0], device=x.device) // size
    return rows.index_select(0, segments.clamp(max=rows.shape[0] - 1))


def spread(values: Tensor, x: Tensor, size: Size = None) -> Tensor:
    """Gives the values a shape that broadcasts against x."""
    values = values.to(x.dtype)
    values = values.reshape(-1) if size is None else _by_sample(values, x, size)
    return values.reshape(list(values.shape) + [1] * (x.ndim - 2))


def averaged_over_segments(values: Tensor, x: Tensor, size: Size) -> Tensor:
    """Each channel's average over the segments, which are weighted by their sizes."""
    return values if size is None else _by_sample(values, x, size).mean(0)


def centred(x: Tensor, size: Size, mask: Maybe = None) -> tuple[Tensor, Tensor]:
    """x less its mean, and the mean. The second step removes what rounding the first mean lost."""
    rough = averaged(real(x.detach(), mask), size, mask)
    shifted = real(x - spread(rough, x, size), mask)
    rest = averaged(shifted, size, mask)
    return real(shifted - spread(rest, x, size), mask), rough + rest


def scaled(deviations: Tensor, invstd: Tensor, size: Size, weight: Maybe, bias: Maybe) -> Tensor:
    y = deviations * spread(invstd, deviations, size)
    if weight is not None:
        y = y * spread(weight, y)
    return y if bias is None else y + spread(bias, y)


def as_stock(
    input: Tensor,
    size: int,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    momentum: float,
    eps: float,
) -> Tensor:
    """What `F.batch_norm` does in training, with statistics for each segment."""
    if size == 1:
        return F.instance_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    if not torch.jit.is_tracing() and input.numel() <= input.shape[1]:  # it is empty, or an error
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    return by_elements(input, size, None, running_mean, running_var, weight, bias, momentum, eps)


def _assign(running: Tensor, values: Tensor) -> None:
    """`torch.jit.freeze` takes a buffer that any branch writes to for a changing one. It then folds
    nothing, and crashes on an error. It exempts batch norm, whose mean of two copies is exact."""
    if torch.jit.is_scripting():
        twice = values.to(running.dtype).expand(2, -1).contiguous()
        y = torch.batch_norm(twice, None, None, running, running.clone(), True, 1.0, 1.0, False)
        if y.storage_offset() != 0:  # never, but a call whose result is unused would be removed
            raise RuntimeError("batch_norm returned a view")
    else:
        running.copy_(values)


def by_elements(
    input: Tensor,
    size: Size,
    mask: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    momentum: float,
    eps: float,
) -> Tensor:
    """The same in elementary operations, for the calls that stock has no operator for."""
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    deviations, mean = centred(x, size, mask)
    variance = averaged(deviations.square(), size, mask)
    y = scaled(deviations, (variance + eps).rsqrt(), size, weight, bias)
    if running_mean is not None and running_var is not None:
        count = counts(x, size, mask)
        unbiased = variance.detach() * count / (count - 1)
        for running, values in ((running_mean, mean.detach()), (running_var, unbiased)):
            moved = running * (1 - momentum) + averaged_over_segments(values, x, size) * momentum
            _assign(running, moved if mask is None else torch.where(count > 1, moved, running))
    return real(y, mask).to(input.dtype)
