"""Sees that the code which a layer stands in for has been replaced, as test-time adaptation does
with `nn.BatchNorm2d.forward = other`. The replacement must then run, and not our kernels."""

from typing import Any

from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .._fallback.notices import note_patch
from . import staying


def _unless_patched(function: Any) -> Any:
    """The function, or None if a user put it there. A decorator copies names, but not globals."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return function if module.startswith(("torch.", "timm.", "torchvision.")) else None


def _place(owner: Any, name: str) -> tuple[Any, str, Any]:
    return owner, name, _unless_patched(getattr(owner, name))


_BATCH_NORM, _INSTANCE_NORM = _place(functional, "batch_norm"), _place(functional, "instance_norm")


def is_patched(layer: Any) -> bool:
    for owner, name, known in type(layer)._stands_in_for:
        if getattr(owner, name) is not known:
            return True
    return False


def by_patch(layer: Any, input: Any) -> Any:
    staying.enforce(layer)
    note_patch(original_of(layer).__name__)
    return original_of(layer).forward(layer, input)


def standing_in_for(original: Any) -> tuple[tuple[Any, str, Any], ...]:
    """For a class's `_stands_in_for`: each function that it replaces, and where that is found."""
    forward = _place(original, "forward")
    if issubclass(original, _InstanceNorm):
        steps = "_apply_instance_norm", "_handle_no_batch_input"
        return forward, _INSTANCE_NORM, *(_place(original, name) for name in steps)
    return (forward, _BATCH_NORM) if issubclass(original, _BatchNorm) else (forward,)


def original_of(layer: Any) -> Any:
    return type(layer)._stands_in_for[0][0]
