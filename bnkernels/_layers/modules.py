"""The drop-in layers."""

from types import FunctionType
from typing import Any, Optional, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import check_activation, check_number, check_slope, check_tensor, check_variant
from .._call import Call
from .._fallback.handoff import epilogue
from .._integrations import fx, opacus
from .._ops.normalise import normalise
from . import staying
from .patches import by_patch, is_patched, original_of, standing_in_for
from .shortcut import of_layer


def as_stock_forward(forward: Any) -> Any:
    """A copy of the method under that name, by which TorchScript tells it from our `forward`."""
    return FunctionType(
        forward.__code__, forward.__globals__, "_stock_forward", None, forward.__closure__
    )


def has_torchs_forward(cls: type) -> bool:
    """Whether it inherits that of torch's batch norms, be it patched or not."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner in (_BatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) or (
        vars(owner)["forward"] is _BatchNorm.forward
    )


class Layer(_BatchNorm):
    """What all our layers share. Their state is exactly stock's, and they take its arguments.

    Args:
        activation: Applied to the result: None, or a name that `batch_norm` takes.
        negative_slope: Of "leaky_relu". Any finite number.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        variant: str = "auto",
    ) -> None:
        newer = {} if bias else {"bias": False}  # torch has this argument from 2.13
        super().__init__(
            num_features,
            eps,
            momentum,
            affine,
            track_running_stats,
            device=device,
            dtype=dtype,
            **newer,
        )
        self.activation, self.variant = activation, variant
        self.negative_slope = negative_slope

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            check_activation(value)
        elif name == "negative_slope":
            value = check_slope(value)
        elif name == "variant":
            check_variant(value)
        super().__setattr__(name, value)

    _stock_forward = as_stock_forward(_BatchNorm.forward)
    _synchronises = _fuses = False
    _stays_in_eval = True  # if it is frozen, with no hook
    # For a layer that shares its state with a reverted one. TorchScript would read an annotation.
    activation = cast("str | None", None)
    variant, negative_slope = "auto", DEFAULT_SLOPE
    named_modules = opacus.named_modules

    def forward(self, input: Tensor, residual: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
        if torch.jit.is_scripting():  # TorchScript compiles this branch alone
            # It sees no attribute of the class, which is where converted layers find their slope.
            slope = float(self.negative_slope) if hasattr(self, "negative_slope") else 0.01
            return epilogue(self._stock_forward(input), residual, self.activation, slope)
        else:
            if residual is not None and not torch.compiler.is_compiling():
                self.__dict__["_took_residual"] = True  # `revert` must then keep that argument
            output = None if is_dynamo_compiling() else of_layer(self, input, residual, None)
            if output is not None:
                return output
            if not isinstance(self, Layer):  # a wrapper has kept this method past `revert`
                return type(self).forward(self, input, *([] if residual is None else [residual]))
            # torch.fx records a call of torch's own class, which finds a patch by itself.
            if is_patched(self) and not (
                isinstance(input, Proxy) and original_of(self) is self._stock_class()
            ):
                return epilogue(
                    by_patch(self, input), residual, self.activation, self.negative_slope
                )
            return self._the_long_way(input, residual, None)

    def _normalise(self, input: Tensor, residual: Any, activation: Activation | None) -> Tensor:
        """What `forward` does, with that activation, if one is given, in place of its own."""
        output = None if is_dynamo_compiling() else of_layer(self, input, residual, activation)
        return self._the_long_way(input, residual, activation) if output is None else output

    def _the_long_way(self, input: Tensor, residual: Any, activation: Activation | None) -> Tensor:
        if activation is None and self.activation is not None:
            check_activation(self.activation)
            activation = Activation(self.activation, check_slope(self.negative_slope))
        if isinstance(input, Proxy):
            return fx.record(self, input, residual, activation)
        check_tensor("input", input)
        staying.enforce(self)
        self._check_input_dim(input)
        return self._compute(self._call(activation), input, residual)

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        return normalise(call, input, residual)

    def _call(self, activation: Activation | None) -> Call:
        """Reads the attributes as stock does, on every call. So does the shortcut."""
        tracks, momentum = self.track_running_stats, self.momentum
        mean, var = (
            (self.running_mean, self.running_var) if tracks or not self.training else (None, None)
        )
        counter = self.num_batches_tracked if tracks and self.training else None
        if momentum is not None or counter is None:
            momentum = 0.0 if momentum is None else check_number("momentum", momentum)
        return Call(
            *(self.weight, self.bias, mean, var, counter),
            training=bool(self.training) or (mean is None and var is None),
            momentum=momentum,
            eps=check_number("eps", self.eps),
            activation=activation.name if activation else None,
            negative_slope=activation.slope if activation else DEFAULT_SLOPE,
            variant=self.variant,
        )

    def _stock_class(self) -> type:
        """The class that computes the same batch norm, with no activation, without us."""
        bases = (base for base in type(self).__mro__ if issubclass(base, _BatchNorm))
        return next(
            base for base in bases if not issubclass(base, Layer) and has_torchs_forward(base)
        )

    def __repr__(self) -> str:
        return "bnkernels." + super().__repr__()

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if self.activation else ""
        if self.activation == "leaky_relu":
            activation += f", negative_slope={self.negative_slope}"
        variant = f", variant={self.variant!r}" if self.variant != "auto" else ""
        return super().extra_repr() + activation + variant


class BatchNorm1d(Layer, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(nn.BatchNorm1d)


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(nn.BatchNorm2d)


class BatchNorm3d(Layer, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, computing `activation(batch_norm(input) + residual)`."""

    _stands_in_for = standing_in_for(nn.BatchNorm3d)
