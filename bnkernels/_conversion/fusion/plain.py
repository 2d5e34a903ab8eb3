"""The checks that a fused forward makes on every call.

A callee or a value is plain if using it runs none of the user's code. A module is unwatched if it
has no hook, and inert if calling it changes nothing but its own running statistics.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker

from ... import _torch
from ..._integrations import transformers
from ..._layers.base import CONSTANT_TYPES, Norm, is_patched, is_read_plainly
from ..._layers.classes import LAYERS
from ..._layers.frozen import FrozenLayer
from ..._layers.layer import Layer
from ..._ops.modes import users_mode
from ..._ops.subclasses import carries_only_metadata
from ..._patches import first_patched, is_original, place, runs_as_shipped
from ..._runtime import native
from ..._runtime.verdicts import remembered
from ..derived import unfused_class
from ..recomputed import is_inner
from . import wrappers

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
# Those whose `_check_input_dim` calls no further method.
_SIMPLE_NORMS = *(cls for cls in LOCAL_NORMS if len(cls._norm_kind.methods) == 1), FrozenLayer
# Each kind of dropout, with the ranks for which it neither warns nor raises. None stands for any.
_DROPOUTS = {
    **dict.fromkeys((nn.Dropout, nn.AlphaDropout, nn.FeatureAlphaDropout)),
    **{nn.Dropout1d: (2, 3), nn.Dropout2d: (4,), nn.Dropout3d: (4, 5)},
}
_FUSED_METHODS = ("__add__", "__radd__", "__iadd__", "add", "add_", "relu", "relu_")
_CALL = place(nn.Module, "__call__")[2], place(nn.Module, "_call_impl")[2]


def has_global_hooks() -> bool:
    """Whether any hook applies to every module. Those of `summary` and of the FLOP counter only
    look, and are ignored: a checkpoint must fuse alike in both its runs, whichever is counted."""
    for hooks in _torch.GLOBAL_HOOKS:
        for hook in hooks.values():
            is_counter = type(getattr(hook, "__self__", None)) is ModuleTracker
            if not (is_counter or str(getattr(hook, "__module__", "")).startswith("bnkernels.")):
                return True
    return False


# While these functions give these answers, no hook or mode is watching. In a backward this may be a
# checkpoint's repeat, which must do as its first run did.
IF_UNWATCHED = (
    (functools.partial(any, _torch.GLOBAL_HOOKS), False),
    (_torch.has_function_mode, False),
    (_torch.backward_number, -1),
)


def is_all_watched() -> bool:
    """Whether a hook or a mode of the user's expects to see every layer or function."""
    if not is_dynamo_compiling() and native.all_hold(IF_UNWATCHED):
        return False
    return has_global_hooks() or users_mode() != ""


class _Methods:
    """Those of a tensor's methods that fusion stands in for."""

    _stands_in_for = tuple(place(Tensor, name) for name in _FUSED_METHODS)


METHODS = _Methods()
is_any_patched = remembered(lambda methods: first_patched(methods._stands_in_for) is not None)


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a Tensor, or of a subclass that adds and activates as a Tensor does."""
    return type(value) is Tensor or (
        carries_only_metadata(value)
        and all(getattr(type(value), name) is getattr(Tensor, name) for name in _FUSED_METHODS)
    )


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would only run its class's forward, global hooks aside."""
    own, cls = module.__dict__, type(module)
    return not (
        cls.__call__ is not _CALL[0]
        or cls._call_impl is not _CALL[1]
        or any(own[table] for table in _torch.HOOKS)
        or ("forward" in own and not is_inner(own["forward"]))
    )


def runs_our_forward(layer: Any) -> bool:
    forward = type(layer).forward
    return forward is Layer.forward or hasattr(forward, "calls_followers")


@remembered
def followers_of(callee: Any) -> tuple[Any, ...] | None:
    """For a norm that may wait, what its own forward goes on to call. None for anything else."""
    if not (isinstance(callee, Norm) and runs_our_forward(callee) and is_unwatched(callee)):
        return None
    names = callee._followers
    has_activation = isinstance(callee, Layer) and not (
        is_read_plainly(callee, "activation") and callee.activation is None
    )
    if has_activation or is_patched(callee) or (len(names) > 0 and not callee._fuses):
        return None
    is_plain = all(is_read_plainly(callee, name) for name in names)
    return tuple(getattr(callee, name) for name in names) if is_plain else None


