"""The kernels as plain functions, outside autograd."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments import (
    Norm,
    check_all,
    check_input,
    check_like_input,
    check_number,
    check_per_channel,
    check_tensor,
    check_variant,
    memory_format_of,
    real_dtype,
)
from .._fallback import primitives
from .._runtime import launch
from .._runtime.native import Backend
from .eager import wanted_of
from .observed import as_seen_now
from .route import backend_or_announce, route_of


def _backend_for(input: Tensor, *others: Tensor | None) -> Backend | None:
    """None, after saying so, if PyTorch must do the work."""
    if input.layout is not torch.strided:
        raise NotImplementedError(f"input must be a strided tensor, but has layout {input.layout}")
    return backend_or_announce(route_of((input, *others), even_if_empty=True), input)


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
    if is_dynamo_compiling():  # there is no operator for this, so it runs between two graphs
        return torch._disable_dynamo(batch_norm_forward)(input, weight, bias, eps, variant=variant)
    check_input(input)
    norm = Norm(weight, bias, None, None, None, True, 0.0, check_number("eps", eps), None, variant)
    check_all(input, None, norm)
    real, channels = real_dtype(input.dtype), input.shape[1]
    if not input.numel():
        mean = input.new_zeros(channels, dtype=real)
        return torch.empty_like(input), mean, torch.full_like(mean, 1 / math.sqrt(norm.eps))
    backend = _backend_for(input, weight, bias)
    if backend is None:
        with torch.no_grad():
            output, mean, variance = primitives.normalise(input, norm)
            return output.to(input.dtype), mean, (variance + norm.eps).rsqrt()
    with torch.no_grad():
        if (seen := as_seen_now(backend)) is not backend:
            output, statistics, *_ = launch.forward(seen, input, None, norm, 2)
            return output, statistics[0].clone(), statistics[1].clone()
        mean, invstd = input.new_empty(channels, dtype=real), input.new_empty(channels, dtype=real)
        return launch.forward(backend, input, None, norm, (mean, invstd))[0], mean, invstd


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
    if is_dynamo_compiling():
        return torch._disable_dynamo(batch_norm_backward)(
            *(grad_output, input, weight, mean, invstd),
            training=training,
            output_mask=output_mask,
            variant=variant,
            grad_weight=grad_weight,
            grad_bias=grad_bias,
            accumulate=accumulate,
        )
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
    backend = _backend_for(input, grad_output, weight, mean, invstd, *grads)
    if backend is not None and not input.numel() and input.shape[1]:
        # A batch of one zero has the same sums, and takes the buffers through the kernel's checks.
        zero, zeros = input.new_zeros(1, input.shape[1]), torch.zeros_like(mean)
        batch_norm_backward(
            zero,
            zero,
            None,
            zeros,
            zeros,
            output_mask=(False, *output_mask[1:]),
            grad_weight=grads[0],
            grad_bias=grads[1],
            accumulate=accumulate,
        )
        return torch.empty_like(input) if output_mask[0] else None, *grads
    last = memory_format_of(input) != torch.contiguous_format
    if backend is None or not input.numel() or (seen := as_seen_now(backend)) is not backend:
        with torch.no_grad():
            if backend is None or not input.numel():
                varies = training and input.numel() > 0
                grad_input, *sums = primitives.gradients(
                    grad_output, input, weight, mean, invstd, varies
                )
            else:  # the operator writes to no buffer, and gives a gradient its parameter's type
                scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
                tensors = input, scale, torch.stack([mean, invstd]), None
                needed = wanted_of((output_mask[0], False, *output_mask[1:]), scale, mean.dtype)
                options = last, training, variant, None, needed
                grad_input, _, *sums = launch.backward(seen, grad_output, tensors, *options)  # type: ignore[assignment, list-item]
            for buffer, total in zip(grads, sums):
                if buffer is not None:
                    buffer.copy_(buffer + total if accumulate else total)
        return grad_input.to(input.dtype) if output_mask[0] else None, *grads
    if not any(output_mask):
        return None, None, None
    saved, wanted = (
        (input, weight, (mean, invstd), None),
        (output_mask[0], False, *grads, accumulate),
    )
    with torch.no_grad():
        result = launch.backward(
            backend, grad_output, saved, last, training, variant, None, wanted
        )[0]
    for given, written in zip((grad_weight, grad_bias), grads):
        if given is not None and given is written:  # so that autograd notices, if it saved it
            torch.autograd.graph.increment_version(given)
    return result, *grads
