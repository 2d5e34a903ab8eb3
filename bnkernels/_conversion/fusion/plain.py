"""Tests, made on every call, of whether a callee or a value is as plain as it looks: whether using
it runs none of the user's code and changes nothing."""

import operator
from types import FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _has_storage
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _every
from torch.utils.module_tracker import ModuleTracker

from ... import _activations
from ..._layers import frozen
from ..._layers.frozen import Frozen
from ..._layers.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, Layer
from ..._layers.patches import is_patched

OURS = (Layer, Frozen)
RELU, RELUS = _activations.RELU, _activations.KINDS["relu"].functions  # for the native steps
ADD = torch.add
GLOBAL_HOOKS = (
    *(_every._global_forward_hooks, _every._global_forward_pre_hooks),
    *(_every._global_backward_hooks, _every._global_backward_pre_hooks),
)
OPERATORS = {
    name: getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg"),
        *("eq", "ne", "lt", "le", "gt", "ge", "getitem"),
    )
}
_INERT_FUNCTIONS = (
    *(F.pad, F.interpolate, F.avg_pool1d, F.avg_pool2d, F.avg_pool3d),
    *(F.max_pool1d, F.max_pool2d, F.max_pool3d, torch.cat, *OPERATORS.values()),
)
INERT_LAYERS = frozenset(
    [nn.Identity, nn.Linear, nn.Upsample]
    + [
        getattr(nn, f"{kind}{rank}d")
        for kind in ("Conv", "ConvTranspose", "AvgPool", "MaxPool", "ZeroPad", "ConstantPad")
        for rank in (1, 2, 3)
    ]
)
# With their inputs' ranks. SyncBatchNorm is not here: collectives must keep their order.
NORMS = {BatchNorm1d: (2, 3), BatchNorm2d: (4,), BatchNorm3d: (5,)}
_READ_BY_A_NORM = (
    *("weight", "bias", "running_mean", "running_var", "num_batches_tracked"),
    *("training", "track_running_stats", "momentum", "eps"),
)
_SIMPLE = frozenset([type(None), type(...), bool, int, float, str, torch.Size])
_CONTAINERS = frozenset([nn.Sequential, nn.ModuleList, nn.ModuleDict])
_OF_A_CONTAINER = ("__bool__", "__len__", "__getitem__", "__eq__")
_TENSOR_FACTS = frozenset(["shape", "ndim", "dtype", "device"])
_MISSING = object()


def has_global_hooks() -> bool:
    """Those of the FLOP counter's tracker only label operations, and do not count. A checkpoint
    must fuse alike in both directions, whichever is being counted."""
    for hooks in GLOBAL_HOOKS:
        for hook in hooks.values():
            if type(getattr(hook, "__self__", None)) is not ModuleTracker:
                return True
    return False


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would only run its class's forward, global hooks aside."""
    own = module.__dict__  # which is several times as quick to read as a module's attributes
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def _is_called_as_usual(cls: Any, forward: Any) -> bool:
    return (
        cls.forward is forward
        and cls.__call__ is nn.Module.__call__
        and cls._call_impl is nn.Module._call_impl
    )


def is_norm(callee: Any) -> bool:
    return (
        isinstance(callee, OURS)
        and _is_called_as_usual(
            type(callee), Layer.forward if isinstance(callee, Layer) else Frozen.forward
        )
        and callee.activation is None
        and is_unwatched(callee)
        and not is_patched(callee)
    )


def _is_inert_subclass(callee: Any) -> bool:
    """A batch norm of the user's, none of whose own code would run."""
    if isinstance(callee, Frozen):
        return is_norm(callee) and all(is_read_plainly(callee, n) for n in (*frozen.STATE, "eps"))
    return (
        is_norm(callee)
        and not callee._synchronises
        and any(type(callee)._check_input_dim is cls._check_input_dim for cls in NORMS)
        and all(is_read_plainly(callee, name) for name in _READ_BY_A_NORM)
    )


def _is_sequential(cls: Any) -> bool:
    return (
        issubclass(cls, nn.Sequential)
        and _is_called_as_usual(cls, nn.Sequential.forward)
        and cls.__iter__ is nn.Sequential.__iter__
    )


def is_identity(callee: Any) -> bool:
    return type(callee) is nn.Identity and is_unwatched(callee)


def inert_parts(callee: Any) -> list[nn.Module] | None:
    """The layers that a call runs, if it can change nothing but their own running statistics."""
    cls = type(callee)
    if (
        cls in INERT_LAYERS
        or (cls in NORMS and not is_patched(callee))
        or _is_inert_subclass(callee)
    ):
        return [callee] if is_unwatched(callee) else None
    if not _is_sequential(cls):
        return [] if any(callee is function for function in _INERT_FUNCTIONS) else None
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
    if cls is Tensor or cls is nn.Parameter:
        return name in _TENSOR_FACTS or type(getattr(cls, name, None)) is MethodDescriptorType
    if cls.__getattribute__ is not object.__getattribute__:
        return False
    if (of_class := getattr(cls, name, _MISSING)) is not _MISSING:
        return type(of_class) is FunctionType or type(of_class) in _SIMPLE
    own = owner.__dict__ if cls.__dictoffset__ else {}
    return name in own or (
        getattr(cls, "__getattr__", None) is nn.Module.__getattr__
        and (name in own["_modules"] or name in own["_parameters"] or name in own["_buffers"])
    )


def may_share_memory(tensor: Tensor, buffer: Tensor, is_registered: bool = False) -> bool:
    if not is_dynamo_compiling() and _has_storage(tensor) and _has_storage(buffer):
        return torch._C._is_alias_of(tensor, buffer)  # type: ignore[attr-defined]
    if is_registered:  # a compiler or a transform hides the storage
        return tensor is buffer
    return tensor.numel() <= buffer.numel() or any(step == 0 for step in tensor.stride())


def is_apart(value: Any, layer: nn.Module, is_registered: bool = False) -> bool:
    """Whether operations on the value are torch's or Python's own, and cannot reach the layer's
    buffers."""
    cls = type(value)
    if cls is Tensor or cls is nn.Parameter:
        if value.layout is not torch.strided or value.is_nested:
            return False
        for buffer in layer.__dict__["_buffers"].values():
            if buffer is not None and may_share_memory(value, buffer, is_registered):
                return False
        return True
    if cls is tuple or cls is list:
        return all(is_apart(item, layer, is_registered) for item in value)
    if cls is dict:
        return is_apart(list(value.values()), layer, is_registered)
    if cls is slice:
        return is_apart((value.start, value.stop, value.step), layer)
    if cls in _SIMPLE or cls in _CONTAINERS or cls in INERT_LAYERS:
        return True
    return _is_sequential(cls) and all(  # as for `if self.downsample:`
        getattr(cls, name, None) is getattr(nn.Sequential, name, None) for name in _OF_A_CONTAINER
    )