@remembered
def is_norm(callee: Any) -> bool:
    """Whether it is a norm that may wait, and does nothing else."""
    return followers_of(callee) == ()


def _is_inert_subclass(callee: Any) -> bool:
    """Whether it is a norm of the user's class, none of whose own code would run."""
    return (
        followers_of(callee) is not None
        and not callee._norm_kind.synchronised
        and any(type(callee)._check_input_dim is cls._check_input_dim for cls in _SIMPLE_NORMS)
        and all(is_read_plainly(callee, name) for name in callee._reads)
    )


def is_sequence(module: Any) -> bool:
    """Whether it only calls its children in turn, be it fused or not."""
    if not isinstance(module, nn.Sequential):
        return False
    cls = unfused_class(module)
    is_usual = cls.forward is nn.Sequential.forward and cls.__iter__ is nn.Sequential.__iter__
    return is_usual and runs_as_shipped(cls)


@remembered
def contents_if_inert(callee: Any) -> tuple[Any, ...] | None:
    """An inert layer's parameters, buffers and followers, or the children of a module that only
    calls them in turn."""
    cls = type(callee)
    if (
        (cls in INERT_LAYERS and runs_as_shipped(cls))
        or (cls in LOCAL_NORMS and not is_patched(callee))
        or _is_inert_subclass(callee)
    ):
        tensors = *callee._parameters.values(), *callee._buffers.values()
        contents = *tensors, *(followers_of(callee) or ())
    elif is_sequence(callee) and None not in callee._modules.values():
        contents = (*callee._modules.values(),)
    elif wrappers.has_end(callee) and not (end := wrappers.end_of(callee))[1]:
        contents = (*wrappers.parts_in(callee, end[0]),)
    else:
        return None
    return contents if is_unwatched(callee) else None


@remembered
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


@remembered
def does_nothing(callee: Any) -> bool:
    """Whether it is an identity for an input of any rank."""
    return is_identity(callee) and _DROPOUTS.get(type(callee)) is None


def inert_parts(callee: Any) -> list[nn.Module] | None:
    """The layers that a call runs, if it can change nothing but their own running statistics."""
    contents = contents_if_inert(callee)
    if contents is None:
        return None
    found = [callee]
    for child in (each for each in contents if not (each is None or isinstance(each, Tensor))):
        parts = inert_parts(child)
        if parts is None:
            return None
        found += parts
    return found


@remembered
def attribute(owner: Any, name: str) -> Any:
    """Its value, or NotImplemented if reading it may run the user's code."""
    return getattr(owner, name) if is_read_plainly(owner, name) else NotImplemented


@_torch.constant
def _share_hidden_memory(*tensors: Tensor) -> bool:
    """A compiler or a transform hides the storage. A compiler calls this with the real tensors."""
    own = [*map(torch.func.debug_unwrap, tensors)]
    return all(map(_torch.has_storage, own)) and _torch.is_alias_of(*own)


def _may_share_memory(tensor: Tensor, buffer: Tensor, is_registered: bool) -> bool:
    if not is_dynamo_compiling() and _torch.has_storage(tensor) and _torch.has_storage(buffer):
        return _torch.is_alias_of(tensor, buffer)
    if is_registered:
        return tensor is buffer or _share_hidden_memory(tensor, buffer)
    return tensor.numel() <= buffer.numel() or any(step == 0 for step in tensor.stride())


def are_apart(values: Sequence[Any], layer: nn.Module, are_registered: bool = False) -> bool:
    """Whether each is None, or a plain tensor that cannot reach the layer's buffers."""
    buffers = (*layer.__dict__["_buffers"].values(),)
    for tensor in (value for value in values if value is not None):
        is_plain = type(tensor) is nn.Parameter or is_plain_tensor(tensor)
        if not is_plain or tensor.layout is not torch.strided or tensor.is_nested:
            return False
        if any(b is not None and _may_share_memory(tensor, b, are_registered) for b in buffers):
            return False
    return True


def is_tested_plainly(value: Any) -> bool:
    """Whether taking its truth, as in `if self.downsample:`, runs none of the user's code."""
    cls = type(value)
    if cls in CONSTANT_TYPES:
        return True
    length = getattr(cls, "__len__", None)
    is_usual = length is None or length is nn.Sequential.__len__
    return isinstance(value, nn.Module) and is_usual and not hasattr(cls, "__bool__")
