"""The layer that normalises over several processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._activations import DEFAULT_SLOPE
from .._arguments import Norm
from .._integrations import ddp
from .._ops import synchronised
from .modules import Layer
from .patches import standing_in_for


class SyncBatchNorm(Layer, nn.SyncBatchNorm):
    """`torch.nn.SyncBatchNorm` for any torch.distributed backend, gloo on the CPU included."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        variant: str = "auto",
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats, device, dtype),
            bias=bias,
            activation=activation,
            negative_slope=negative_slope,
            variant=variant,
        )
        self.process_group = process_group

    _synchronises = True
    _stands_in_for = standing_in_for(nn.SyncBatchNorm)

    def __new__(cls, *_: Any, **__: Any) -> "SyncBatchNorm":
        ddp.allow_our_layers()  # a layer that is unpickled runs no constructor
        return super().__new__(cls)

    def _has_peers(self) -> bool:
        return (
            self.training
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size(self.process_group) > 1
        )

    def _synchronise(self, input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
        group = self.process_group
        if torch.compiler.is_dynamo_compiling():  # the collective runs between two graphs
            return torch._disable_dynamo(synchronised.normalise)(input, residual, norm, group)
        return synchronised.normalise(input, residual, norm, group)

    def _stock_class(self) -> type:
        return nn.SyncBatchNorm
