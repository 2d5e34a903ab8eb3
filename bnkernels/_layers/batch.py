"""The batch norm layers."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.modules import batchnorm

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import check_ghost_size, check_number
from .._call import BUFFERS, Call
from .._kinds import BATCH
from .base import original_of, standing_in_for
from .layer import Layer
from .replacers import checked_getattr


class BatchLayer(Layer, batchnorm._BatchNorm):
    """It takes the arguments of torch's batch norms, the options of a `Layer`, and one more.

    Args:
        ghost_size: In training, each run of this many samples is normalised by its own statistics.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        variant: str = "auto",
        ghost_size: int | None = None,
    ) -> None:
        newer = {} if bias else {"bias": False}  # torch has this argument from 2.13
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            device=device,
            dtype=dtype,
            **newer,
        )
        self.activation, self.variant = activation, variant
        self.negative_slope, self.ghost_size = negative_slope, ghost_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "ghost_size":
            value = check_ghost_size(value, self._norm_kind.synchronised)
        super().__setattr__(name, value)

    __getattr__ = checked_getattr
    _norm_kind = BATCH
    _reads = *Layer._reads, *BUFFERS, "training", "track_running_stats", "momentum", "ghost_size"
    ghost_size = cast("int | None", None)  # for a converted layer, and an earlier release's pickle

    def _by_patch(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        if self.training and self.ghost_size is not None:
            raise RuntimeError(
                f"{original_of(self).__name__}.forward or a function that it calls was replaced, "
                f"and the replacement would ignore ghost_size={self.ghost_size}: remove one of them"
            )
        return super()._by_patch(input, residual, mask)

    def _call(self, activation: Activation | None) -> Call:
        """Reads the attributes as stock does."""
        tracks, momentum = self.track_running_stats, self.momentum
        mean, var = (
            (self.running_mean, self.running_var) if tracks or not self.training else (None, None)
        )
        counter = self.num_batches_tracked if tracks and self.training else None
        if momentum is not None or counter is None:
            momentum = 0.0 if momentum is None else check_number("momentum", momentum)
        return self._call_with(
            activation,
            running_mean=mean,
            running_var=var,
            num_batches_tracked=counter,
            training=bool(self.training) or (mean is None and var is None),
            momentum=momentum,
            segment_size=check_ghost_size(self.ghost_size) if self.training else None,
        )

    def _stock_class(self) -> type:
        return super()._stock_class() if self.ghost_size is None else self._own_class()

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", ghost_size={self.ghost_size}" if self.ghost_size else "")


class BatchNorm1d(BatchLayer, batchnorm.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(batchnorm.BatchNorm1d)


class BatchNorm2d(BatchLayer, batchnorm.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(batchnorm.BatchNorm2d)


class BatchNorm3d(BatchLayer, batchnorm.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(batchnorm.BatchNorm3d)
