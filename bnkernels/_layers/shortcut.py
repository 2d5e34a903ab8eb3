"""The native way of an ordinary call, in csrc/bindings/shortcut.h. Any other gets None."""

import sys
from typing import Any

from torch import nn

from .. import _torch
from .._masks import with_own_mask
from .._ops import node
from .._ops.saved import unpack
from .._runtime import native
from .._runtime.native import backends
from .staying import enforce

# It reads these from here.
__all__ = ["RANKS", "backends", "enforce", "node", "unpack", "with_own_mask"]

RANKS = {
    nn.BatchNorm1d._check_input_dim: (2, 3),
    nn.BatchNorm2d._check_input_dim: (4,),
    nn.BatchNorm3d._check_input_dim: (5,),
    nn.SyncBatchNorm._check_input_dim: (2, 3, 4, 5),
}
shortcut: Any = None if _torch.KERNELS in _torch.lacks else native.Shortcut(sys.modules[__name__])
of_layer, of_call = (getattr(shortcut, name, lambda *_: None) for name in ("of_layer", "of_call"))
if shortcut:
    _torch.replace_methods(node.BatchNorm, shortcut.forward, native.as_method(shortcut.backward))
