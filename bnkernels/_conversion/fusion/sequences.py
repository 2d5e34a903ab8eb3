"""The forwards of fused containers that run their modules one after another."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ... import _torch
from ..._fallback.forward import with_input_bias
from ..._kinds import kind_of
from ..._layers.base import Norm
from ..._layers.layer import directly, will_run_directly
from ..._ops import fast_path
from ..._ops.route import is_exporting
from ..._runtime import native
from ..._runtime.verdicts import natively, remembered
from . import biases, plain, wrappers
from .meaning import activation_of
from .plain import is_all_watched, is_identity, is_plain_tensor, is_sequence, is_unwatched


@_torch.constant
def _is_norm_class(cls: type) -> bool:
    return kind_of(cls) is not None


@remembered
def is_open(module: Any) -> bool:
    """Whether its parts may run in its place, since nothing sees its call. It is a sequence, or its
    forward ends with a norm."""
    if not is_sequence(module):
        if isinstance(module, Norm) or not wrappers.has_end(module):
            return False
        stages, has_start = wrappers.end_of(module)
        last = _last_of([*wrappers.parts_in(module, stages)])
        if not _is_norm_class(type(last)) or (has_start and is_dynamo_compiling()):
            return False
    return is_unwatched(module) and module._compiled_call_impl is None


def _last_of(parts: Any) -> Any:
    lasts = (last_part(part) for part in reversed(parts))
    return next((last for last in lasts if not is_identity(last)), None)


def last_part(value: Any) -> Any:
    """What a call of it runs last, identities aside."""
    parts: Any = plain.followers_of(value) or ()
    if is_open(value):
        parts = value if is_sequence(value) else wrappers.parts_in(value, wrappers.end_of(value)[0])
    last = _last_of([*parts])
    return value if last is None else last


def may_open(input: Any) -> bool:
    """A tracer records which module each operation belongs to."""
    is_traced = not is_dynamo_compiling() and _torch.is_tracing_quickly()
    return is_plain_tensor(input) and not (is_traced or is_exporting())


def leaves(modules: Iterable[Any]) -> list[Any]:
    """The modules, with the parts of each open sequence in its place."""
    found = []
    for module in modules:
        found += leaves(module) if is_sequence(module) and is_open(module) else [module]
    return found


@remembered
def _may_wait(module: Any) -> bool:
    return plain.followers_of(module) is not None or biases.is_convolution(module)


def finish(layer: Any, input: Any, bias: Tensor | None) -> Any:
    if isinstance(layer, Norm):
        return layer._normalise(input, None, None, None, bias)
    return input if layer is None else layer(input)


def run_and_defer(
    modules: Iterable[Any], layer: Any, input: Any, bias: Any
) -> tuple[Any, Any, Any]:
    """It takes and returns the same three. `layer` has yet to run on `input`, or is None. It is a
    norm that waits for an activation, with any `bias` that it has taken, or a convolution that
    waits to see whether a norm follows."""
    for module in modules:
        if is_open(module) and may_open(input):
            layer, input, bias = _open(module, layer, input, bias)
            continue
        if layer is not None and is_identity(module, input):
            continue
        if isinstance(layer, Norm) and (activation := activation_of(module)) is not None:
            layer, input, bias = None, layer._normalise(input, None, activation, None, bias), None
            continue
        followers = plain.followers_of(module)
        if followers is not None and biases.is_convolution(layer) and biases.may_leave_out(input):
            input, bias = biases.convolve(layer, input)
        else:
            input, bias = finish(layer, input, bias), None
        if not (is_plain_tensor(input) and _may_wait(module)):
            layer, input, bias = None, module(with_input_bias(input, bias)), None
        elif followers:
            layer, input, bias = run_and_defer(followers, module, input, bias)
        else:
            layer = module
    return layer, input, bias


def _open(module: Any, layer: Any, input: Any, bias: Any) -> tuple[Any, Any, Any]:
    if is_sequence(module):
        return run_and_defer(module, layer, input, bias)
    stages, has_start = wrappers.end_of(module)
    if has_start or len(stages) == 0:
        input, layer, bias = finish(layer, input, bias), None, None
        input, goes_on = wrappers.start(module, input) if stages else (module(input), False)
        if not goes_on or is_all_watched():
            return None, run(wrappers.parts_in(module, stages if goes_on else ()), input), None
    return run_and_defer(wrappers.parts_in(module, stages), layer, input, bias)


def run(modules: Any, input: Any) -> Any:
    if is_all_watched():
        return nn.Sequential.forward(modules, input)
    return finish(*run_and_defer(modules, None, input, None))


# Native code runs the commonest steps, by the remembered verdicts.
steps = fast_path.path and native.Steps(
    if_unwatched=(*plain.IF_UNWATCHED, (_torch.is_tracing_quickly, False)),
    followers_of=natively(plain.followers_of),
    does_nothing=natively(plain.does_nothing),
    is_open=natively(is_open),
    is_sequence=natively(remembered(is_sequence)),
    may_wait=natively(_may_wait),
    activation_of=natively(activation_of),
    attribute=natively(plain.attribute),
    contents_if_inert=natively(plain.contents_if_inert),
    has_patched_methods=functools.partial(natively(plain.is_any_patched), plain.METHODS),
    will_run=will_run_directly,
    directly=directly,
    biased=biases.Biased,
    **{function.__name__: function for function in (run, run_and_defer, finish)},
)
run_natively = steps.run if steps else run


def sequence(self: Any, input: Tensor) -> Tensor:
    """The fused forward of a Sequential."""
    return run(self, input) if is_dynamo_compiling() else run_natively(self, input)


def taps(modules: Any, x: Any) -> Iterator[tuple[str, Any]]:
    stretch = []
    for name, module in modules.items():
        stretch.append(module)
        if name in modules.return_layers:
            x, stretch = run(stretch, x), []
            yield modules.return_layers[name], x
    run(stretch, x)


def tapped_sequence(self: Any, x: Tensor) -> dict[str, Tensor]:
    """For torchvision's IntermediateLayerGetter, which returns some of the results on the way."""
    return OrderedDict([*taps(self, x)])


# A bound method that a wrapper keeps is pickled by its name.
sequence.__name__ = tapped_sequence.__name__ = "forward"
