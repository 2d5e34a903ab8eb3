"""The instance norm layers: a batch norm whose segments are single samples."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import instancenorm

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import check_number
from .._call import PER_CHANNEL, Call
from .._fallback.forward import with_input_bias
from .._kinds import INSTANCE
from .base import standing_in_for
from .functional import by_instance
from .layer import Layer


class InstanceLayer(Layer, instancenorm._InstanceNorm):
    """It takes the arguments of torch's instance norms, and the options of a `Layer`."""

    _norm_kind = INSTANCE
    _reads = *Layer._reads, *PER_CHANNEL, "training", "track_running_stats", "momentum"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        variant: str = "auto",
    ) -> None:
        newer = {} if bias else {"bias": False}  # torch has this argument from 2.13
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **newer
        )
        self.activation, self.variant = activation, variant
        self.negative_slope = negative_slope

    def _call(self, activation: Activation | None) -> Call:
        """Reads the attributes as stock does, which counts no batches."""
        training = bool(self.training or not self.track_running_stats)
        return self._call_with(
            activation,
            running_mean=self.running_mean,
            running_var=self.running_var,
            training=training,
            momentum=0.0 if self.momentum is None else check_number("momentum", self.momentum),
            segment_size=1 if training else None,
        )

    def _has_usual_shape(self, input: Tensor) -> bool:
        return input.ndim == self._get_no_batch_dim() + 1 and input.shape[1] == self.num_features

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        axis = input.ndim - self._get_no_batch_dim()
        if (channels := input.shape[axis]) != self.num_features:
            if self.affine:
                raise ValueError(
                    f"expected input's size at dim={axis} to match num_features "
                    f"({self.num_features}), but got: {channels}."
                )
            warnings.warn(
                f"input's size at dim={axis} does not match num_features, "
                "which does no harm since affine=False",
                stacklevel=2,
            )
        if axis != 0:
            return by_instance(call, input, residual)
        input, call = with_input_bias(input, call.input_bias), call._replace(input_bias=None)
        residual = residual.unsqueeze(0) if isinstance(residual, Tensor) else residual
        return by_instance(call, input.unsqueeze(0), residual).squeeze(0)


class InstanceNorm1d(InstanceLayer, instancenorm.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d`, computing `activation(instance_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(instancenorm.InstanceNorm1d)


class InstanceNorm2d(InstanceLayer, instancenorm.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d`, computing `activation(instance_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(instancenorm.InstanceNorm2d)


class InstanceNorm3d(InstanceLayer, instancenorm.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d`, computing `activation(instance_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(instancenorm.InstanceNorm3d)
