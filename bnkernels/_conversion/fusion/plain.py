"""The checks that a fused forward makes on every call.

A callee or a value is plain if using it runs none of the user's code. A module is unwatched if it
has no hook, and inert if calling it changes nothing but its own running statistics.
"""

from types import FunctionType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker

from ... import _activations, _torch
from ..._integrations import transformers
from ..._layers.base import Norm, is_patched
from ..._layers.classes import LAYERS
from ..._layers.frozen import FrozenLayer
from ..._layers.layer import Layer
from ..._layers.replacers import checked_getattr
from ..._ops.modes import users_mode
from ..._ops.subclasses import carries_only_metadata
from ..._patches import first_patched, is_original, place, places_of, runs_as_shipped
from ..recomputed import is_inner

ADD = torch.add if is_original(torch.add, "add") else object()
INERT_LAYERS = frozenset(
    [nn.Identity, nn.Linear, nn.Upsample]
    + [
        getattr(nn, f"{kind}{rank}d")
        for kind in ("Conv", "ConvTranspose", "AvgPool", "MaxPool", "ZeroPad", "ConstantPad")
        for rank in (1, 2, 3)
    ]
)
# The norms that may run out of order. A synchronised one may not: collectives keep their order.
LOCAL_NORMS = frozenset(cls for cls in LAYERS if not cls._norm_kind.synchronised)
# Those of them that the native steps can read by themselves.
NORMS = frozenset(cls for cls in LOCAL_NORMS if cls._norm_kind.ranks)
# Each kind of dropout, with the ranks for which it neither warns nor raises. None stands for any.
_DROPOUTS = {
    **dict.fromkeys((nn.Dropout, nn.AlphaDropout, nn.FeatureAlphaDropout)),
    **{nn.Dropout1d: (2, 3), nn.Dropout2d: (4,), nn.Dropout3d: (4, 5)},
}
_FUSED_METHODS = ("__add__", "__radd__", "__iadd__", "add", "add_", "relu", "relu_")
_SIMPLE = frozenset([type(None), bool, int, float, str])
_MISSING = object()
_CALL = place(nn.Module, "__call__")[2], place(nn.Module, "_call_impl")[2]
METHOD_PLACES = tuple(place(Tensor, name) for name in _FUSED_METHODS)

# For the native steps: the activation that they know, and what must be unpatched for each class.
RELU, RELU_TYPE = _activations.RELU, _activations.DEFINITIONS["relu"].modules[0]
RELUS = tuple(f for f in _activations.DEFINITIONS["relu"].functions if is_original(f, "relu"))
PLACES = {
    cls: (
        *((cls, name, known) for name, known in zip(("__call__", "_call_impl"), _CALL)),
        *(cast(Any, cls)._stands_in_for if cls in NORMS else places_of(cls)),
    )
    for cls in (*NORMS, *INERT_LAYERS, RELU_TYPE, nn.Sequential)
}


def has_global_hooks() -> bool:
    """Whether any hook applies to every module. Those of `summary` and of the FLOP counter only
    look, and are ignored: a checkpoint must fuse alike in both its runs, whichever is counted."""
    for hooks in _torch.GLOBAL_HOOKS:
        for hook in hooks.values():
            is_counter = type(getattr(hook, "__self__", None)) is ModuleTracker
            if not (is_counter or str(getattr(hook, "__module__", "")).startswith("bnkernels.")):
                return True
    return False


def is_all_watched() -> bool:
    """Whether a hook or a mode of the user's expects to see every layer or function."""
    return has_global_hooks() or users_mode() != ""


def has_patched_methods() -> bool:
    """Whether one of a tensor's methods that fusion stands in for is patched."""
    return first_patched(METHOD_PLACES) is not None


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a Tensor, or of a subclass that adds and activates as a Tensor does."""
    return type(value) is Tensor or (
        carries_only_metadata(value)
        and all(getattr(type(value), name) is getattr(Tensor, name) for name in _FUSED_METHODS)
    )


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would only run its class's forward, global hooks aside."""
    own = module.__dict__  # which is several times as quick to read as a module's attributes
    cls = type(module)
    return not (
        cls.__call__ is not _CALL[0]
        or cls._call_impl is not _CALL[1]
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or ("forward" in own and not is_inner(own["forward"]))
    )


def runs_our_forward(layer: Any) -> bool:
    return type(layer).forward is (
        Layer.forward if isinstance(layer, Layer) else FrozenLayer.forward
    )


