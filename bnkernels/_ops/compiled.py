"""A call under torch.compile, and the questions that are asked for real while it traces, which
leave only their answers in the graph. Importing this imports the compiler."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern
from torch.fx.experimental.symbolic_shapes import has_static_value

from .._activations import KINDS, Activation, activate, has_bits
from .._arguments import Norm
from .._fallback import handoff
from .._runtime import launch, native
from . import observed, operators


@register_graph_pattern(
    CallFunctionVarArgs(
        [torch.ops.bnkernels.forward.default, torch.ops.bnkernels.backward.default]
    ),
    pass_dict=pass_patterns[0],  # type: ignore[arg-type]
)
def _ask_for_dense_inputs(match: Any, *_: Any, **__: Any) -> None:
    """On GPUs Inductor pads the strides of the tensors that it makes, which the kernels would have
    to copy. No tag forbids that and leaves it the choice of layout, so this marks our operators as
    it marks convolutions."""
    match.output_node().meta["dislike_padding"] = True


@torch.compiler.assume_constant_result
def warn(reason: str) -> None:
    handoff.warn(reason)


@torch.compiler.assume_constant_result
def note_recording(what: str) -> None:
    handoff.note_recording(what)


@torch.compiler.assume_constant_result
def note_activation(name: str) -> None:
    handoff.note_activation(name)


@torch.compiler.assume_constant_result
def note_patch(name: str) -> None:
    handoff.note_patch(name)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """torch 2.10 and 2.11 would trace this as always true."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def obstacle_on(device: torch.device) -> str:
    return native.obstacle_on(device)


@torch.compiler.assume_constant_result
def _larger_mask_bytes(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> int:
    backend = operators.backend_for(device)
    return max(launch.mask_bytes(backend, shape, dtype, last) for last in (False, True))


def _mask_bytes(input: Tensor) -> int:
    """Enough for either layout, and for the byte that says which it was."""
    if not input.is_cpu:  # reading that byte would wait for the device
        return 0
    if all(has_static_value(size) for size in input.shape):
        sizes = tuple(int(size) for size in input.shape)
        return _larger_mask_bytes(sizes, input.dtype, input.device) + 1
    return most_mask_bytes(input.shape)


def most_mask_bytes(shape: Sequence[int]) -> int:
    """Enough for any plan, for shapes that are not known until run time."""
    return math.prod(shape) + 4096


def _hides_its_sign(activation: Activation) -> bool:
    """Then the output cannot stand in for the mask."""
    return KINDS[activation.name].leaks and activation.slope < 0


def batch_norm(input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    """Leaves the layout to the compiler."""
    activation = norm.activation
    mask_bytes = _mask_bytes(input) if has_bits(activation) else 0
    if activation is not None and _hides_its_sign(activation) and mask_bytes == 0:
        note_activation(activation.name)
        return activate(batch_norm(input, residual, norm._replace(activation=None)), *activation)
    return observed.call(input, residual, norm, None, mask_bytes)[0]
