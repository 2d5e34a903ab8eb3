"""What torchvision's and timm's frozen batch norms gain from `convert`.

Their weight and bias are buffers, and they are no subclass of torch's batch norm. Nor is this, so
tools that look for one still pass them by.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._activations import Activation, is_smooth
from .._arguments import ELEMENTS, Norm
from .._fallback import handoff
from .._ops.functional import normalise, shortcut_of_function
from .._ops.route import announce_activation, announce_handing_over
from .patches import by_patch, is_patched

STATE = ("weight", "bias", "running_mean", "running_var")


class Frozen(nn.Module):
    """Has the methods of a `Layer` that fusion uses."""

    activation = None
    _synchronises = _fuses = False

    def forward(self: Any, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._stock_forward(x)
        else:
            if not isinstance(self, Frozen):  # a wrapper has kept this method past `revert`
                return type(self).forward(self, x)
            return by_patch(self, x) if is_patched(self) else self._normalise(x, None, None)

    def _norm(self: Any, activation: Activation | None) -> Norm:
        state = self.weight, self.bias, self.running_mean, self.running_var
        return Norm(*state, None, False, 0.0, self.eps, activation, "auto")

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim != 4:
            raise ValueError(f"expected 4D input (got {x.ndim}D input)")

    def _normalise(self, x: Any, residual: Tensor | None, activation: Activation | None) -> Tensor:
        norm: Any = self._norm(activation)
        if not _suits(x, norm):
            if isinstance(x, Tensor):
                announce_handing_over("a frozen layer's tensors broadcast, or have unusual types")
            return handoff.epilogue(_as_stock(x, norm), residual, *activation or ())
        # The original's backward needs neither its input nor its buffers, so they may change.
        if torch.is_grad_enabled() and not torch.jit.is_tracing():
            if (
                activation
                and is_smooth(activation)
                and (x.requires_grad or norm.bias.requires_grad)
            ):
                announce_activation(activation.name)
                return handoff.epilogue(self._normalise(x, residual, None), None, *activation)
            if x.requires_grad or norm.bias.requires_grad or residual is not None:
                norm = norm._replace(weight=norm.weight.clone())
        own = norm.weight.dtype
        x = x.to(torch.promote_types(x.dtype, own))
        if own not in (x.dtype, torch.float32):
            norm = norm._replace(**{name: t.to(x.dtype) for name, t in zip(STATE, norm)})
        output = None if is_dynamo_compiling() else shortcut_of_function(x, residual, norm)
        return normalise(x, residual, norm) if output is None else output


def _suits(x: Any, norm: Any) -> bool:
    """Whether the layer's arithmetic, which takes whatever broadcasts, is a batch norm's."""
    if not isinstance(x, Tensor) or x.ndim != 4 or x.dtype not in ELEMENTS:
        return False
    if torch.jit.is_tracing():  # which would record each comparison of sizes
        return True
    shape, dtype = x.shape[1:2], norm.weight.dtype
    for tensor in norm[:4]:
        if tensor.shape != shape or tensor.dtype is not dtype:
            return False
    is_constant = not (norm.running_mean.requires_grad or norm.running_var.requires_grad)
    return is_constant and dtype in ELEMENTS


def _as_stock(x: Any, norm: Any) -> Tensor:
    weight, bias, mean, var = (tensor.reshape(1, -1, 1, 1) for tensor in norm[:4])
    gain = weight * (var + norm.eps).rsqrt()
    return x * gain + (bias - mean * gain)