def is_norm(callee: Any) -> bool:
    return (
        isinstance(callee, Norm)
        and runs_our_forward(callee)
        and callee.activation is None
        and is_unwatched(callee)
        and not is_patched(callee)
    )


def _is_inert_subclass(callee: Any) -> bool:
    """Whether it is a batch norm of the user's class, none of whose own code would run."""
    return (
        is_norm(callee)
        and not callee._norm_kind.synchronised
        and any(
            type(callee)._check_input_dim is cls._check_input_dim for cls in (*NORMS, FrozenLayer)
        )
        and all(is_read_plainly(callee, name) for name in callee._reads)
    )


def _is_sequential(cls: Any) -> bool:
    return (
        issubclass(cls, nn.Sequential)
        and cls.forward is nn.Sequential.forward
        and runs_as_shipped(cls)
        and cls.__iter__ is nn.Sequential.__iter__
    )


def may_be_identity(callee: Any) -> bool:
    """Whether it returns its input, at least in eval."""
    cls = type(callee)
    is_known = cls is nn.Identity or cls in _DROPOUTS or transformers.is_identity(cls)
    return is_known and is_unwatched(callee) and runs_as_shipped(cls)


def is_identity(callee: Any, input: Any = None) -> bool:
    if not may_be_identity(callee):
        return False
    if type(callee) not in _DROPOUTS:
        return True
    p, ranks = callee.p, _DROPOUTS[type(callee)]
    return (
        type(p) in (int, float)
        and (p == 0 or (0 < p <= 1 and callee.training is False))
        and (ranks is None or input is None or input.ndim in ranks)
    )


def inert_parts(callee: Any) -> list[nn.Module] | None:
    """The layers that a call runs, if it can change nothing but their own running statistics."""
    cls = type(callee)
    if (
        (cls in INERT_LAYERS and runs_as_shipped(cls))
        or (cls in LOCAL_NORMS and not is_patched(callee))
        or _is_inert_subclass(callee)
    ):
        return [callee] if is_unwatched(callee) else None
    if not _is_sequential(cls):
        return None
    found: list[nn.Module] = []
    for child in callee._modules.values():
        parts = inert_parts(child)
        if parts is None:
            return None
        found += parts
    return found if is_unwatched(callee) else None


def is_read_plainly(owner: Any, name: str) -> bool:
    """Whether the attribute is there, and is no property."""
    cls: Any = type(owner)
    if cls is ModuleType:
        return name in owner.__dict__
    if cls.__getattribute__ is not object.__getattribute__:
        return False
    if (of_class := getattr(cls, name, _MISSING)) is not _MISSING:
        return type(of_class) is FunctionType or type(of_class) in _SIMPLE
    own = owner.__dict__ if cls.__dictoffset__ else {}
    fallback = getattr(cls, "__getattr__", None)
    return name in own or (
        (fallback is nn.Module.__getattr__ or fallback is checked_getattr)
        and (name in own["_modules"] or name in own["_parameters"] or name in own["_buffers"])
    )


@_torch.constant
def _share_hidden_memory(*tensors: Tensor) -> bool:
    """A compiler or a transform hides the storage. A compiler calls this with the real tensors."""
    own = [*map(torch.func.debug_unwrap, tensors)]
    return all(map(_torch.has_storage, own)) and _torch.is_alias_of(*own)


def may_share_memory(tensor: Tensor, buffer: Tensor, is_registered: bool = False) -> bool:
    if not is_dynamo_compiling() and _torch.has_storage(tensor) and _torch.has_storage(buffer):
        return _torch.is_alias_of(tensor, buffer)
    if is_registered:
        return tensor is buffer or _share_hidden_memory(tensor, buffer)
    return tensor.numel() <= buffer.numel() or any(step == 0 for step in tensor.stride())


def is_apart(value: Any, layer: nn.Module, is_registered: bool = False) -> bool:
    """Whether it is None, or a plain tensor that cannot reach the layer's buffers."""
    if type(value) is not nn.Parameter and not is_plain_tensor(value):
        return value is None
    if value.layout is not torch.strided or value.is_nested:
        return False
    for buffer in layer.__dict__["_buffers"].values():
        if buffer is not None and may_share_memory(value, buffer, is_registered):
            return False
    return True


def is_tested_plainly(value: Any) -> bool:
    """Whether taking its truth, as in `if self.downsample:`, runs none of the user's code."""
    cls = type(value)
    if cls in _SIMPLE:
        return True
    length = getattr(cls, "__len__", None)
    is_usual = length is None or length is nn.Sequential.__len__
    return isinstance(value, nn.Module) and is_usual and not hasattr(cls, "__bool__")
