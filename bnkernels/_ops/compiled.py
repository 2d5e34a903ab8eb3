"""A call that torch.compile traces."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .._activations import DEFINITIONS, PIECEWISE_LINEAR, activate
from .._call import Call
from .._fallback import notices
from .._runtime import launch, native
from . import operators
from .recompute.block import is_asked_of_compiler


@_torch.constant
def _prepare_inductor() -> None:
    ours = torch.ops.bnkernels
    _torch.ask_for_dense_inputs(*(getattr(ours, name).default for name in operators.ARGUMENTS))


@_torch.constant
def _bytes_for_either_layout(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, segment_size: int | None
) -> int:
    launcher = native.launcher_for(device)
    return max(
        launch.bytes_of_bits(launcher, shape, dtype, last, segment_size) for last in (False, True)
    )


def _bytes_of_bits(input: Tensor, segment_size: int | None) -> int:
    """Enough for either layout, and for the byte that says which it was."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    if not input.is_cpu:  # reading that byte would wait for the device
        return 0
    if all(has_static_value(size) for size in (*input.shape, segment_size or 0)):
        sizes = tuple(int(size) for size in input.shape)
        return _bytes_for_either_layout(sizes, input.dtype, input.device, segment_size) + 1
    return most_bytes_of_bits(input.shape, segment_size is not None)


def most_bytes_of_bits(shape: Sequence[int], has_segments: bool = False) -> int:
    """Enough for any plan, for shapes that are not known until run time."""
    return math.prod(shape) * (2 if has_segments else 1) + 4096


def batch_norm(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    """Records our operator, and leaves the choice of layout to the compiler."""
    _prepare_inductor()
    name, slope = call.activation, call.negative_slope
    size = _bytes_of_bits(input, call.segment_size) if name in PIECEWISE_LINEAR else 0
    # With a negative slope the output does not show which values passed.
    if name is not None and DEFINITIONS[name].leaks and slope < 0 and size == 0:
        notices.note_activation(name)
        return activate(batch_norm(call._replace(activation=None), input, residual), name, slope)
    recomputes = torch.is_grad_enabled() and is_asked_of_compiler()
    recomputes = recomputes and not _torch.debugs_checkpoints()  # no compiled checkpoint can be
    if recomputes and (residual is None or torch.ops.bnkernels.noted(residual, False).numel()):
        output = _recomputed(call, input, residual, size)
    else:
        output = operators.run_forward(call, input, residual, size, None)[0]
        recomputes = recomputes and name == "relu"  # whose output stock saves too
    if recomputes:
        torch.ops.bnkernels.noted(output, True)
    return output


def _noted(tensor: Tensor, notes: bool) -> Tensor:
    """Notes that an output may serve as the residual of one that is rebuilt, or asks whether a
    tensor is such an output, unchanged. Any other could be written to before the backward reads it.

    This runs while the compiler traces, on its fake tensors. The answer is the result's size, and
    since nothing reads the result, the operator is gone from the compiled code.
    """
    if notes:
        vars(tensor)["_bnkernels_version"] = _torch.version_of(tensor)
    is_unchanged = vars(tensor).get("_bnkernels_version") == _torch.version_of(tensor)
    return tensor.new_empty(int(is_unchanged))


operators.library.define("noted(Tensor tensor, bool notes) -> Tensor")
operators.library.impl("noted", lambda t, _: t.new_empty(0), "CompositeExplicitAutograd")
torch.library.register_fake("bnkernels::noted", _noted, lib=operators.library)


def _recomputed(call: Call, input: Tensor, residual: Tensor | None, bytes_of_bits: int) -> Tensor:
    """Records the two passes apart. Only the writing pass is inside a checkpoint, which makes the
    compiler repeat it in the backward, and not save its results."""
    ours, settings = torch.ops.bnkernels, operators.as_text(call)
    weight, bias = (None if t is None else t.detach() for t in (call.weight, call.bias))
    to_sum = operators.as_text(call._replace(activation=None))
    statistics = ours.statistics(input.detach(), weight, bias, call.mask, to_sum)
    operators.update_running(call, input, statistics)
    # The compiler saves a tensor that goes straight from one checkpoint into the next, as a block's
    # output would into the next block's add. So it passes through a view, which `write` undoes.
    stacked = None if residual is None else residual.to(input.dtype).unsqueeze(0)

    def write(x: Tensor) -> Tensor:
        tensors = call.weight, call.bias, call.mask, statistics
        return ours.write(x, stacked, *tensors, bytes_of_bits, settings)[0]

    return checkpoint(write, input, use_reentrant=False, preserve_rng_state=False)
