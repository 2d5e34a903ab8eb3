"""The methods with which a layer computes its options by stock operations alone.

A layer that was reverted with an option runs them, and TorchScript compiles them for our own
layers. So they keep to its subset of Python, where a test for an attribute must stand alone.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._fallback.forward import as_stock, epilogue, gathered
from .._kinds import Kind
from .._masks import check_no_ghosts, check_not_a_mask, real, refuse_mask


def methods_for(kind: Kind, stock_forward: Any) -> dict[str, Any]:
    """`stock_forward` computes the norm when no option is in use."""
    normalise = _with_options if "mask" in kind.options else _without_options
    return {
        "_by_stock": _by_stock,
        "_normalise_by_stock": _synchronised if kind.synchronised else normalise,
        "_in_operations": _in_operations,
        "_stock_forward": stock_forward,
    }


def has_peers(layer: Any) -> bool:
    """Whether a synchronised layer has other processes to communicate with in this call."""
    is_distributed = layer.training and dist.is_available() and dist.is_initialized()
    return is_distributed and dist.get_world_size(layer.process_group) > 1


def _by_stock(self: Any, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
    if residual is not None:
        check_not_a_mask(residual, input)
    y = self._normalise_by_stock(input, mask)
    activation = self.activation if hasattr(self, "activation") else None
    slope = float(self.negative_slope) if hasattr(self, "negative_slope") else 0.01
    return epilogue(y, None if residual is None else real(residual, mask), activation, slope)


def _without_options(self: Any, input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None:
        refuse_mask()
    return self._stock_forward(input)


def _with_options(self: Any, input: Tensor, mask: Tensor | None) -> Tensor:
    if hasattr(self, "ghost_size"):  # noqa: SIM102
        if self.ghost_size is not None:
            if mask is not None:
                check_no_ghosts(self.ghost_size)
            if self.training:
                return self._in_operations(input, self.ghost_size, None)
    return self._stock_forward(input) if mask is None else self._in_operations(input, None, mask)


def _synchronised(self: Any, input: Tensor, mask: Tensor | None) -> Tensor:
    if mask is not None and has_peers(self):
        return gathered(self._stock_forward, input, mask)
    return _with_options(self, input, mask)


def _in_operations(self: Any, input: Tensor, size: int | None, mask: Tensor | None) -> Tensor:
    """The forward of torch's batch norms, with segments or a mask."""
    self._check_input_dim(input)
    tracks, counter = self.track_running_stats, self.num_batches_tracked
    momentum = 0.0
    if self.momentum is not None:
        momentum = float(self.momentum)
    elif self.training and tracks and counter is not None:
        momentum = 1 / float(counter + 1)
    mean = self.running_mean if tracks or not self.training else None
    var = self.running_var if tracks or not self.training else None
    training = self.training or mean is None
    y = as_stock(input, mean, var, self.weight, self.bias, training, momentum, self.eps, size, mask)
    if self.training and tracks and counter is not None:
        counter.add_(1)
    return y
