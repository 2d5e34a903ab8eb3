"""The activations that a layer can apply. Each has a functor in csrc/core/activations.h."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import activation as own  # which `nn.ReLU = other` leaves as it is

DEFAULT_SLOPE = 0.01


class Activation(NamedTuple):
    """What fusion has found to follow a batch norm."""

    name: str
    slope: float = DEFAULT_SLOPE


class Definition(NamedTuple):
    """How to recognise and differentiate one activation. A piecewise-linear one has `passes`, and a
    smooth one has a `derivative`."""

    modules: tuple[type[nn.Module], ...]  # that can mean it; `revert` makes the first
    functions: tuple[Callable[..., Tensor], ...]  # the same; each is in PARAMETERS
    settings: dict[str, Any]  # the attributes or arguments with which they do mean it
    passes: Callable[[Tensor], Tensor] | None = None  # where the output is the input
    leaks: bool = False  # elsewhere its slope is `negative_slope`, and not zero
    derivative: Callable[[Tensor], Tensor] | None = None


def _of_hardswish(z: Tensor) -> Tensor:
    return torch.where(z <= -3, 0, torch.where(z >= 3, 1, z / 3 + 0.5))


def _of_silu(z: Tensor) -> Tensor:
    return z.sigmoid() * (1 + z * (-z).sigmoid())


def _of_gelu(z: Tensor) -> Tensor:
    return (-z / math.sqrt(2)).erfc() / 2 + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi)


def _of_gelu_tanh(z: Tensor) -> Tensor:
    z = torch.where(z.isinf(), z, z.clamp(-30, 30))  # the slope is 0 or 1 there, and z³ is finite
    linear, cubic = math.sqrt(8 / math.pi) * z, math.sqrt(8 / math.pi) * 0.044715 * z**3
    return (linear + cubic).sigmoid() * (1 + (-linear - cubic).sigmoid() * (linear + 3 * cubic))


def _of_mish(z: Tensor) -> Tensor:
    gate = F.softplus(z).tanh()
    return gate + z * z.sigmoid() * (1 - gate * gate)


DEFINITIONS = {
    "relu": Definition(
        (own.ReLU,), (F.relu, torch.relu, torch.relu_), {}, passes=lambda z: ~(z <= 0)
    ),
    "relu6": Definition(
        (own.ReLU6, own.Hardtanh),
        (F.relu6, F.hardtanh, F.hardtanh_),
        {"min_val": 0, "max_val": 6},
        passes=lambda z: (z > 0) & (z < 6),
    ),
    "leaky_relu": Definition(
        (own.LeakyReLU,), (F.leaky_relu, F.leaky_relu_), {}, passes=lambda z: z > 0, leaks=True
    ),
    "hardswish": Definition((own.Hardswish,), (F.hardswish,), {}, derivative=_of_hardswish),
    "silu": Definition((own.SiLU,), (F.silu,), {}, derivative=_of_silu),
    "gelu": Definition((own.GELU,), (F.gelu,), {"approximate": "none"}, derivative=_of_gelu),
    "gelu_tanh": Definition(
        (own.GELU,), (F.gelu,), {"approximate": "tanh"}, derivative=_of_gelu_tanh
    ),
    "mish": Definition((own.Mish,), (F.mish,), {}, derivative=_of_mish),
}
RELU = Activation("relu")
# For its backward, a piecewise-linear activation saves one bit for each element. A smooth one saves
# nothing.
PIECEWISE_LINEAR = frozenset(name for name, definition in DEFINITIONS.items() if definition.passes)
SMOOTH = frozenset(DEFINITIONS.keys() - PIECEWISE_LINEAR)

# Each function's parameters after the tensor, with their defaults. Most have no signature to read.
PARAMETERS: dict[Any, dict[str, Any]] = {
    **{function: {"inplace": False} for function in (F.relu, F.relu6, F.hardswish, F.silu, F.mish)},
    torch.relu: {},
    torch.relu_: {},
    F.hardtanh: {"min_val": -1.0, "max_val": 1.0, "inplace": False},
    F.hardtanh_: {"min_val": -1.0, "max_val": 1.0},
    F.leaky_relu: {"negative_slope": DEFAULT_SLOPE, "inplace": False},
    F.leaky_relu_: {"negative_slope": DEFAULT_SLOPE},
    F.gelu: {"approximate": "none"},
}


def activate(z: Tensor, name: str, slope: float) -> Tensor:
    """Applies torch's function. TorchScript compiles this too, and cannot read the table."""
    if name == "relu":
        return torch.relu(z)
    if name == "relu6":
        return F.relu6(z)
    if name == "leaky_relu":
        return F.leaky_relu(z, slope)
    if name == "hardswish":
        return F.hardswish(z)
    if name == "silu":
        return F.silu(z)
    if name == "gelu":
        return F.gelu(z)
    if name == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    if name == "mish":
        return F.mish(z)
    raise ValueError(f"there is no activation called {name}")


def module_for(activation: Activation) -> nn.Module:
    definition = DEFINITIONS[activation.name]
    module = (
        definition.modules[0](activation.slope) if definition.leaks else definition.modules[0]()
    )
    vars(module).update({k: v for k, v in definition.settings.items() if vars(module)[k] != v})
    return module


def through_bits(grad: Tensor, passed: Tensor, call: Any) -> Tensor:
    return torch.where(
        passed, grad, grad * call.negative_slope if DEFINITIONS[call.activation].leaks else 0
    )
