"""A call that torch.compile traces."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .._activations import DEFINITIONS, PIECEWISE_LINEAR
from .._call import BUFFERS, Call, tensors_of
from .._dispatch.gpu.tiling import LONGEST_RAGGED_PLANE, VECTOR_BYTES
from .._runtime import launch, native
from . import inductor, operators
from .recompute.block import is_asked_of_compiler
from .recompute.output import SPACING


@_torch.constant
def _exact_bytes_of_bits(device: torch.device, *problem: Any) -> int:
    return launch.bytes_of_bits(native.launcher_for(device), *problem)


def _bytes_of_bits(input: Tensor, last: bool, segment_size: int | None) -> int:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    if all(has_static_value(size) for size in (*input.shape, segment_size or 0)):
        sizes = tuple(int(size) for size in input.shape)
        return _exact_bytes_of_bits(input.device, sizes, input.dtype, last, segment_size)
    vector = None if input.is_cpu else VECTOR_BYTES // input.itemsize
    return most_bytes_of_bits(input.shape, last, segment_size is not None, vector)


def most_bytes_of_bits(shape: Any, last: bool, has_segments: bool, vector: int | None) -> int:
    """Enough for any plan, for shapes that are not known until run time. A GPU has a byte for each
    `vector` of elements, unless it must take them singly."""
    elements, (samples, channels, *plane) = math.prod(shape), shape
    if vector is None or elements >= LONGEST_RAGGED_PLANE:
        return elements * (2 if has_segments else 1) + 4096
    if last or not plane:
        return (elements if channels % vector else elements // vector) + 4096
    return elements // vector + samples * channels * vector + 4096


def _has_bits(call: Call, input: Tensor, residual: Tensor | None) -> bool:
    """Without them the output is saved, and the compiler applies the activation's derivative. After
    a residual that moves fewer bytes: its pass also adds up the gradients that meet there, and its
    result is the residual's gradient. But with a negative slope, the output hides what passed.
    On the CPU the bits cost next to nothing, and the output stays free to be changed."""
    if call.activation not in PIECEWISE_LINEAR:
        return False
    is_hidden = DEFINITIONS[call.activation].leaks and call.negative_slope < 0
    return residual is None or is_hidden or input.is_cpu


def _moves_in_kernel(call: Call) -> bool:
    """Whether the operator moves the running statistics. A momentum that changes would compile it
    anew each time, and a backward that repeats it would need the buffers as they were."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if call.running_mean is None and call.num_batches_tracked is None:
        return False
    # With dynamic=True every number starts as a symbol, so the default is asked for by its value.
    is_constant = call.momentum is None or has_static_value(call.momentum) or call.momentum == 0.1
    return call.training and is_constant and not _torch.may_repeat_in_backward()


def batch_norm(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    """Records our operators."""
    inductor.prepare()
    ours, size, last = torch.ops.bnkernels, 0, None
    if _has_bits(call, input, residual):
        last = input.ndim in (4, 5) and not input.is_contiguous() and bool(input.stride(1) == 1)
        size = _bytes_of_bits(input, last, call.segment_size)
        if input.ndim == 4 and not last:  # for which Inductor may choose channels-last
            size = max(size, _bytes_of_bits(input, True, call.segment_size))
    recomputes = torch.is_grad_enabled() and is_asked_of_compiler()
    recomputes = recomputes and not _torch.debugs_checkpoints()  # no compiled checkpoint can be
    # This output's place in its chain, from 1. It is 0 if the residual cannot be relied on.
    place = 1
    if recomputes and residual is not None:
        before = ours.noted(residual, 0).numel()
        place = before and before + 1
    # The compiler would rebuild a whole chain at once. So every few outputs, one is kept.
    if recomputes and 0 < place <= SPACING:
        output = _recomputed(call, input, residual, size, last)
    elif _moves_in_kernel(call):
        residual = None if residual is None else residual.to(input.dtype)
        tensors = call.weight, call.bias, call.mask, *tensors_of(call, BUFFERS)
        settings = operators.as_text(call, last, moves=True)
        output = ours.train(input, residual, *tensors, None, size, settings)[0]
    else:
        output = operators.run_forward(call, input, residual, size, last)[0]
    if recomputes and (place or call.activation == "relu"):  # whose output stock saves too
        ours.noted(output, place if 0 < place <= SPACING else 1)
    return output


def _noted(tensor: Tensor, place: int) -> Tensor:
    """Notes an output's place in its chain, or with 0 asks for it. The answer is 0 unless the
    tensor is such an output, unchanged. Any other could change before the backward reads it.

    This runs while the compiler traces, on its fake tensors. The answer is the result's size, and
    since nothing reads the result, the operator is gone from the compiled code.
    """
    if place:
        vars(tensor)["_bnkernels_place"] = {_torch.version_of(tensor): place}
    by_version = vars(tensor).get("_bnkernels_place", {})
    return tensor.new_empty(by_version.get(_torch.version_of(tensor), 0))


operators.library.define("noted(Tensor tensor, int place) -> Tensor")
operators.library.impl("noted", lambda t, _: t.new_empty(0), "CompositeExplicitAutograd")
torch.library.register_fake("bnkernels::noted", _noted, lib=operators.library)


def _recomputed(call: Call, input: Tensor, residual: Any, bytes_of_bits: int, last: Any) -> Tensor:
    """Records the two passes apart. Only the writing pass is inside a checkpoint, which makes the
    compiler repeat it in the backward, and not save its results."""
    ours, moves = torch.ops.bnkernels, _moves_in_kernel(call)
    weight, bias = (None if t is None else t.detach() for t in (call.weight, call.bias))
    buffers = tensors_of(call, BUFFERS) if moves else [None] * 3
    to_sum = operators.as_text(call._replace(activation=None), moves=moves)
    summing = ours.statistics_ if moves else ours.statistics
    statistics = summing(input.detach(), weight, bias, call.mask, *buffers, to_sum)
    if not moves:
        operators.update_running(call, input, statistics)
    # The compiler saves a tensor that goes straight from one checkpoint into the next, as a block's
    # output would into the next block's add. So it passes through a view, which `write` undoes.
    stacked = None if residual is None else residual.to(input.dtype).unsqueeze(0)

    def write(x: Tensor) -> Tensor:
        tensors = call.weight, call.bias, call.mask, statistics
        return ours.write(x, stacked, *tensors, bytes_of_bits, operators.as_text(call, last))[0]

    return checkpoint(write, input, use_reentrant=False, preserve_rng_state=False)
