"""DDP refuses every instance of `nn.SyncBatchNorm` on the CPU, where ours does run."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._kinds import is_synchronised
from .._torch import DDP_CHECK


@functools.cache
def allow_our_layers() -> None:
    """Narrows that check to stock's layers. It is called once one of ours exists."""
    refuse: Any = getattr(DistributedDataParallel, DDP_CHECK, None)

    @functools.wraps(refuse)
    def refuse_only_stock(self: Any, module: nn.Module) -> None:
        for layer in module.modules():
            if is_synchronised(layer) and not hasattr(layer, "_norm_kind"):
                refuse(self, layer)

    if refuse is not None:
        setattr(DistributedDataParallel, DDP_CHECK, refuse_only_stock)
