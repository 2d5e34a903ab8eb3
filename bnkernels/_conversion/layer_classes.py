"""Which of our classes stands in for each class of batch norm or instance norm."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._fallback.padding import gathered
from .._integrations import ddp, opacus, timm, torchvision
from .._layers import by_stock, freezing
from .._layers.batch import BatchLayer, BatchNorm1d, BatchNorm2d, BatchNorm3d
from .._layers.frozen import Frozen
from .._layers.instance import InstanceLayer, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .._layers.layer import Layer, as_stock_forward, has_torchs_forward
from .._layers.patches import by_patch, is_patched, standing_in_for
from .._layers.signature import in_front_of
from .._layers.sync import SyncBatchNorm
from .._masks import Maybe
from .derived import Blueprint, StandIn, derive, makers
from .fusion.meaning import activation_of
from .fusion.plain import is_all_watched, is_identity

OURS: dict[type, type[Layer]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    nn.InstanceNorm1d: InstanceNorm1d,
    nn.InstanceNorm2d: InstanceNorm2d,
    nn.InstanceNorm3d: InstanceNorm3d,
}
STOCK: dict[type, type] = {ours: stock for stock, ours in OURS.items()}


def is_frozen_class(cls: type[nn.Module]) -> bool:
    return torchvision.is_frozen_norm(cls) or timm.is_frozen_norm_act(cls)


def frozen_class_for(stock: type[nn.Module], fuse: bool) -> type[Frozen]:
    return derive(Blueprint("frozen", stock, fuse and timm.is_frozen_norm_act(stock)))


def can_stand_in_for(cls: type[nn.Module]) -> bool:
    return cls in OURS or has_torchs_forward(cls) or timm.is_norm_act(cls)


def class_for(stock: type[nn.Module], sync: bool, fuse: bool) -> type[Layer]:
    if stock in OURS and (not sync or stock is nn.SyncBatchNorm):
        return OURS[stock]
    return derive(Blueprint("layer", stock, (sync, fuse and timm.is_norm_act(stock))))


def _norm_drop_act(self: Any, x: Tensor) -> Tensor:
    if not issubclass(type(self), (Layer, Frozen)):  # a wrapper has kept `forward` past `revert`
        return type(self).forward(self, x)
    if is_patched(self):
        return by_patch(self, x)
    drop, act = self.drop, self.act
    if self._fuses and isinstance(x, Tensor) and not is_all_watched() and is_identity(drop, x):
        activation = activation_of(act)
        if activation is not None:
            return self._normalise(x, None, activation)
    return act(drop(self._normalise(x, None, None)))


def _timm_forward(self: Any, x: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return self.act(self.drop(self._stock_forward(x)))
    else:
        return _norm_drop_act(self, x)


def _frozen_timm_forward(self: Any, x: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return self._stock_forward(x)
    else:
        return _norm_drop_act(self, x)


_timm_forward.__name__ = _frozen_timm_forward.__name__ = "forward"  # as for a fused Sequential


def _repr_like(base: Any) -> Any:
    return lambda self: "bnkernels." + base.__repr__(self).removeprefix("bnkernels.")


def _from_input_alone(lazy: Any) -> Any:
    """torch hands a lazy layer's `initialize_parameters` all the arguments of its first call."""
    return lambda self, input, residual=None, mask=None: lazy.initialize_parameters(self, input)


def _make_frozen(base: Any, fuse: bool) -> tuple[tuple[type, ...], dict[str, Any]]:
    forward = _frozen_timm_forward if timm.is_frozen_norm_act(base) else Frozen.forward
    stock = as_stock_forward(base.forward)
    attributes = {"forward": forward, "_stock_forward": stock, "_fuses": fuse}
    attributes |= {"_stands_in_for": standing_in_for(base), "__repr__": _repr_like(base)}
    return (Frozen,), attributes


def _make_layer(base: Any, details: tuple[bool, bool]) -> tuple[tuple[type, ...], dict[str, Any]]:
    sync, fuse = details
    if sync:
        ddp.allow_our_layers()
    of_any_rank = BatchLayer if issubclass(base, _BatchNorm) else InstanceLayer
    nearest = next((OURS[cls] for cls in base.__mro__ if cls in OURS), of_any_rank)
    attributes: dict[str, Any] = {"forward": Layer.forward}
    if timm.is_norm_act(base):
        attributes = {"forward": _timm_forward, "_fuses": fuse}
    if getattr(base, "cls_to_become", None):  # a lazy layer, which changes class at its first call
        attributes["cls_to_become"] = class_for(base.cls_to_become, sync, fuse)
        attributes["initialize_parameters"] = _from_input_alone(base)
    if sync and base in OURS:
        attributes["_get_name"] = lambda self: "SyncBatchNorm"
    else:
        attributes["_stands_in_for"] = standing_in_for(base)
    if base.__repr__ is not nn.Module.__repr__:
        attributes["__repr__"] = _repr_like(base)
    return (SyncBatchNorm if sync else nearest,), attributes


