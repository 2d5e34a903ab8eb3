"""Sets up the native fast path, csrc/bindings/fast_path.h. `of_layer` and `of_call` run an ordinary
call, and return None for any other."""

import contextlib
import sys
from typing import Any

import torch

from .. import _torch
from .._dispatch import small_planes
from .._kinds import KINDS
from .._masks import with_own_mask
from .._ops import node
from .._ops.modes import users_mode
from .._ops.saved import unpack
from .._probes import PLAIN, probe
from .._runtime import native
from .._runtime.native import backends
from .freezing import enforce
from .replacers import checked_getattr

# It reads these from here.
__all__ = [
    "RANKS",
    "backends",
    "checked_getattr",
    "enforce",
    "node",
    "small_planes",
    "unpack",
    "users_mode",
    "with_own_mask",
]

# The ranks that each of torch's checks of an input accepts, so that the check need not be called.
RANKS = {
    cls._check_input_dim: ranks for kind in KINDS for cls, ranks in zip(kind.classes, kind.ranks)
}

fast_path: Any = None
# If native code cannot read this torch's tensors, the probe of that says so at the first call.
with contextlib.suppress(Exception):
    fast_path = None if _torch.KERNELS in _torch.lacks else native.FastPath(sys.modules[__name__])
of_layer, of_call = (getattr(fast_path, name, lambda *_: None) for name in ("of_layer", "of_call"))
if fast_path:
    _torch.replace_methods(node.BatchNorm, fast_path.forward, native.as_method(fast_path.backward))


@probe("autograd node")
def _saves_as_usual() -> bool:
    """The node's native forward sets the attribute behind `save_for_backward`."""
    x, y = torch.ones(1, **PLAIN, requires_grad=True), torch.zeros(1, **PLAIN)
    saved, state = (x, None, None), object()
    made: Any = node.apply(x, None, None, None, (y, state, saved)).grad_fn
    is_kept = made.state is state and made.saved_tensors[0] is x
    return is_kept and made.needs_input_grad[:4] == (True, False, False, False)


native.NEEDED.append(_saves_as_usual)
