"""The forwards of fused containers that run their modules one after another."""

import functools
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ... import _torch
from ..._layers.base import Norm
from ..._layers.layer import directly, will_run_directly
from ..._ops import fast_path
from ..._ops.route import is_exporting
from ..._patches import runs_as_shipped
from ..._runtime import native
from ..._runtime.verdicts import natively, remembered
from . import plain
from .meaning import activation_of
from .plain import is_all_watched, is_identity, is_norm, is_plain_tensor, is_unwatched


def is_sequence(module: Any) -> bool:
    cls: Any = type(module)
    return (
        isinstance(module, nn.Sequential)
        and (
            cls.forward is sequence
            or (cls.forward is nn.Sequential.forward and runs_as_shipped(cls))
        )
        and cls.__iter__ is nn.Sequential.__iter__
    )


@remembered
def is_open(module: Any) -> bool:
    """Whether it is a sequence whose call nothing sees, so that its parts may run in its place."""
    return is_sequence(module) and is_unwatched(module) and module._compiled_call_impl is None


def may_open(input: Any) -> bool:
    """A tracer records which module each operation belongs to."""
    is_traced = not is_dynamo_compiling() and _torch.is_tracing_quickly()
    return is_plain_tensor(input) and not (is_traced or is_exporting())


def leaves(modules: Iterable[Any]) -> list[Any]:
    """The modules, with the parts of each open sequence in its place."""
    found = []
    for module in modules:
        found += leaves(module) if is_open(module) else [module]
    return found


def run_and_defer(modules: Iterable[Any], input: Any, layer: Any = None) -> tuple[Any, Any]:
    """If the last module is a batch norm that may wait, returns it and its input. Otherwise returns
    None and the result. `layer` is such a batch norm from before these modules."""
    for module in modules:
        if isinstance(module, nn.Sequential) and is_open(module) and may_open(input):
            layer, input = run_and_defer(module, input, layer)
            continue
        if layer is not None:
            activation = activation_of(module)
            if activation is not None:
                input, layer = layer._normalise(input, None, activation), None
                continue
            if is_identity(module, input):
                continue
            input, layer = layer(input), None
        if isinstance(module, Norm) and is_plain_tensor(input) and is_norm(module):
            layer = module
        else:
            input = module(input)
    return layer, input


def run(modules: Any, input: Any) -> Any:
    if is_all_watched():
        return nn.Sequential.forward(modules, input)
    layer, input = run_and_defer(modules, input)
    return input if layer is None else layer(input)


# Native code runs the commonest steps, by the remembered verdicts.
steps = fast_path.path and native.Steps(
    if_unwatched=plain.IF_UNWATCHED,
    is_norm=natively(is_norm),
    activation_of=natively(activation_of),
    attribute=natively(plain.attribute),
    contents_if_inert=natively(plain.contents_if_inert),
    has_patched_methods=functools.partial(natively(plain.is_any_patched), plain.METHODS),
    will_run=will_run_directly,
    directly=directly,
)
_run_natively = (
    functools.partial(steps.run, run, run_and_defer, natively(is_open)) if steps else run
)


def sequence(self: Any, input: Tensor) -> Tensor:
    """The fused forward of a Sequential."""
    return run(self, input) if is_dynamo_compiling() else _run_natively(self, input)


def tapped_sequence(self: Any, x: Tensor) -> dict[str, Tensor]:
    """For torchvision's IntermediateLayerGetter, which returns some of the results on the way."""
    tapped, stretch = OrderedDict(), []
    for name, module in self.items():
        stretch.append(module)
        if name in self.return_layers:
            x, stretch = run(stretch, x), []
            tapped[self.return_layers[name]] = x
    run(stretch, x)
    return tapped


# A bound method that a wrapper keeps is pickled by its name.
sequence.__name__ = tapped_sequence.__name__ = "forward"
