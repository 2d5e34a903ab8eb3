"""What the public layers share: their options, and the way from `forward` to the kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _torchscript
from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import (
    check_activation,
    check_number,
    check_residual_and_mask,
    check_slope,
    check_tensor,
    check_variant,
)
from .._call import Call
from .._fallback.forward import gathered
from .._fallback.handoff import epilogue_of
from .._integrations import fx, opacus
from .._kinds import Kind, has_torchs_forward
from .._masks import check_no_ghosts, refuse_mask
from .._ops.normalise import normalise
from . import by_stock, freezing
from .base import Norm, by_patch, is_patched, original_of
from .fast_path import of_layer
from .signature import showing_one_input


def of_kind(kind: Kind) -> Any:
    """Decorates the base class of one kind's layers."""

    def decorate(cls: Any) -> Any:
        cls._norm_kind = kind
        for name, method in by_stock.methods_for(kind, kind.base.forward).items():
            setattr(cls, name, method)
        return cls

    return decorate


class Layer(Norm):
    """Its state is exactly stock's. A subclass says what to compute, in `_call`.

    Args:
        activation: Applied to the result: None, or a name that `batch_norm` takes.
        negative_slope: Of "leaky_relu". Any finite number.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            check_activation(value)
        elif name == "negative_slope":
            value = check_slope(value)
        elif name == "variant":
            check_variant(value)
        super().__setattr__(name, value)

    _stays_in_eval = True  # once it is frozen, it needs no hook for that
    # For a layer that shares its state with a reverted one, and so lacks these attributes.
    variant, negative_slope = "auto", DEFAULT_SLOPE
    named_modules = opacus.named_modules

    @_torchscript.scripted_as(_torchscript.layer)
    def _whole_forward(self, input: Tensor, residual: Any = None, mask: Any = None) -> Tensor:
        if (residual is not None or mask is not None) and not torch.compiler.is_compiling():
            self.__dict__["_took_residual"] = True  # `revert` must then keep both arguments
        output = None if is_dynamo_compiling() else of_layer(self, input, residual, mask, None)
        return Layer._in_python(self, input, residual, mask) if output is None else output

    @showing_one_input(_whole_forward)
    def forward(self, input: Tensor, *others: Any, **options: Any) -> Tensor:
        if others or options or is_dynamo_compiling():
            return Layer._whole_forward(self, input, *others, **options)
        output = of_layer(self, input, None, None, None)
        return Layer._in_python(self, input, None, None) if output is None else output

    def _in_python(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        """A call of `forward` that the native fast path has not taken."""
        if not isinstance(self, Layer):  # a wrapper has kept that method past `revert`
            return _torchscript.forward_of_class(self, input, residual, mask)
        # torch.fx records a call of a layer, which finds a patch by itself.
        if is_patched(self) and not (
            isinstance(input, Proxy)
            and (mask is not None or original_of(self) is self._stock_class())
        ):
            return self._by_patch(input, residual, mask)
        return self._slow_path(input, residual, None, mask)

    def _normalise(
        self,
        input: Tensor,
        residual: Any,
        activation: Activation | None,
        mask: Tensor | None = None,
    ) -> Tensor:
        if mask is not None and not torch.compiler.is_compiling():
            self.__dict__["_took_residual"] = True
        output = (
            None if is_dynamo_compiling() else of_layer(self, input, residual, mask, activation)
        )
        return self._slow_path(input, residual, activation, mask) if output is None else output

    def _by_patch(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        check_residual_and_mask(input, residual, mask)
        call = Call(activation=self.activation, negative_slope=self.negative_slope)
        call, patch = self._with_mask(call, mask), partial(by_patch, self)
        y = patch(input) if mask is None else gathered(patch, input, mask)
        return epilogue_of(call, y, residual)

    def _slow_path(
        self, input: Tensor, residual: Any, found: Activation | None, mask: Tensor | None
    ) -> Tensor:
        activation = found
        if activation is None and self.activation is not None:
            check_activation(self.activation)
            activation = Activation(self.activation, check_slope(self.negative_slope))
        if isinstance(input, Proxy):
            return fx.record(self, input, residual, activation, mask)
        check_tensor("input", input)
        freezing.enforce(self)
        self._check_input_dim(input)  # type: ignore[operator]
        call = self._with_mask(self._call(activation), mask, masks_residual=found is None)
        return self._compute(call, input, residual)

    def _with_mask(self: Any, call: Call, mask: Tensor | None, masks_residual: bool = True) -> Call:
        if mask is None:
            return call
        if "mask" not in self._norm_kind.options:
            refuse_mask()
        check_no_ghosts(self.ghost_size)
        return call._replace(mask=mask, masks_residual=masks_residual)

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        return normalise(call, input, residual, self._norm_kind)

    def _call_with(self: Any, activation: Activation | None, **fields: Any) -> Call:
        """For `_call`: adds the fields that every kind reads in the same way."""
        name, slope = activation or (None, DEFAULT_SLOPE)
        eps = check_number("eps", self.eps)
        return Call(
            self.weight,
            self.bias,
            eps=eps,
            activation=name,
            negative_slope=slope,
            variant=self.variant,
            **fields,
        )

    def _stock_class(self) -> type:
        """The class that computes the same with no activation: one of torch's, if there is any."""
        bases = (base for base in type(self).__mro__ if issubclass(base, self._norm_kind.base))
        return next(
            base for base in bases if not issubclass(base, Layer) and has_torchs_forward(base)
        )

    def _own_class(self) -> type:
        """For what none of torch's can do: the nearest whose forward is ours, and adds nothing."""
        return next(cls for cls in type(self).__mro__ if cls.forward is Layer.forward)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return "bnkernels." + super().__repr__()

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if self.activation else ""
        if self.activation == "leaky_relu":
            activation += f", negative_slope={self.negative_slope}"
        variant = f", variant={self.variant!r}" if self.variant != "auto" else ""
        return super().extra_repr() + activation + variant
