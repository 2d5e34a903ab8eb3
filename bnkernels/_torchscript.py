"""Everything that exists only for `torch.jit.script`. It installs itself when it is imported.

torch 2.16 has removed TorchScript. Once no older torch is supported, delete this file.

TorchScript compiles a method from its source, and could not compile ours. It looks for that source
behind `__wrapped__`. So that is pointed at one of the plain twins below, which use stock
operations, while Python goes on running the real method. Tools such as accelerate also look behind
`__wrapped__`, and make what they find a module's `forward`. So a twin that Python calls goes back
to the real method.
"""

import sys
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from . import _masks
from ._conversion import derived, layer_classes, reverted
from ._conversion.fusion import sequences
from ._conversion.recomputed import LikeAFunction, RecomputedForward
from ._fallback import forward
from ._layers import by_stock, freezing
from ._layers.classes import OF_ANY_RANK, GroupNorm
from ._layers.layer import Layer
from ._layers.signature import WHOLE, ShortSignature, forward_of_class


def layer(
    self: Any, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, input, residual, mask)
    return self._by_stock(input, residual, mask)


def norm_drop_act(self: Any, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self.act(self.drop(self._normalise_by_stock(x, None)))


def original(self: Any, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self._stock_forward(x)


def tapped_sequence(self: Any, x: Tensor) -> dict[str, Tensor]:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self._stock_forward(x)


def sequence(self: Any, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, input)
    for module in self:
        input = module(input)
    return input


def stay_in_eval(self: Any, input: tuple[Tensor]) -> None:
    pass


_method: Any
for _method, _twin in {
    Layer.forward: layer,
    reverted.forward: layer,
    layer_classes.foreign_forward: original,
    layer_classes.layers_forward: norm_drop_act,
    sequences.sequence: sequence,
    sequences.tapped_sequence: tapped_sequence,
    freezing.stay_in_eval: stay_in_eval,
}.items():
    _twin.__name__ = _method.__name__  # a method is pickled by its name
    _method.__wrapped__ = _twin
    _method.__globals__.setdefault("torch", torch)  # it looks up the twin's names there


def _renamed(method: Any, name: str) -> Any:
    """A copy of the method. TorchScript tells a module's methods apart by their own names."""
    return FunctionType(method.__code__, method.__globals__, name, None, method.__closure__)


class _StockForward:
    """The present `forward` of a stock class, as a method for the twins to call."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __get__(self, module: Any, _: Any = None) -> Any:
        function = _renamed(self.stock.forward, "_stock_forward")
        return function if module is None else MethodType(function, module)


_cls: Any
for _cls in (*OF_ANY_RANK.values(), GroupNorm):
    _kind = _cls._norm_kind
    for _name, _method in by_stock.methods_for(_kind, _kind.base.forward).items():
        setattr(_cls, _name, _renamed(_method, _name))
    _cls._stock_forward = _StockForward(_kind.base)


def _finish(cls: Any, blueprint: derived.Blueprint) -> None:
    if blueprint.kind in ("frozen", "foreign_group", "fused_taps"):
        cls._stock_forward = _StockForward(blueprint.base)
    elif blueprint.kind == "reverted":
        for name in ("_normalise_by_stock", "_norm_alone", "_stock_forward"):
            if type(method := vars(cls).get(name)) is derived.StandIn:
                method.function = _renamed(method.function, name)
            elif method:
                setattr(cls, name, _renamed(method, name))


derived.finishers.append(_finish)


class _Signature(ShortSignature):
    """Shows TorchScript the defaults of the parameters that a layer's `forward` hides."""

    @property
    def parameters(self) -> Any:
        is_asked = sys._getframe(1).f_code.co_name == "get_default_args"
        return WHOLE.parameters if is_asked else super().parameters


for _method in (Layer.forward, reverted.forward):
    _method.__signature__ = _Signature([*WHOLE.parameters.values()][:2], return_annotation=Tensor)


def has_another_dtype(mask: Tensor) -> str:
    """TorchScript would print a dtype as a number."""
    return "is not bool" if torch.jit.is_scripting() else f"has dtype {mask.dtype}"


def assign(running: Tensor, values: Tensor) -> None:
    """`running.copy_(values)`, in a form that `torch.jit.freeze` can take.

    If any branch writes to a buffer, freezing folds nothing, and crashes on an error. But it
    exempts batch norm. So the values go in as the mean of two copies of them, which is exact.
    """
    if torch.jit.is_scripting():
        twice = values.to(running.dtype).expand(2, -1).contiguous()
        y = torch.batch_norm(twice, None, None, running, running.clone(), True, 1.0, 1.0, False)
        if y.storage_offset() != 0:  # never, but a call whose result is unused would be removed
            raise RuntimeError("batch_norm returned a view")
    else:
        running.copy_(values)


_masks.has_another_dtype, forward.assign = has_another_dtype, assign


class _PassesForAFunction(LikeAFunction):
    """TorchScript then compiles the `forward` that `recompute=True` has replaced."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """TorchScript asks `inspect.getfile` for the source, and that takes only functions. Every
        other caller gets the true class, without which torch.compile would misread the object."""
        asker = sys._getframe(1).f_back
        return FunctionType if asker and asker.f_code.co_name == "getfile" else type(self)


RecomputedForward.__bases__ = (_PassesForAFunction,)
