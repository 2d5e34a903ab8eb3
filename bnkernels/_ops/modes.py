"""Finds a `TorchFunctionMode` of the user's. It may change what `F.batch_norm` or an activation
returns, as quantisation tools do, so those functions must then be called."""

from torch.compiler import is_dynamo_compiling

from .. import _torch
from .recompute.saved import all_hooks


def users_mode() -> str:
    """The name of its class, or nothing. torch's own modes, such as the default device's, only
    fill in arguments or record."""
    name = ""
    if is_dynamo_compiling() or _torch.has_function_mode():  # which torch 2.10 cannot trace
        for mode in _torch.function_modes():
            if not type(mode).__module__.startswith("torch."):
                name = type(mode).__name__
    if is_dynamo_compiling() or _torch.lacks or _torch.top_hooks(False) is None:
        return name
    # A checkpoint's repeat must save the same tensors as its first run. But a mode that was around
    # all of that run is not around the repeat, so each checkpoint notes what its calls have seen.
    for checkpoint, is_repeat in _torch.checkpoints_among(reversed(all_hooks())):
        seen = vars(checkpoint).setdefault("_bnkernels_modes", set())
        if not is_repeat:
            seen.add(name)
        elif "" not in seen:
            name = name or min(seen, default="")
    return name
