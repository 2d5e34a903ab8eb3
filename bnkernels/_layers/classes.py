"""Which of our classes stands in for each of torch's."""

from typing import Any

from .batch import BatchLayer, BatchNorm1d, BatchNorm2d, BatchNorm3d
from .group import GroupNorm
from .instance import InstanceLayer, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .sync import SyncBatchNorm

LAYERS: tuple[Any, ...] = (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    SyncBatchNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    GroupNorm,
)
STOCK: dict[type, Any] = {ours: ours._stands_in_for[0][0] for ours in LAYERS}
OURS = {stock: ours for ours, stock in STOCK.items()}
# For a user's class that derives from one of torch's base classes directly.
OF_ANY_RANK = {layer._norm_kind.base: layer for layer in (BatchLayer, InstanceLayer)}

for _layer in LAYERS:  # pickles then name the public class, wherever a later release defines it
    _layer.__module__ = "bnkernels"
