"""The types and layouts of a call's arguments, and the errors for those that are wrong."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _torch
from ._activations import DEFINITIONS
from ._call import PER_CHANNEL, Call, Saved, segments_of, tensors_of
from ._dispatch import VARIANTS
from ._masks import check_mask, check_not_a_mask, what_a_mask_is

ELEMENTS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def with_vectors(call: Call, input: Tensor) -> Call:
    """Stock counts a per-channel tensor's elements, whatever its axes, so view each as a vector.
    Its group norm does not."""
    if call.num_groups is not None:
        return call
    for name, tensor in zip(PER_CHANNEL, tensors_of(call, PER_CHANNEL)):
        if isinstance(tensor, Tensor) and tensor.ndim != 1 and not tensor.is_nested:
            if call.by_segment and tensor.ndim == 2:
                continue
            is_viewable = tensor.squeeze().ndim < 2 or tensor.is_contiguous()
            if is_viewable and input.shape[1:2] == (tensor.numel(),):
                call = call._replace(**{name: tensor.view(-1)})  # type: ignore[arg-type]
    return call


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums and statistics are kept for an input of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def layout_for(rank: int, channels_last: bool | None) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def layout_of(tensor: Tensor) -> torch.memory_format:
    """The layout in which the kernels read this tensor, and write their output."""
    if tensor.is_contiguous() or tensor.ndim not in (4, 5):
        return torch.contiguous_format
    last = layout_for(tensor.ndim, True)
    return last if tensor.is_contiguous(memory_format=last) else _torch.suggested_layout(tensor)


def is_channels_last(tensor: Tensor) -> bool:
    return layout_of(tensor) != torch.contiguous_format


def check_activation(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in DEFINITIONS):
        known = ", ".join(map(repr, DEFINITIONS))
        raise ValueError(f"activation must be None or one of {known}, but got {name!r}")


def check_slope(slope: Any) -> float:
    if not -math.inf < (slope := check_number("negative_slope", slope)) < math.inf:
        raise ValueError(f"negative_slope must be a finite number, but got {slope}")
    return slope


def check_variant(variant: object) -> None:
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {VARIANTS}, but got {variant!r}")


def check_ghost_size(size: Any, synchronises: bool = False) -> int | None:
    if size is None:
        return None
    if type(size) is bool or not isinstance(size, numbers.Integral) or not 0 < int(size) < 2**63:
        raise ValueError(f"ghost_size must be a positive integer or None, but got {size!r}")
    if synchronises:
        raise ValueError(
            "ghost_size cannot be used with sync=True or SyncBatchNorm: "
            "one splits the batch, and the other joins those of all processes"
        )
    return int(size)


def check_num_groups(count: Any, channels: int | None = None) -> int:
    is_tensor = isinstance(count, Tensor) and count.ndim == 0 and not count.is_floating_point()
    if not (is_tensor or isinstance(count, (numbers.Integral, torch.SymInt))):
        raise TypeError(f"num_groups must be an integer, but got {type(count).__name__}")
    if int(count) < 1:
        raise RuntimeError(f"Expected num_groups to be greater than 0, got {count}")
    if channels is not None and channels % int(count):
        raise RuntimeError(
            "Expected number of channels in input to be divisible by num_groups, "
            f"but got {channels} channels and num_groups={count}"
        )
    return int(count)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in ELEMENTS:
        is_quantised = str(dtype).startswith("torch.q")
        advice = ": call bnkernels.revert(model) before quantising it" if is_quantised else ""
        raise NotImplementedError(
            f"input must be float32, float16, bfloat16 or float64, but got {dtype}{advice}"
        )


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, but got {type(value).__name__}")
    if value.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor: pad it, or join its parts")


def check_memory(name: str, tensor: Tensor) -> Tensor:
    """Raises unless every element of the tensor lies in its storage. Returns the tensor."""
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
    if type(value) is float:  # which a compiler may have made a symbol
        return value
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


def check_residual_and_mask(input: Tensor, residual: Any, mask: Any) -> None:
    """That neither is given in the other's place, and that the mask fits."""
    if isinstance(residual, Tensor):
        check_not_a_mask(residual, input)
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}: {what_a_mask_is(input)}")
    check_tensor("mask", mask)
    check_mask(mask, input)


def check_per_channel(
    name: str, tensor: Tensor | None, input: Tensor, rows: int | None = None
) -> None:
    """With `rows`, it may also be a matrix of that many."""
    if tensor is None:
        return
    check_device(name, tensor, input)
    leading = (rows,) if rows is not None and tensor.ndim == 2 else ()
    if tensor.shape != (*leading, input.shape[1]):
        raise RuntimeError(
            f"{name} should contain {input.shape[1]} elements, one for each channel of input, "
            f"but has shape {tuple(tensor.shape)}"
        )
    if tensor.dtype not in (torch.float32, input.dtype):
        raise RuntimeError(
            f"{name} has dtype {tensor.dtype}, but must be float32 or input's {input.dtype}"
        )