def _with_epilogue(base: Any, stock_forward: Any) -> dict[str, Any]:
    """A stock layer's methods for an activation, a residual and a mask."""

    def forward(self: Any, input: Tensor, residual: Maybe = None, mask: Maybe = None) -> Tensor:
        if not torch.jit.is_scripting():
            freezing.enforce(self)
        return self._by_stock(input, residual, mask)

    whole = forward

    @in_front_of(whole)  # type: ignore[no-redef]
    def forward(self: Any, input: Tensor, *others: Any, **options: Any) -> Tensor:
        return whole(self, input, *others, **options)

    ours = BatchLayer if issubclass(base, _BatchNorm) else InstanceLayer
    names = "_by_stock", "_masked_forward", "_whole_batch", "_in_parts", "named_modules"
    names += ("__getattr__",)  # type: ignore[assignment]
    methods = {name: getattr(ours, name) for name in names if hasattr(ours, name)}
    methods |= {"forward": forward, "_stock_forward": as_stock_forward(stock_forward)}
    if issubclass(base, nn.SyncBatchNorm) or stock_forward is nn.SyncBatchNorm.forward:
        methods["_masked_forward"] = _synchronised_with_mask
    if getattr(base, "cls_to_become", None):
        methods["initialize_parameters"] = _from_input_alone(base)
    return methods | {"_stays_in_eval": True}


def _make_stock_with_epilogue(base: Any, _: None) -> tuple[tuple[type, ...], dict[str, Any]]:
    attributes = _with_epilogue(base, base.forward)
    attributes["_stock_forward"] = StandIn(base, "forward", attributes["_stock_forward"])
    if getattr(base, "cls_to_become", None):
        attributes["cls_to_become"] = stock_class_for(base.cls_to_become, False, True)
    return (), attributes


def _synchronised_with_mask(self: Any, input: Tensor, mask: Tensor) -> Tensor:
    is_distributed = self.training and dist.is_available() and dist.is_initialized()
    if is_distributed and dist.get_world_size(self.process_group) > 1:
        return gathered(self._stock_forward, input, mask)
    return self._in_parts(input, None, mask)


def _synchronised_norm_drop_act(self: Any, x: Tensor) -> Tensor:
    return self.act(self.drop(nn.SyncBatchNorm.forward(self, x)))


def _make_stock_synchronised(
    base: Any, has_epilogue: bool
) -> tuple[tuple[type, ...], dict[str, Any]]:
    """What `revert` makes of a subclass that was synchronised."""
    forward = _synchronised_norm_drop_act if timm.is_norm_act(base) else nn.SyncBatchNorm.forward
    attributes: Any = _with_epilogue(base, forward) if has_epilogue else {"forward": forward}
    if getattr(base, "cls_to_become", None):
        attributes["cls_to_become"] = stock_class_for(base.cls_to_become, True, has_epilogue)
    return (nn.SyncBatchNorm,), attributes | {"named_modules": opacus.named_modules}


def _ghosts_drop_act(self: Any, x: Tensor) -> Tensor:
    return self.act(self.drop(self._in_ghosts(x)))


def _make_stock_with_ghosts(base: Any, _: None) -> tuple[tuple[type, ...], dict[str, Any]]:
    """What `revert` makes of a layer that has a `ghost_size`."""
    forward = _ghosts_drop_act if timm.is_norm_act(base) else by_stock.with_ghosts
    attributes = _with_epilogue(base, forward)
    if not timm.is_norm_act(base):
        attributes["_whole_batch"] = StandIn(base, "forward", attributes["_whole_batch"])
    attributes["_in_ghosts"] = as_stock_forward(by_stock.with_ghosts, "_in_ghosts")
    attributes["extra_repr"] = lambda self: f"{base.extra_repr(self)}, ghost_size={self.ghost_size}"
    if getattr(base, "cls_to_become", None):
        attributes["cls_to_become"] = ghost_class_for(base.cls_to_become)
    return (), attributes


def ghost_class_for(before: Any) -> type[nn.Module]:
    return derive(Blueprint("stock_with_ghosts", before))


def stock_class_for(before: Any, sync: bool, has_epilogue: bool) -> type[nn.Module]:
    """The class that computes what a layer of ours does, with PyTorch's operations."""
    if sync:
        before = nn.SyncBatchNorm if before in OURS else timm.synchronised_form(before) or before
    if sync and not issubclass(before, nn.SyncBatchNorm):
        return derive(Blueprint("stock_synchronised", before, has_epilogue))
    return derive(Blueprint("stock_with_epilogue", before)) if has_epilogue else before


makers["frozen"] = _make_frozen
makers["layer"] = _make_layer
makers["stock_with_epilogue"] = _make_stock_with_epilogue
makers["stock_synchronised"] = _make_stock_synchronised
makers["stock_with_ghosts"] = _make_stock_with_ghosts
