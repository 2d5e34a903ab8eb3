"""Padding masks: their checks, and their shapes.

A user's mask has the input's shape without the channels, or with 1 in their place, and any axis of
size 1 broadcasts.
"""

import torch
from torch import Tensor

from ._call import Call
from ._torch import is_tracing


def _as_tuple(sizes: list[int]) -> str:
    return "(" + ", ".join([str(size) for size in sizes]) + (",)" if len(sizes) == 1 else ")")


def _full_shape(input: Tensor) -> list[int]:
    return list(input.shape[:1]) + [1] + list(input.shape[2:])  # noqa: RUF005


def what_a_mask_is(input: Tensor) -> str:
    shape = _full_shape(input)
    return (
        f"a mask for this input is a bool tensor on {input.device} of shape "
        f"{_as_tuple(shape[:1] + shape[2:])} or {_as_tuple(shape)}, where an axis of size 1 "
        "broadcasts, and True means real"
    )


def _with_channels(mask: Tensor, input: Tensor) -> Tensor:
    return mask.unsqueeze(1) if 0 < mask.ndim < input.ndim else mask


def has_another_dtype(mask: Tensor) -> str:
    return f"has dtype {mask.dtype}"


def check_mask(mask: Tensor, input: Tensor) -> None:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"mask {has_another_dtype(mask)}: {what_a_mask_is(input)}")
    if mask.device != input.device:
        raise RuntimeError(f"mask is on {mask.device}: {what_a_mask_is(input)}")
    if is_tracing():  # which would record each comparison of sizes
        return
    sizes = list(mask.shape)
    if 0 < len(sizes) < input.ndim:
        sizes.insert(1, 1)
    fits = len(sizes) == input.ndim
    for size, full in zip(sizes, _full_shape(input)):
        fits = fits and (size == full or size == 1)
    if not fits:
        raise RuntimeError(f"mask has shape {_as_tuple(list(mask.shape))}: {what_a_mask_is(input)}")


def check_not_a_mask(residual: Tensor, input: Tensor) -> None:
    if residual.dtype == torch.bool:
        raise RuntimeError(
            f"residual has dtype torch.bool. Pass padding as mask=...: {what_a_mask_is(input)}"
        )


def check_no_ghosts(size: int | None) -> None:
    if size is not None:
        raise ValueError("a mask cannot be used with ghost_size: set that to None")


def refuse_mask() -> None:
    raise ValueError("a group norm or an instance norm takes no mask: only the batch norms do")


def expanded(mask: Tensor, input: Tensor) -> Tensor:
    """A view with one element for each position, and 1 in the channels' place."""
    return _with_channels(mask, input).expand(_full_shape(input))


def real(x: Tensor, mask: Tensor | None) -> Tensor:
    """x with zeros in its padding, whatever that held. Its gradient has zeros there too."""
    return x if mask is None else torch.where(_with_channels(mask, x), x, 0)


def dense_copy(mask: Tensor) -> Tensor:
    return mask.clone(memory_format=torch.contiguous_format)


def with_own_mask(call: Call, input: Tensor) -> Call:
    """A dense copy, which the kernels can read and which nobody changes before the backward."""
    if call.mask is None:
        return call
    return call._replace(mask=dense_copy(expanded(call.mask, input)))


def mask_of_residual(call: Call) -> Tensor | None:
    return call.mask if call.masks_residual else None
