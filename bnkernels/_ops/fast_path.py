"""Sets up the native fast path, csrc/bindings/fast_path.h, and tells it which calls are ordinary.
That header describes the functions. Each returns None if this torch cannot have the fast path."""

import contextlib
import functools
from typing import Any

import torch

from .. import _torch
from .._probes import PLAIN, probe
from .._runtime import native
from . import checkpoints, node
from .modes import users_mode
from .recompute.saved import unpack
from .subclasses import PLAIN_TYPES

_dual_level = functools.partial(getattr, _torch.forward_ad, _torch.DUAL_LEVEL)
path: Any = None
# If native code cannot read this torch's tensors, the probe of that says so at the first call.
with contextlib.suppress(Exception):
    if _torch.KERNELS not in _torch.lacks:
        path = native.FastPath(
            plain_types=PLAIN_TYPES,
            # Each of these is a function, and the answer that it gives for an ordinary call.
            of_any_call=[
                (_torch.dispatch_modes, 0),
                (_torch.is_in_transform, False),
                (_dual_level, -1),
            ],
            of_any_forward=[(_torch.is_tracing_quickly, False)],
            of_moving_forward=checkpoints.OUTSIDE_ANY,  # one that moves running statistics
            users_mode=users_mode,
            unpack=unpack,
            backends=native.backends,
            apply=node.apply,
            saves_input=node.saves_input,
            gradients_of=node.gradients_of,
        )
run, run_layer, fits = (
    getattr(path, name, lambda *_: None) for name in ("run", "run_layer", "fits")
)
if path:
    _torch.replace_methods(node.BatchNorm, path.forward, native.as_method(path.backward))


@probe("autograd node")
def _saves_as_usual() -> bool:
    """The node's native forward sets the attribute behind `save_for_backward`."""
    x, y = torch.ones(1, **PLAIN, requires_grad=True), torch.zeros(1, **PLAIN)
    saved, state = (x, None, None), object()
    made: Any = node.apply(x, None, None, None, None, (y, state, saved)).grad_fn
    is_kept = made.state is state and made.saved_tensors[0] is x
    return is_kept and made.needs_input_grad[:2] == (True, False)


native.NEEDED.append(_saves_as_usual)
