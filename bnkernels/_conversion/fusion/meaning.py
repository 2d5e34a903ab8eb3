"""Which activation a call applies."""

import math
from typing import Any

from torch import nn

from ..._activations import DEFINITIONS, PARAMETERS, Activation
from ..._integrations import timm, transformers
from ..._patches import is_original, runs_as_shipped
from ..._runtime.verdicts import remembered
from .plain import is_unwatched

_OF_MODULE = {
    cls: [name for name in DEFINITIONS if cls in DEFINITIONS[name].modules]
    for definition in DEFINITIONS.values()
    for cls in definition.modules
}
# A callee need not be hashable, so functions are compared one by one.
_FUNCTIONS = [
    (function, names, defaults)
    for function, defaults in PARAMETERS.items()
    if (names := [name for name in DEFINITIONS if function in DEFINITIONS[name].functions])
    and (is_original(function, names[0]) or is_original(function, "hardtanh"))
]
_ALWAYS_IN_PLACE = [function for function, *_ in _FUNCTIONS if function.__name__.endswith("_")]
_NO_KEYWORDS: dict[str, Any] = {}


def _spelling(callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The names that one of torch's callees can mean, and its options. None for any other call."""
    names = _OF_MODULE.get(type(callee))
    if names is not None:
        is_plain = not (arguments or keywords) and is_unwatched(callee)
        return (names, callee.__dict__) if is_plain else None
    for function, names, defaults in _FUNCTIONS:
        if callee is function:
            by_position = [key for key in defaults if key != "approximate"][: len(arguments)]
            if len(by_position) < len(arguments):
                return None
            if any(key not in defaults or key in by_position for key in keywords):
                return None
            options = {**defaults, **dict(zip(by_position, arguments)), **keywords}
            return (names, options) if type(options.get("inplace", False)) is bool else None
    return None


def _is_in_place(callee: Any, options: dict[str, Any]) -> bool:
    return options.get("inplace") is True or any(callee is f for f in _ALWAYS_IN_PLACE)


def _has(options: dict[str, Any], settings: dict[str, Any]) -> bool:
    for key, wanted in settings.items():
        value = options.get(key, wanted)
        if type(value) not in (int, float, str) or value != wanted:
            return False
    return True


def activation_with(
    callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Activation | None:
    """What `callee(z, *arguments, **keywords)` applies, if it does nothing else."""
    activation = _unless_patched(callee, arguments, keywords)
    return None if activation is None or _is_patched(callee, activation) else activation


@remembered
def activation_of(callee: Any) -> Activation | None:
    return activation_with(callee, (), {})


def is_patched_activation(callee: Any) -> bool:
    activation = _unless_patched(callee, (), {})
    return activation is not None and _is_patched(callee, activation)


def _is_patched(callee: Any, activation: Activation) -> bool:
    """One of torch's functions calls on the same others as its module does."""
    is_module = isinstance(callee, nn.Module)
    return not runs_as_shipped(
        type(callee) if is_module else DEFINITIONS[activation.name].modules[0]
    )


def _unless_patched(
    callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Activation | None:
    spelling = _spelling(callee, arguments, keywords)
    if spelling is None:
        name = timm.activation_of(type(callee)) or transformers.activation_of(callee)
        is_plain = not (arguments or keywords) and name is not None and is_unwatched(callee)
        return Activation(name) if name and is_plain else None
    names, options = spelling
    for name in names:
        definition = DEFINITIONS[name]
        if definition.leaks:
            slope = options.get("negative_slope")
            if type(slope) not in (int, float) or not -math.inf < slope < math.inf:
                return None
            # torch's own backward refuses a negative slope in place.
            refused = slope < 0 and _is_in_place(callee, options)
            return None if refused else Activation(name, float(slope))
        if not definition.settings or _has(options, definition.settings):
            return Activation(name)
    return None


def works_in_place(
    callee: Any, arguments: tuple[Any, ...] = (), keywords: dict[str, Any] = _NO_KEYWORDS
) -> bool:
    spelling = _spelling(callee, arguments, keywords)
    return spelling is not None and _is_in_place(callee, spelling[1])


def may_be_activation(callee: Any) -> bool:
    """Whether it is one of our activations, given the right options."""
    return _spelling(callee, (), {}) is not None or _unless_patched(callee, (), {}) is not None
