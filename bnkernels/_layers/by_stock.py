"""A layer's methods in stock operations, for TorchScript and for a layer that was reverted.

TorchScript leaves out a branch only if its test stands alone.
"""

from typing import Any

from torch import Tensor

from .._fallback import padding, segments
from .._fallback.handoff import epilogue
from .._fallback.segments import Size
from .._masks import Maybe, check_no_ghosts, check_not_a_mask, real, refuse_for_instances


def forward(self: Any, input: Tensor, residual: Maybe, mask: Maybe) -> Tensor:
    if residual is not None:
        check_not_a_mask(residual, input)
    y = self._stock_forward(input) if mask is None else self._masked_forward(input, mask)
    # TorchScript sees no attribute of the class, which is where converted layers find their slope.
    slope = float(self.negative_slope) if hasattr(self, "negative_slope") else 0.01
    return epilogue(y, None if residual is None else real(residual, mask), self.activation, slope)


def with_ghosts(self: Any, input: Tensor) -> Tensor:
    """The forward of torch's batch norms, with a `ghost_size`. `_whole_batch` is torch's own."""
    if hasattr(self, "ghost_size"):  # noqa: SIM102
        if self.ghost_size is not None:  # noqa: SIM102
            if self.training:
                return self._in_parts(input, self.ghost_size, None)
    return self._whole_batch(input)


def with_mask(self: Any, input: Tensor, mask: Tensor) -> Tensor:
    if hasattr(self, "ghost_size"):
        check_no_ghosts(self.ghost_size)
    return self._in_parts(input, None, mask)


def refusing_mask(self: Any, input: Tensor, mask: Tensor) -> Tensor:
    refuse_for_instances()
    return input


def in_parts(self: Any, input: Tensor, size: Size, mask: Maybe) -> Tensor:
    """Reads the attributes as stock does."""
    self._check_input_dim(input)
    tracks, counter = self.track_running_stats, self.num_batches_tracked
    momentum = 0.0
    if self.momentum is not None:
        momentum = float(self.momentum)
    elif self.training and tracks and counter is not None:
        momentum = 1 / float(counter + 1)
    mean = self.running_mean if tracks or not self.training else None
    var = self.running_var if tracks or not self.training else None
    weight, bias, training = self.weight, self.bias, self.training or mean is None
    if size is None:
        y = padding.as_stock(input, mask, mean, var, weight, bias, training, momentum, self.eps)
    else:
        y = segments.as_stock(input, size, mean, var, weight, bias, momentum, self.eps)
    if self.training and tracks and counter is not None:
        counter.add_(1)
    return y
