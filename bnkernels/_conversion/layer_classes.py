"""The classes that `convert` generates for a subclass of a stock norm."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._integrations import ddp, timm
from .._kinds import has_torchs_forward, kind_of
from .._layers.base import Norm, by_patch, is_patched, standing_in_for
from .._layers.classes import OF_ANY_RANK, OURS
from .._layers.frozen import FrozenLayer
from .._layers.layer import Layer
from .._layers.sync import SyncBatchNorm
from .derived import Blueprint, Parts, derive, makers
from .fusion.meaning import activation_of
from .fusion.plain import is_all_watched, is_identity


def can_stand_in_for(cls: type[nn.Module]) -> bool:
    """Whether we know what the forward of this norm computes."""
    kind: Any = kind_of(cls)
    return kind.always_frozen or cls in OURS or has_torchs_forward(cls) or timm.is_norm_act(cls)


def class_for(stock: type[nn.Module], sync: bool, fuse: bool) -> Any:
    kind: Any = kind_of(stock)
    if kind.always_frozen:
        return derive(Blueprint("frozen", stock, fuse and timm.is_frozen_norm_act(stock)))
    if stock in OURS and (not sync or kind.synchronised):
        return OURS[stock]
    return derive(Blueprint("layer", stock, (sync, fuse and timm.is_norm_act(stock))))


def _timms_forward() -> Any:
    """The forward of timm's layers, which contain their dropout and their activation."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not issubclass(type(self), Norm):  # a wrapper has kept this method past `revert`
            return type(self).forward(self, x)
        if is_patched(self):
            return by_patch(self, x)
        drop, act = self.drop, self.act
        if self._fuses and isinstance(x, Tensor) and not is_all_watched() and is_identity(drop, x):
            activation = activation_of(act)
            if activation is not None:
                return self._normalise(x, None, activation)
        return act(drop(self._normalise(x, None, None)))

    return forward


norm_drop_act, frozen_drop_act = _timms_forward(), _timms_forward()


def _repr_like(base: Any) -> Any:
    return lambda self: "bnkernels." + base.__repr__(self).removeprefix("bnkernels.")


def for_lazy_layer(base: Any, replacement_for: Callable[[Any], type]) -> dict[str, Any]:
    """A lazy layer changes its class at its first call, and must then keep what we have added."""
    if not getattr(base, "cls_to_become", None):
        return {}

    def initialize_parameters(
        self: Any, input: Any, residual: Any = None, mask: Any = None
    ) -> None:
        base.initialize_parameters(self, input)  # torch passes all the arguments of that call

    return {
        "cls_to_become": replacement_for(base.cls_to_become),
        "initialize_parameters": initialize_parameters,
    }


def _make_frozen(base: Any, fuse: bool) -> Parts:
    has_act = timm.is_frozen_norm_act(base)
    return (FrozenLayer,), {
        "forward": frozen_drop_act if has_act else FrozenLayer.forward,
        "_stands_in_for": standing_in_for(base),
        "_fuses": fuse,
        "__repr__": _repr_like(base),
    }


def _make_layer(base: Any, details: tuple[bool, bool]) -> Parts:
    sync, fuse = details
    if sync:
        ddp.allow_our_layers()
    attributes: dict[str, Any] = {"forward": Layer.forward}
    if timm.is_norm_act(base):
        attributes = {"forward": norm_drop_act, "_fuses": fuse}
    attributes |= for_lazy_layer(base, lambda cls: class_for(cls, sync, fuse))
    if sync and base in OURS:
        attributes["_get_name"] = lambda self: "SyncBatchNorm"
    else:
        attributes["_stands_in_for"] = standing_in_for(base)
    if base.__repr__ is not nn.Module.__repr__:
        attributes["__repr__"] = _repr_like(base)
    nearest = next(ours for cls in base.__mro__ if (ours := (OURS | OF_ANY_RANK).get(cls)))
    return (SyncBatchNorm if sync else nearest,), attributes


makers["frozen"] = _make_frozen
makers["layer"] = _make_layer
