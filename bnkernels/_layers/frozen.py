"""What frozen batch norms, such as torchvision's, timm's and DETR's, gain from `convert`.

Their weight and bias are buffers, and they are no subclass of torch's batch norm. Nor is this, so
tools that look for one still pass them by.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._activations import SMOOTH, Activation, activate
from .._arguments import ELEMENTS, check_number
from .._call import PER_CHANNEL, Call, taking, tensors_of
from .._fallback import forward, notices
from .._kinds import FROZEN
from .._ops.normalise import normalise
from .base import Norm, call_of


class FrozenLayer(Norm):
    _norm_kind, _reads = FROZEN, (*PER_CHANNEL, "eps")
    _literal_eps = None  # if the original's source has a number in the place of that attribute

    def _call(self: Any, activation: Activation | None) -> Call:
        fields = {name: getattr(self, name) for name in PER_CHANNEL}
        if activation:
            fields |= {"activation": activation.name, "negative_slope": activation.slope}
        eps = self.eps if self._literal_eps is None else self._literal_eps
        return Call(training=False, eps=check_number("eps", eps), **fields)

    def _output_dtype(self, x: Tensor) -> Any:
        """Under autocast that is float32, and so is the residual of the next block."""
        weight = self._buffers.get("weight")
        return None if weight is None else torch.promote_types(x.dtype, weight.dtype)

    def _check_input_dim(self, x: Tensor) -> None:
        if x.ndim != 4:
            raise ValueError(f"expected 4D input (got {x.ndim}D input)")

    def _normalise(
        self, x: Any, residual: Any, activation: Any, mask: None = None, bias: Any = None
    ) -> Tensor:
        call: Any = call_of(self, activation)
        if not _suits(x, call):
            if isinstance(x, Tensor):
                reason = "a frozen layer's tensors broadcast, or have unusual types"
                notices.hand_over(reason, FROZEN.name)
            y = _as_stock(forward.with_input_bias(x, bias), call)
            return forward.epilogue(y, residual, *activation or ())
        # The original's backward needs neither its input nor its buffers, so they may change.
        if torch.is_grad_enabled() and not _torch.is_tracing():
            learns = any(t is not None and t.requires_grad for t in (x, call.bias, bias))
            if activation and activation.name in SMOOTH and learns:
                notices.note_activation(activation.name)
                return activate(self._normalise(x, residual, None, None, bias), *activation)
            if learns or residual is not None:
                call = call._replace(weight=call.weight.clone())
        own = call.weight.dtype
        x = x.to(torch.promote_types(x.dtype, own))
        if own not in (x.dtype, torch.float32):
            call = call._replace(**{name: getattr(call, name).to(x.dtype) for name in PER_CHANNEL})
        return normalise(taking(call, bias), x, residual, FROZEN)


def _suits(x: Any, call: Any) -> bool:
    """Whether the layer's arithmetic, which takes whatever broadcasts, is a batch norm's."""
    if not isinstance(x, Tensor) or x.ndim != 4 or x.dtype not in ELEMENTS:
        return False
    if _torch.is_tracing():  # which would record each comparison of sizes
        return True
    shape, dtype = x.shape[1:2], call.weight.dtype
    for tensor in tensors_of(call, PER_CHANNEL):
        if tensor.shape != shape or tensor.dtype is not dtype:
            return False
    is_constant = not (call.running_mean.requires_grad or call.running_var.requires_grad)
    return is_constant and dtype in ELEMENTS


def _as_stock(x: Any, call: Any) -> Tensor:
    """The original layer's own arithmetic, with its broadcasting and type promotion."""
    weight, bias, mean, var = (t.reshape(1, -1, 1, 1) for t in tensors_of(call, PER_CHANNEL))
    gain = weight * (var + call.eps).rsqrt()
    return x * gain + (bias - mean * gain)
