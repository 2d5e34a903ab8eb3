"""What our batch norms and instance norms share."""

from functools import partial
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.instancenorm import _InstanceNorm

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import (
    check_activation,
    check_residual_and_mask,
    check_slope,
    check_tensor,
    check_variant,
)
from .._call import Call
from .._fallback.handoff import epilogue_of
from .._fallback.padding import gathered
from .._integrations import fx, opacus
from .._masks import Maybe
from .._ops.normalise import normalise
from . import by_stock, freezing
from .fast_path import of_layer
from .patches import by_patch, is_patched, original_of
from .signature import in_front_of

STOCK_NORMS = _BatchNorm, _InstanceNorm
_TORCHS = *STOCK_NORMS, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_TORCHS += nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d  # type: ignore[assignment]


def as_stock_forward(forward: Any, name: str = "_stock_forward") -> Any:
    """A copy of the method under that name, by which TorchScript tells it from our `forward`."""
    return FunctionType(forward.__code__, forward.__globals__, name, None, forward.__closure__)


def has_torchs_forward(cls: type) -> bool:
    """Whether it inherits that of torch's batch norms or instance norms, be it patched or not."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner in _TORCHS or any(vars(owner)["forward"] is norm.forward for norm in STOCK_NORMS)


class Layer(_NormBase):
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

    _synchronises = _fuses = False
    _stays_in_eval = True  # if it is frozen, with no hook
    # For a layer that shares its state with a reverted one. TorchScript would read an annotation.
    activation = cast("str | None", None)
    variant, negative_slope = "auto", DEFAULT_SLOPE
    named_modules = opacus.named_modules
    _by_stock = as_stock_forward(by_stock.forward, "_by_stock")

    def forward(self, input: Tensor, residual: Maybe = None, mask: Maybe = None) -> Tensor:
        if torch.jit.is_scripting():  # TorchScript compiles this branch alone
            return self._by_stock(input, residual, mask)
        else:
            if (residual is not None or mask is not None) and not torch.compiler.is_compiling():
                self.__dict__["_took_residual"] = True  # `revert` must then keep both arguments
            output = None if is_dynamo_compiling() else of_layer(self, input, residual, mask, None)
            return Layer._in_python(self, input, residual, mask) if output is None else output

    _whole_forward = forward

    @in_front_of(_whole_forward)  # type: ignore[no-redef]
    def forward(self, input: Tensor, *others: Any, **options: Any) -> Tensor:
        if others or options or is_dynamo_compiling():
            return Layer._whole_forward(self, input, *others, **options)
        output = of_layer(self, input, None, None, None)
        return Layer._in_python(self, input, None, None) if output is None else output

    def _in_python(self, input: Tensor, residual: Maybe, mask: Maybe) -> Tensor:
        """A call of `forward` that the native shortcut has not taken."""
        if not isinstance(self, Layer):  # a wrapper has kept that method past `revert`
            others = [] if residual is None and mask is None else [residual, mask]
            return type(self).forward(self, input, *others)
        # torch.fx records a call of a layer, which finds a patch by itself.
        if is_patched(self) and not (
            isinstance(input, Proxy)
            and (mask is not None or original_of(self) is self._stock_class())
        ):
            return self._by_patch(input, residual, mask)
        return self._slow_path(input, residual, None, mask)

    def _normalise(
        self, input: Tensor, residual: Any, activation: Activation | None, mask: Maybe = None
    ) -> Tensor:
        """What `forward` does, and then an add and an activation that fusion has found."""
        if mask is not None and not torch.compiler.is_compiling():
            self.__dict__["_took_residual"] = True
        output = (
            None if is_dynamo_compiling() else of_layer(self, input, residual, mask, activation)
        )
        return self._slow_path(input, residual, activation, mask) if output is None else output

    def _by_patch(self, input: Tensor, residual: Maybe, mask: Maybe) -> Tensor:
        check_residual_and_mask(input, residual, mask)
        call = Call(activation=self.activation, negative_slope=self.negative_slope)
        call, patch = self._with_mask(call, mask), partial(by_patch, self)
        y = patch(input) if mask is None else gathered(patch, input, mask)
        return epilogue_of(call, y, residual)

    def _slow_path(
        self, input: Tensor, residual: Any, found: Activation | None, mask: Maybe
    ) -> Tensor:
        activation = found
        if activation is None and self.activation is not None:
            check_activation(self.activation)
            activation = Activation(self.activation, check_slope(self.negative_slope))
        if isinstance(input, Proxy):
            return fx.record(self, input, residual, activation, mask)
        check_tensor("input", input)
        freezing.enforce(self)
        self._check_input_dim(input)
        call = self._with_mask(self._call(activation), mask, masks_residual=found is None)
        return self._compute(call, input, residual)

    def _with_mask(self, call: Call, mask: Maybe, masks_residual: bool = True) -> Call:
        if mask is None:
            return call
        self._check_takes_mask()
        return call._replace(mask=mask, masks_residual=masks_residual)

    def _check_takes_mask(self) -> None:
        raise NotImplementedError

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        return normalise(call, input, residual)

    def _call(self, activation: Activation | None) -> Call:
        raise NotImplementedError

    def _stock_class(self) -> type:
        """The class that computes the same with no activation: one of torch's, if there is any."""
        bases = (base for base in type(self).__mro__ if issubclass(base, STOCK_NORMS))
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
