"""The kernels as plain functions, outside autograd."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._arguments import (
    check_all,
    check_input,
    check_like_input,
    check_memory,
    check_number,
    check_per_channel,
    check_tensor,
    check_variant,
    is_channels_last,
    real_dtype,
)
from .._call import INVSTD, MEAN, ROWS, Call, State
from .._fallback import backward, forward
from .._kinds import BATCH
from .._runtime import launch, native
from . import operators
from .route import KERNELS, announce, route_of
from .subclasses import F, unwrapping


def between_graphs(function: F) -> F:
    """There is no operator for these functions, so torch.compile runs them between two graphs."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        run = torch.compiler.disable(function) if is_dynamo_compiling() else function
        return run(*arguments, **keywords)

    return wrapper  # type: ignore[return-value]


def _launcher_for(input: Tensor, *others: Tensor | None) -> Any:
    """None, after saying so, if PyTorch must do the work."""
    if input.layout is not torch.strided:
        raise NotImplementedError(f"input must be a strided tensor, but has layout {input.layout}")
    announce(route := route_of((input, *others), even_if_empty=True), BATCH)
    return native.launcher_for(input.device) if route.name == KERNELS else None


@between_graphs
@unwrapping
def batch_norm_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    variant: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises by the batch's statistics, and returns (output, mean, invstd).

    The statistics are float32, or float64 for a float64 input.

    Args:
        input: Of shape (N, C, ...).
        weight: One factor for each channel, or None.
        bias: One term for each channel, or None.
        eps: Added to the variance.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
    """
    check_input(input)
    call = Call(weight, bias, eps=check_number("eps", eps), variant=variant)
    check_all(input, None, call)
    if not input.numel():
        mean = input.new_zeros(input.shape[1], dtype=real_dtype(input.dtype))
        return torch.empty_like(input), mean, torch.full_like(mean, 1 / math.sqrt(call.eps))
    with torch.no_grad():
        if launcher := _launcher_for(input, weight, bias):
            output, _, state = operators.or_launch().forward(launcher, call, input, None, True)
            return output, state.statistics[MEAN].clone(), state.statistics[INVSTD].clone()
        output, mean, variance = forward.by_own_statistics(
            input, weight, bias, call.eps, None, None
        )
        return output.to(input.dtype), mean, (variance + call.eps).rsqrt()


def _statistic(name: str, tensor: Tensor, input: Tensor) -> Tensor:
    check_tensor(name, tensor)
    check_per_channel(name, tensor, input)
    return tensor.to(real_dtype(input.dtype))


def _parameter_gradient(
    name: str, buffer: Tensor | None, wanted: bool, accumulate: bool, like: Tensor, input: Tensor
) -> Tensor | None:
    check_per_channel(name, buffer, input)
    if not wanted:
        return None
    if buffer is not None:
        if buffer.layout is torch.strided and buffer.stride() == (0,) and len(buffer) > 1:
            raise RuntimeError(f"{name} is written to, but shares memory with itself: clone() it")
        return buffer
    if accumulate:
        raise ValueError(f"accumulate=True needs {name} to add to, but it is None")
    return like.new_empty(input.shape[1])


@between_graphs
@unwrapping
def batch_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    *,
    training: bool = True,
    output_mask: Sequence[bool] = (True, True, True),
    variant: str = "auto",
    grad_weight: Tensor | None = None,
    grad_bias: Tensor | None = None,
    accumulate: bool = False,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns (grad_input, grad_weight, grad_bias), with None where `output_mask` is False.

    Args:
        grad_output: The gradient of the forward's output.
        input: The forward's.
        weight: The forward's, or None.
        mean: The forward's, or with `training=False` the running one.
        invstd: The same, of 1 / sqrt(variance + eps).
        training: Whether the statistics are the batch's, and so depend on the input.
        output_mask: Which of the three gradients to compute.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
        grad_weight: A buffer to take that gradient. By default a new one.
        grad_bias: The same, for the bias.
        accumulate: Add to those buffers. Otherwise they are overwritten, and never read.
    """
    check_input(input)
    check_variant(variant)
    check_like_input("grad_output", grad_output, input)
    if grad_output.dtype is not input.dtype:
        raise RuntimeError(f"grad_output is {grad_output.dtype}, but input is {input.dtype}")
    check_per_channel("weight", weight, input)
    if not isinstance(output_mask, Sequence) or len(output_mask) != 3:
        raise ValueError(f"output_mask must be 3 booleans, but got {output_mask!r}")
    mean, invstd = _statistic("mean", mean, input), _statistic("invstd", invstd, input)
    like, accumulate = mean if weight is None else weight, bool(accumulate)
    grads = (
        _parameter_gradient("grad_weight", grad_weight, output_mask[1], accumulate, like, input),
        _parameter_gradient("grad_bias", grad_bias, output_mask[2], accumulate, like, input),
    )
    launcher = _launcher_for(input, grad_output, weight, mean, invstd, *grads)
    with torch.no_grad():
        rows = [invstd if row == INVSTD else mean for row in ROWS]
        if launcher is None or not input.shape[1]:
            call = Call(training=bool(training) and input.numel() > 0)
            state = State(call, None, torch.stack(rows), None)
            grad_input, *sums = backward.gradients(grad_output, input, weight, state)
        else:
            check_memory("mean", mean), check_memory("invstd", invstd)
            statistics, x, grad = torch.stack(rows), input, grad_output
            if not input.numel():  # one zero has the same sums, and meets the kernel's checks
                x = grad = input.new_zeros(1, input.shape[1])
                statistics.zero_()
            call = Call(training=bool(training), variant=variant)
            state = State(call, launcher, statistics, is_channels_last(x))
            needed = bool(output_mask[0]), False, bool(output_mask[1]), bool(output_mask[2]), False
            if _torch.dispatch_modes():  # the operator writes to no buffer
                scale = None if weight is None else weight.to(mean.dtype)
                grad_input, _, *sums = operators.backward(state, grad, (x, scale, None), needed)  # type: ignore[assignment]
            else:
                into, sums = (*grads, accumulate), []
                grad_input = launch.backward(state, grad, (x, weight, None), needed, None, into)[0]  # type: ignore[assignment]
                # So that autograd notices, if it has saved one of them.
                torch.autograd.graph.increment_version([g for g in grads if g is not None])
        for buffer, total in zip(grads, sums):
            if buffer is not None:
                buffer.copy_(buffer + total if accumulate else total)
    grad_input = grad_input if input.numel() else torch.empty_like(input)
    return grad_input.to(input.dtype) if output_mask[0] else None, *grads