def check_saved(grad_output: Tensor, saved: Saved) -> None:
    """Raises if a saved tensor no longer fits the gradient, as after a hook has replaced it."""
    x, weight, bits = saved
    x = grad_output if x is None else x
    check_device("grad_output", grad_output, x)
    if x.shape != grad_output.shape or x.dtype is not grad_output.dtype:
        raise RuntimeError(
            f"input has shape {tuple(x.shape)} and dtype {x.dtype}, "
            f"but the call is for {tuple(grad_output.shape)} and {grad_output.dtype}"
        )
    check_per_channel("weight", weight, x, x.shape[0])
    if bits is not None:
        check_device("the activation's bits", bits, x)


def _check_counter(call: Call) -> None:
    if (batches := call.num_batches_tracked) is None:
        return
    check_tensor("num_batches_tracked", batches)
    if batches.dtype is torch.bool or (call.momentum is None and batches.numel() != 1):
        raise RuntimeError(
            "num_batches_tracked must be one number, "
            f"but has dtype {batches.dtype} and shape {tuple(batches.shape)}"
        )


def _check_settings(input: Tensor, call: Call, values: int | None) -> None:
    """All but the per-channel tensors' shapes and types. `values` is the count per channel, or
    None if any will do."""
    mean, var = call.running_mean, call.running_var
    if call.training:
        if call.segment_size == 1 and call.num_groups is None and math.prod(input.shape[2:]) == 1:
            raise ValueError(
                "Expected more than 1 spatial element when training, "
                f"got input size {input.shape}: "
                "in instance norm and with ghost_size=1, each sample has statistics of its own"
            )
        if values == 1:
            raise ValueError(
                "Expected more than 1 value per channel when training, "
                f"got input size {input.shape}"
            )
        _check_counter(call)
        if not (call.eps > 0 or (call.num_groups is not None and call.eps < 0)):  # as in stock
            raise ValueError(f"eps must be positive with batch statistics, but got {call.eps}")
    elif not call.eps >= 0:
        raise ValueError(f"eps must be non-negative, but got {call.eps}")
    if mean is None or var is None:
        missing = "running_mean" if mean is None else "running_var"
        if not call.training:
            raise RuntimeError(f"{missing} must be defined in evaluation mode")
        if mean is not var:
            raise ValueError(
                f"give both running_mean and running_var or neither: {missing} is None"
            )
    elif (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("batch_norm is not differentiable in running_mean or running_var")


def check_options(input: Tensor, residual: Tensor | None, call: Call) -> None:
    """The arguments that stock lacks."""
    check_activation(call.activation)
    check_variant(call.variant)
    check_residual_and_mask(input, residual, call.mask)
    if residual is not None:
        check_like_input("residual", residual, input)


def _check_can_be_saved(input: Tensor, residual: Tensor | None, call: Call) -> None:
    """Autograd would refuse it only after the kernel had moved the running statistics."""
    if is_dynamo_compiling() or not (call.training and torch.is_grad_enabled()):
        return
    if any(t is not None and t.requires_grad for t in (input, residual, call.weight, call.bias)):
        for name, tensor in (("input", input), ("weight", call.weight)):
            if tensor is not None and tensor.is_inference():
                raise RuntimeError(
                    f"Inference tensors cannot be saved for backward: {name} was made under "
                    "inference_mode, so clone() it first"
                )


def check_all(input: Tensor, residual: Tensor | None, call: Call, alone: bool = True) -> None:
    """Every check that all routes share. With other processes or a mask, one value per channel will
    do."""
    check_tensor("input", input)
    if input.ndim > 1 or input.numel() or call.mask is not None or call.num_groups is not None:
        check_input(input)
        rows = segments_of(call, input) if call.by_segment else None
        for name, tensor in zip(PER_CHANNEL, tensors_of(call, PER_CHANNEL)):
            check_per_channel(name, tensor, input, rows)
    else:  # as in stock, an empty input need not have channels
        check_dtype(input.dtype)
        for name, tensor in zip(PER_CHANNEL, tensors_of(call, PER_CHANNEL)):
            if tensor is not None:
                check_device(name, tensor, input)
    check_options(input, residual, call)
    values = input.shape[0] * math.prod(input.shape[2:])
    if call.num_groups is not None:
        values *= input.shape[1] // check_num_groups(call.num_groups, input.shape[1])
    _check_settings(input, call, values if alone and call.mask is None else None)
    _check_can_be_saved(input, residual, call)
