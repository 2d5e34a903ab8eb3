"""The class that `revert` gives a layer, where no stock class computes the same.

That is a layer with an activation, a residual, a mask or ghost batches, or a subclass that was
synchronised. It derives from the layer's original class, and uses stock operations alone.
"""

from typing import Any

from torch import Tensor

from .._integrations import opacus, timm
from .._kinds import SYNC, kind_of
from .._layers import by_stock, freezing
from .._layers.classes import OURS
from .._layers.replacers import checked_getattr
from .._layers.signature import residual_and_mask, showing_one_input
from .derived import Blueprint, Parts, StandIn, derive, makers
from .layer_classes import for_lazy_layer


def stock_class_for(before: Any, sync: bool, has_options: bool) -> Any:
    """`before` is the layer's class before `convert`."""
    if sync:
        before = SYNC.base if before in OURS else timm.synchronised_form(before) or before
    adds_sync = sync and not kind_of(before).synchronised  # type: ignore[union-attr]
    if not (adds_sync or has_options):
        return before
    return derive(Blueprint("reverted", before, (adds_sync, has_options)))


@showing_one_input
def forward(self: Any, input: Tensor, *others: Any, **options: Any) -> Tensor:
    residual, mask = residual_and_mask(*others, **options)
    freezing.enforce(self)
    if not hasattr(self, "_by_stock"):  # a lazy layer has just become a stock one
        return type(self).forward(self, input)
    return self._by_stock(input, residual, mask)


def _norm_drop_act(self: Any, input: Tensor, mask: Tensor | None) -> Tensor:
    return self.act(self.drop(self._norm_alone(input, mask)))


def _make_reverted(base: Any, details: tuple[bool, bool]) -> Parts:
    (adds_sync, has_options), kind = details, SYNC if details[0] else kind_of(base)
    assert kind is not None
    uses_own_forward = not (adds_sync or timm.is_norm_act(base))
    methods = by_stock.methods_for(kind, (base if uses_own_forward else kind.base).forward)
    if uses_own_forward:  # which may be patched later
        methods["_stock_forward"] = StandIn(base, "forward", methods["_stock_forward"])
    if timm.is_norm_act(base):
        methods["_norm_alone"] = methods["_normalise_by_stock"]
        methods["_normalise_by_stock"] = _norm_drop_act

    def extra_repr(self: Any) -> str:
        size = vars(self).get("ghost_size")
        return base.extra_repr(self) + f", ghost_size={size}" * bool(size)

    methods |= {"forward": forward, "extra_repr": extra_repr, "_stays_in_eval": True}
    methods |= {"named_modules": opacus.named_modules}
    if has_options and "sync" in kind.options:
        methods["__getattr__"] = checked_getattr
    methods |= for_lazy_layer(base, lambda cls: stock_class_for(cls, *details))
    return (kind.base,) * adds_sync, methods


makers["reverted"] = _make_reverted
