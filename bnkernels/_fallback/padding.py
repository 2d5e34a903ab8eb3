"""Batch norm with a mask, from what stock offers. Both functions take a user's mask."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._masks import Maybe, check_mask, expanded, real
from .segments import by_elements


def as_stock(
    input: Tensor,
    mask: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` of the real positions. No shape depends on the mask's values, so the host does
    not wait, and TorchScript, tracers and compilers all take it."""
    if mask is not None:
        check_mask(mask, input)
        if training:
            full = expanded(mask, input)
            return by_elements(
                input, None, full, running_mean, running_var, weight, bias, momentum, eps
            )
    x = real(input, mask)
    return real(
        F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps), mask
    )


def gathered(normalise: Callable[[Tensor], Tensor], input: Tensor, mask: Tensor) -> Tensor:
    """For code that knows of no mask. It gets each real position as a sample, so the host waits."""
    check_mask(mask, input)
    positions = expanded(mask, input).squeeze(1).clone()
    rows = input.movedim(1, -1)[positions]
    y = normalise(rows.view(*rows.shape, *[1] * (input.ndim - 2)))
    output = torch.zeros_like(input, dtype=y.dtype)
    output.movedim(1, -1)[positions] = y.flatten(1)
    return output
