"""What a call's arguments are, and the errors for those that are wrong."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from ._activations import KINDS, Activation, is_smooth
from ._dispatch import VARIANTS

ELEMENTS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Norm(NamedTuple):
    """Everything about one normalisation but its input and residual."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None  # num_batches_tracked, if this call advances it
    training: bool  # normalise by the batch's statistics
    momentum: float | None  # None: a cumulative average, which needs `batches`
    eps: float
    activation: Activation | None
    variant: str
    cumulative: bool = False  # `momentum` was None, and has been worked out from the counter


def with_momentum_on_host(norm: Norm) -> Norm:
    """A cumulative average reads the counter, as stock does."""
    if norm.momentum is not None:
        return norm
    assert norm.batches is not None
    return norm._replace(momentum=1 / float(norm.batches + 1), cumulative=True)


def with_vectors(norm: Norm, input: Tensor) -> Norm:
    """Stock counts a per-channel tensor's elements, whatever its axes, so view each as a vector."""
    for name, tensor in zip(Norm._fields, norm[:4]):
        if isinstance(tensor, Tensor) and tensor.ndim != 1 and not tensor.is_nested:
            is_viewable = tensor.squeeze().ndim < 2 or tensor.is_contiguous()
            if is_viewable and input.shape[1:2] == (tensor.numel(),):
                norm = norm._replace(**{name: tensor.view(-1)})  # type: ignore[arg-type]
    return norm


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of sums and statistics."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def memory_format_for(tensor: Tensor, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """The layout that the kernels read this tensor in, and give their output."""
    if tensor.is_contiguous() or tensor.ndim not in (4, 5):
        return torch.contiguous_format
    channels_last = memory_format_for(tensor, True)
    if tensor.is_contiguous(memory_format=channels_last):
        return channels_last
    return suggest_memory_format(tensor)


def activation_named(name: object, slope: object) -> Activation | None:
    if name is not None and not (isinstance(name, str) and name in KINDS):
        known = ", ".join(map(repr, KINDS))
        raise ValueError(f"activation must be None or one of {known}, but got {name!r}")
    if type(slope) is not float:
        slope = check_number("negative_slope", slope)
    if not -math.inf < slope < math.inf:
        raise ValueError(f"negative_slope must be a finite number, but got {slope}")
    return None if name is None else Activation(name, slope)


def check_variant(variant: object) -> None:
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {VARIANTS}, but got {variant!r}")


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in ELEMENTS:
        advice = ": call bnkernels.revert(model) before quantising it" * str(dtype).startswith(
            "torch.q"
        )
        raise NotImplementedError(
            f"input must be float32, float16, bfloat16 or float64, but got {dtype}{advice}"
        )


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")
    if value.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor: pad it, or join its parts")


def check_memory(name: str, tensor: Tensor) -> Tensor:
    """For a tensor that a kernel is to read or write. Returns it."""
    if tensor.layout is not torch.strided:
        raise RuntimeError(f"{name} must be a strided tensor, but has layout {tensor.layout}")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
    stored = tensor.untyped_storage().nbytes()
    if not stored or not tensor.data_ptr():
        raise RuntimeError(f"{name} has no memory: its storage was freed")
    if stored < needed:
        raise RuntimeError(f"{name} needs {needed} bytes, but its storage was resized to {stored}")
    return tensor


def check_number(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.ndim == 0)):
        raise TypeError(f"{name} must be a number, but got {type(value).__name__}")
    return float(value)


def check_input(input: Tensor) -> None:
    check_tensor("input", input)
    check_dtype(input.dtype)
    if input.ndim < 2:
        raise ValueError(
            f"input must have at least 2 dimensions, but got {input.ndim}: {tuple(input.shape)}"
        )


def check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.device != input.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")


def check_like_input(name: str, tensor: Tensor, input: Tensor) -> None:
    check_device(name, tensor, input)
    if tensor.shape != input.shape:
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)}, but input has shape {tuple(input.shape)}"
        )
    if not tensor.is_floating_point():
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, but input has dtype {input.dtype}")


def check_per_channel(name: str, tensor: Tensor | None, input: Tensor) -> None:
    if tensor is None:
        return
    check_device(name, tensor, input)
    if tensor.ndim != 1 or tensor.shape[0] != input.shape[1]:
        raise RuntimeError(
            f"{name} should contain {input.shape[1]} elements, one for each channel of input, "
            f"but has shape {tuple(tensor.shape)}"
        )
    if tensor.dtype not in (torch.float32, input.dtype):
        raise RuntimeError(
            f"{name} has dtype {tensor.dtype}, but must be float32 or input's {input.dtype}"
        )


def check_saved(grad_output: Tensor, saved: Sequence[Any], activation: Activation | None) -> None:
    """A hook or `.data` can have swapped any of these since the forward."""
    x, weight, statistics, mask = saved
    check_device("grad_output", grad_output, x)
    if x.shape != grad_output.shape or x.dtype is not grad_output.dtype:
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and dtype {x.dtype}, "
            f"but the call is for {tuple(grad_output.shape)} and {grad_output.dtype}"
        )
    check_per_channel("weight", weight, x)
    if mask is not None:
        check_device("the activation's mask", mask, x)
    if isinstance(statistics, Tensor):
        check_device("the saved mean", statistics, x)
        shape = 2 + is_smooth(activation), x.shape[1]
        if statistics.shape != shape or not statistics.is_floating_point():
            raise RuntimeError(
                f"the saved mean and invstd came back with shape {tuple(statistics.shape)} and "
                f"dtype {statistics.dtype}, but were {shape} and {real_dtype(x.dtype)}"
            )


def _check_counter(norm: Norm) -> None:
    if (batches := norm.batches) is None:
        return
    check_tensor("num_batches_tracked", batches)
    if batches.dtype is torch.bool or (norm.momentum is None and batches.numel() != 1):
        raise RuntimeError(
            "num_batches_tracked must be one number, "
            f"but has dtype {batches.dtype} and shape {tuple(batches.shape)}"
        )


def _check_norm(input: Tensor, norm: Norm, values: int | None) -> None:
    """All but the per-channel tensors' shapes and types. `values` is the count per channel, or
    None if any will do."""
    mean, var = norm.running_mean, norm.running_var
    if norm.training:
        if values == 1:
            raise ValueError(
                "Expected more than 1 value per channel when training, "
                f"got input size {input.shape}"
            )
        _check_counter(norm)
        if not norm.eps > 0:
            raise ValueError(f"eps must be positive with batch statistics, but got {norm.eps}")
    elif not norm.eps >= 0:
        raise ValueError(f"eps must be non-negative, but got {norm.eps}")
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        if not norm.training:
            raise RuntimeError(f"{missing} must be defined in evaluation mode")
        if mean is not var:
            raise ValueError(
                f"give both running_mean and running_var or neither: {missing} is None"
            )
    elif (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("batch_norm is not differentiable in running_mean or running_var")


def check_all(input: Tensor, residual: Tensor | None, norm: Norm, alone: bool = True) -> None:
    """Every check that all routes share. With other processes, when it
    is not `alone`, a single value per channel is enough."""
    check_tensor("input", input)
    check_variant(norm.variant)
    if input.ndim > 1 or input.numel():
        check_input(input)
        for name, tensor in zip(Norm._fields, norm[:4]):
            check_per_channel(name, tensor, input)
    else:  # as in stock, an empty input need not have channels
        check_dtype(input.dtype)
        for name, tensor in zip(Norm._fields, norm[:4]):
            if tensor is not None:
                check_device(name, tensor, input)
    if residual is not None:
        check_like_input("residual", residual, input)
    values = input.shape[0] * math.prod(input.shape[2:])
    _check_norm(input, norm, values if alone else None)
