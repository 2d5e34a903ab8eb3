"""Sums over each channel of each segment of a batch, and the way back to the input's shape.

A segment is `size` adjacent samples, and the remainder joins the last. With a size of None the
batch is one segment. Statistics lie in one vector, as [segments, channels]. A mask has been
expanded to every position, and comes only with one segment.

No shape here depends on a tensor's values, so one recorded graph serves any batch and any mask.
"""

import torch
from torch import Tensor


def axes_of(x: Tensor) -> list[int]:
    """All but the channels'."""
    return [0] + list(range(2, x.ndim))  # noqa: RUF005


def summed(x: Tensor, size: int | None) -> Tensor:
    if size is None:
        return x.sum(axes_of(x))
    size = min(size, 1 << 31)  # so that no shape overflows
    samples = x if x.ndim == 2 else x.sum(axes_of(x)[1:])
    last = (x.shape[0] // size - 1) * size  # negative if there is only one, so it takes everything
    others = samples[:last].reshape(-1, size, x.shape[1]).sum(1)
    return torch.cat([others.reshape(-1), samples[last:].sum(0)])


def counts(x: Tensor, size: int | None, mask: Tensor | None) -> Tensor:
    """How many values each sum has. If all are padding it is 1, so that their average is 0."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if mask is not None:
        return mask.sum().clamp(min=1).to(dtype)
    plane = x.numel() // x.shape[0] // x.shape[1]
    return summed(x.new_ones(x.shape[:2], dtype=dtype), size) * plane


def averaged(x: Tensor, size: int | None, mask: Tensor | None) -> Tensor:
    """Any padding must hold zeros."""
    if size is None and mask is None:
        return x.mean(axes_of(x))
    return summed(x, size) / counts(x, size, mask)


def over_groups(averages: Tensor, x: Tensor, groups: int | None) -> Tensor:
    """Gives each channel the mean of its group's averages, if there are groups."""
    if groups is None:
        return averages
    by_group = averages.reshape(-1, x.shape[1] // groups)
    return by_group.mean(1, keepdim=True).expand_as(by_group).reshape(-1)


def _by_sample(values: Tensor, x: Tensor, size: int) -> Tensor:
    rows = values.reshape(-1, x.shape[1])
    segments = torch.arange(x.shape[0], device=x.device) // size
    return rows.index_select(0, segments.clamp(max=rows.shape[0] - 1))


def spread(values: Tensor, x: Tensor, size: int | None = None) -> Tensor:
    """Gives the values a shape that broadcasts against x."""
    return spread_parameter(values.reshape(-1) if size is None else _by_sample(values, x, size), x)


def spread_parameter(values: Tensor, x: Tensor) -> Tensor:
    """The same for values that are one row, or a row for each sample, as a weight may be."""
    return values.to(x.dtype).reshape(list(values.shape) + [1] * (x.ndim - 2))


def averaged_over_segments(values: Tensor, x: Tensor, size: int | None) -> Tensor:
    """One value for each channel. The segments are weighted by their sizes."""
    return values if size is None else _by_sample(values, x, size).mean(0)
