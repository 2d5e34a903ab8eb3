"""The one description of a call, from the layer to the launcher, and what its backward needs.

Native code finds the fields of `Call` and `State` by name.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._activations import DEFAULT_SLOPE


class Call(NamedTuple):
    """All but the input and the residual. Most fields are named as the layer's attributes."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None  # if this call advances it
    mask: Tensor | None = None  # true where a position is real; `_masks.py` has its shapes
    # Added to the input first: the bias that fusion has taken from a convolution. In instance and
    # group norm it may have a row for each sample.
    input_bias: Tensor | None = None
    training: bool = True  # normalise by the batch's statistics
    momentum: float | None = 0.0  # None: a cumulative average, which needs the counter
    eps: float = 1e-5
    activation: str | None = None
    negative_slope: float = DEFAULT_SLOPE
    variant: str = "auto"
    # The samples in each segment, which has statistics of its own; the remainder joins the last.
    segment_size: int | None = None
    # The weight and the bias have a row for each segment. So may the running statistics in eval,
    # which is how an earlier output is rebuilt.
    by_segment: bool = False
    num_groups: int | None = None  # in group norm: of adjacent channels, which share statistics
    cumulative: bool = False  # `momentum` was None, and has been worked out from the counter
    masks_residual: bool = True  # false for an add that fusion found, which reaches padding too


TENSORS = tuple(name for name, kind in Call.__annotations__.items() if kind == Tensor | None)
PER_CHANNEL = "weight", "bias", "running_mean", "running_var"
BUFFERS = "running_mean", "running_var", "num_batches_tracked"

# The rows of a call's statistics, each of which is [segments, channels]. Before any residual or
# activation, the output is (input - mean) * scale + shift. The variance is unbiased. A group's
# channels repeat its mean and variance. The mean is that of the input, without any input bias.
MEAN, SCALE, SHIFT, INVSTD, VARIANCE = ROWS = range(5)


class State(NamedTuple):
    """What a forward leaves for its backward, beside the tensors that autograd saves."""

    call: Call
    launcher: Any  # that ran the kernels, or None if PyTorch did the work
    statistics: Tensor
    channels_last: bool | None  # the layout that the kernels took; None if a compiler hides it
    peers: Any = None  # the process group of a synchronised call
    bits: Tensor | None = None  # the activation's, if a saved-tensor hook could spoil them


Saved = tuple[Tensor | None, ...]  # the input, the weight and the activation's bits
LEAVES = "input", "residual", "weight", "bias", "input_bias"  # what a call may give gradients to
Gradients = tuple[Tensor | None, ...]  # of those
Result = tuple[Tensor, Any, Any]  # the output; and for a backward, the bits and the State


class Exchange(NamedTuple):
    """One half of a synchronised call."""

    records: Tensor  # float64: this process's, to fill, or else everyone's, to merge
    process: int | None = None  # None for the first half


def tensors_of(call: Call, names: tuple[str, ...] = TENSORS) -> list[Any]:
    return [getattr(call, name) for name in names]


def taking(call: Call, input_bias: Tensor | None) -> Call:
    return call if input_bias is None else call._replace(input_bias=input_bias)


def segments_of(call: Call, input: Tensor) -> int:
    size = call.segment_size
    if size == 1:  # also for an empty batch, and in a form that torch 2.10 can compile
        return input.shape[0]
    return 1 if size is None else torch.sym_max(input.shape[0] // size, 1)  # type: ignore[return-value]


def with_momentum_on_host(call: Call) -> Call:
    """A cumulative average reads the counter, as stock does."""
    if call.momentum is not None:
        return call
    assert call.num_batches_tracked is not None
    return call._replace(momentum=1 / float(call.num_batches_tracked + 1), cumulative=True)
