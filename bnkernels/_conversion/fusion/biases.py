"""Runs a convolution without its bias, which the norm after it then takes: see core/channel.h.

That spares a GPU one pass to add the bias, and another to sum its gradient.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ... import _torch
from ..._fallback.forward import with_input_bias
from ..._ops.normalise import may_take_input_bias
from ..._ops.subclasses import PLAIN_TYPES
from ..._patches import place
from ..._runtime import native
from ..._runtime.verdicts import natively, remembered
from . import plain

_CLASSES = [getattr(nn, f"Conv{kind}{rank}d") for kind in ("", "Transpose") for rank in (1, 2, 3)]
_METHODS = "forward", _torch.CONVOLUTION_METHOD
_FUNCTIONS = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]


class _Convolutions:
    """The code that would see that the bias is missing."""

    _stands_in_for = (
        *(place(cls, method) for cls in _CLASSES for method in _METHODS),
        *(place(functional, name) for name in _FUNCTIONS),
    )


# While these functions give these answers, nothing watches. A global hook does, if it only counts.
_IF_UNSEEN = (
    (functools.partial(any, _torch.GLOBAL_HOOKS), False),
    (_torch.has_function_mode, False),
    (_torch.is_tracing_quickly, False),
    (functools.partial(natively(plain.is_any_patched), _Convolutions()), False),
)


@remembered
def is_convolution(module: Any) -> bool:
    """Whether it is a plain one, with a bias. In compiled code every convolution keeps its own."""
    if is_dynamo_compiling() or type(module) not in _CLASSES or not plain.is_unwatched(module):
        return False
    own, parameters = vars(module), module._parameters
    return (
        type(parameters) is dict
        and all(isinstance(parameters.get(name), Tensor) for name in ("weight", "bias"))
        and all(type(tensor) in PLAIN_TYPES for tensor in parameters.values())
        and not any(callable(value) for value in own.values())  # such as a method, patched
    )


def may_leave_out(input: Any) -> bool:
    if is_dynamo_compiling() or not native.all_hold(_IF_UNSEEN):
        return False
    return (type(input) is Tensor or plain.is_plain_tensor(input)) and may_take_input_bias()


def convolve(convolution: Any, input: Tensor) -> tuple[Tensor, Tensor | None]:
    """Its result, and the bias if that is yet to be added. Call it only if `may_leave_out`."""
    own = convolution._parameters
    weight, bias = own["weight"], own["bias"]
    is_usual = bias.dtype is weight.dtype and bias.shape == (convolution.out_channels,)
    if input.ndim != weight.ndim or not is_usual:
        return convolution(input), None  # it has no batch, or raises
    twin = object.__new__(type(convolution))
    twin.__dict__.update(convolution.__dict__, weight=weight, bias=None)
    return twin.forward(input), bias


class Biased:
    """What a variable holds between a convolution and its norm. Any other use asks for `whole`."""

    __slots__ = ("bias", "tensor")

    def __init__(self, tensor: Tensor, bias: Tensor | None) -> None:
        self.tensor, self.bias = tensor, bias

    def whole(self) -> Tensor:
        self.tensor, self.bias = with_input_bias(self.tensor, self.bias), None
        return self.tensor


def plus(value: Any, other: Any) -> Any:
    """`value + other`. A number for each channel of each sample, as a time embedding is, joins
    the bias."""
    if type(value) is not Biased:
        return value + other
    x = value.tensor
    if (
        value.bias is not None
        and type(other) is type(x) is Tensor
        and (other.dtype, other.layout, other.device) == (x.dtype, x.layout, x.device)
        and other.shape == (*x.shape[:2], *[1] * (x.ndim - 2))
        and not (plain.is_any_patched(plain.METHODS) or plain.is_all_watched())
    ):
        return Biased(x, other.flatten(1) + value.bias)
    return value.whole() + other
