"""Runs the original class's forward, when something that a layer stands in for is patched."""

from typing import Any

from torch.nn.modules.instancenorm import _InstanceNorm

from .._fallback.notices import note_patch
from .._patches import Place, first_patched, places_of
from . import freezing


def standing_in_for(original: Any) -> tuple[Place, ...]:
    """For a class's `_stands_in_for`: each function that it replaces, and where that is found."""
    is_instance = issubclass(original, _InstanceNorm)
    methods = "forward", *("_apply_instance_norm", "_handle_no_batch_input") * is_instance
    return tuple(place for method in methods for place in places_of(original, method))


def is_patched(layer: Any) -> bool:
    return first_patched(type(layer)._stands_in_for) is not None


def by_patch(layer: Any, input: Any) -> Any:
    freezing.enforce(layer)
    note_patch(original_of(layer).__name__)
    return original_of(layer).forward(layer, input)


def original_of(layer: Any) -> Any:
    return type(layer)._stands_in_for[0][0]
