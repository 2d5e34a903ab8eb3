"""The classes that `convert` generates for a subclass of a stock norm."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._call import PER_CHANNEL
from .._fallback import notices
from .._formulas import Formula
from .._integrations import ddp, timm
from .._kinds import formula_of, has_torchs_forward, kind_of
from .._layers.base import Norm, by_patch, is_patched, original_of, standing_in_for
from .._layers.classes import OF_ANY_RANK, OURS
from .._layers.frozen import FrozenLayer
from .._layers.group import ForeignGroupNorm
from .._layers.layer import Layer
from .._layers.sync import SyncBatchNorm
from .._runtime.verdicts import natively
from .derived import Blueprint, Parts, derive, makers
from .fusion import sequences
from .fusion.meaning import activation_of
from .fusion.plain import followers_of, is_all_watched, is_identity

_followers_of = natively(followers_of)


def _foreign_formula(cls: Any) -> Formula | None:
    return Formula() if timm.is_group_norm(cls) else formula_of(cls)


def takes_options(cls: type[nn.Module]) -> bool:
    """Whether converting a norm of this class makes it a `Layer`."""
    return not (kind_of(cls).always_frozen or _foreign_formula(cls))  # type: ignore[union-attr]


def can_stand_in_for(cls: type[nn.Module]) -> bool:
    """Whether we know what the forward of this norm computes."""
    return cls in OURS or has_torchs_forward(cls) or timm.is_norm_act(cls) or not takes_options(cls)


def class_for(stock: type[nn.Module], sync: bool, fuse: bool) -> Any:
    kind: Any = kind_of(stock)
    if kind.always_frozen:
        return derive(Blueprint("frozen", stock, fuse and timm.is_frozen_norm_act(stock)))
    if formula := _foreign_formula(stock):
        return derive(Blueprint("foreign_group", stock, fuse and bool(formula.followers)))
    if stock in OURS and (not sync or kind.synchronised):
        return OURS[stock]
    return derive(Blueprint("layer", stock, (sync, fuse and timm.is_norm_act(stock))))


def _forward_with_followers() -> Any:
    """The forward of other people's layers, which may contain their dropout and activation."""

    def forward(self: Any, x: Tensor) -> Tensor:
        is_plain = type(x) is Tensor and not is_dynamo_compiling()
        if is_plain and _followers_of(self) is not None and not is_all_watched():
            return sequences.run_natively((self,), x)  # as a sequence of one, with no more Python
        if not issubclass(type(self), Norm):  # a wrapper has kept this method past `revert`
            return type(self).forward(self, x)
        if is_patched(self):
            return by_patch(self, x)
        if not isinstance(x, Tensor) and not isinstance(self, Layer):  # as under torch.fx
            notices.note_choice(f"tracing records PyTorch's own {self._norm_kind.name}")
            return original_of(self).forward(self, x)
        followers = [getattr(self, name) for name in self._followers]
        if self._fuses and isinstance(x, Tensor) and not is_all_watched():
            activation = activation_of(followers[-1])
            if activation is not None and all(is_identity(each, x) for each in followers[:-1]):
                return self._normalise(x, None, activation)
        x = self._normalise(x, None, None)
        for follower in followers:
            x = follower(x)
        return x

    vars(forward)["calls_followers"] = True  # for `runs_our_forward`
    return forward


# TorchScript compiles different code for the two.
layers_forward, foreign_forward = _forward_with_followers(), _forward_with_followers()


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


def _make_foreign(base: Any, fuse: bool) -> Parts:
    """A frozen batch norm, or a group norm with its own forward. If a pickle is loaded where that
    forward is no longer the same, the layer is left to it."""
    kind, formula = kind_of(base), _foreign_formula(base)
    if kind is None or not (kind.always_frozen or formula):
        return (), {}
    formula = formula or Formula(followers=timm.FOLLOWERS * timm.is_frozen_norm_act(base))
    attributes = {
        "forward": foreign_forward,
        "_stands_in_for": standing_in_for(base),
        "_followers": formula.followers,
        "_fuses": fuse and bool(formula.followers),
        "__repr__": _repr_like(base),
    }
    if formula.eps is not None:
        attributes |= {"_literal_eps": formula.eps, "_reads": PER_CHANNEL}
    return (FrozenLayer if kind.always_frozen else ForeignGroupNorm,), attributes


def _make_layer(base: Any, details: tuple[bool, bool]) -> Parts:
    sync, fuse = details
    if sync:
        ddp.allow_our_layers()
    attributes: dict[str, Any] = {"forward": Layer.forward}
    if timm.is_norm_act(base):
        attributes = {"forward": layers_forward, "_followers": timm.FOLLOWERS, "_fuses": fuse}
    attributes |= for_lazy_layer(base, lambda cls: class_for(cls, sync, fuse))
    if sync and base in OURS:
        attributes["_get_name"] = lambda self: "SyncBatchNorm"
    else:
        attributes["_stands_in_for"] = standing_in_for(base)
    if base.__repr__ is not nn.Module.__repr__:
        attributes["__repr__"] = _repr_like(base)
    nearest = next(ours for cls in base.__mro__ if (ours := (OURS | OF_ANY_RANK).get(cls)))
    return (SyncBatchNorm if sync else nearest,), attributes


makers["frozen"] = makers["foreign_group"] = _make_foreign
makers["layer"] = _make_layer
