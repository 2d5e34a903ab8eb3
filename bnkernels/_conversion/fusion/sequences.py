"""The forwards of fused containers that run their modules one after another."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .meaning import activation_of
from .plain import OURS, has_global_hooks, is_identity, is_norm


def _run(modules: Any, input: Any) -> Any:
    if has_global_hooks():
        return nn.Sequential.forward(modules, input)
    layer: Any = None  # that is held back
    for module in modules:
        if layer is not None:
            activation = activation_of(module)
            if activation is not None:
                input, layer = layer._normalise(input, None, activation), None
                continue
            if is_identity(module):
                continue
            input, layer = layer(input), None
        if isinstance(module, OURS) and type(input) is Tensor and is_norm(module):
            layer = module
        else:
            input = module(input)
    return input if layer is None else layer(input)


def sequence(self: Any, input: Tensor) -> Tensor:
    """The fused forward of a Sequential."""
    if torch.jit.is_scripting():
        for module in self:
            input = module(input)
        return input
    else:
        return _run(self, input)


def _run_with_taps(getter: Any, x: Any) -> Any:
    tapped, stretch = OrderedDict(), []
    for name, module in getter.items():
        stretch.append(module)
        if name in getter.return_layers:
            x, stretch = _run(stretch, x), []
            tapped[getter.return_layers[name]] = x
    _run(stretch, x)
    return tapped


def tapped_sequence(self: Any, x: Tensor) -> dict[str, Tensor]:
    """For torchvision's IntermediateLayerGetter, which returns some of the results on the way."""
    if torch.jit.is_scripting():
        return self._stock_forward(x)
    else:
        return _run_with_taps(self, x)


# A bound method that a wrapper keeps is pickled by its name.
sequence.__name__ = tapped_sequence.__name__ = "forward"
