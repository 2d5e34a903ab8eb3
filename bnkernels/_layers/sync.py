"""The layer that normalises over several processes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import batchnorm

from .._activations import DEFAULT_SLOPE
from .._call import Call
from .._integrations import ddp
from .._kinds import SYNC
from .._ops.normalise import by_route, normalise
from .base import standing_in_for
from .batch import BatchLayer
from .by_stock import has_peers


class SyncBatchNorm(BatchLayer, batchnorm.SyncBatchNorm):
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
        ghost_size: None = None,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats, device, dtype),
            bias=bias,
            activation=activation,
            negative_slope=negative_slope,
            variant=variant,
            ghost_size=ghost_size,
        )
        self.process_group = process_group
        ddp.allow_our_layers()

    _norm_kind = SYNC
    _stands_in_for = standing_in_for(batchnorm.SyncBatchNorm)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        ddp.allow_our_layers()

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        if not has_peers(self):
            return normalise(call, input, residual, SYNC)
        # Under a compiler, the collective runs between two graphs.
        run = torch.compiler.disable(by_route) if is_dynamo_compiling() else by_route
        return run(call, input, residual, SYNC, self.process_group or dist.group.WORLD)

    def _only_normalises(self) -> bool:
        return not self.training

    def _stock_class(self) -> type:
        return batchnorm.SyncBatchNorm
