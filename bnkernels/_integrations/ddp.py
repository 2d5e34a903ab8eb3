"""DDP refuses every instance of `nn.SyncBatchNorm` on the CPU, where ours does run."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def allow_our_layers() -> None:
    """Narrows that check to stock's layers. It is called once one of ours exists."""
    refuse = DistributedDataParallel._passing_sync_batchnorm_handle

    @functools.wraps(refuse)
    def refuse_only_stock(self: Any, module: nn.Module) -> None:
        for layer in module.modules():
            if isinstance(layer, nn.SyncBatchNorm) and not getattr(layer, "_synchronises", False):
                refuse(self, layer)

    DistributedDataParallel._passing_sync_batchnorm_handle = refuse_only_stock  # type: ignore[method-assign]
