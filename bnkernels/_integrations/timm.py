"""timm's layers, whose forward is a norm, then `drop`, then `act`, and its activations."""

import sys
from typing import Any

from .._foreign import has_forward_of

_NORM_ACTS = "BatchNormAct2d", "SyncBatchNormAct", "GroupNormAct", "GroupNorm1Act"
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "HardSwishMe"), "hardswish"),
    **dict.fromkeys(("Swish", "SwishMe"), "silu"),
    **dict.fromkeys(("Mish", "MishMe"), "mish"),
    **{"GELU": "gelu", "GELUTanh": "gelu_tanh"},
}


def is_norm_act(cls: Any) -> bool:
    return any(has_forward_of(cls, "timm", name) for name in _NORM_ACTS)


def is_frozen_norm_act(cls: Any) -> bool:
    """Whether it is timm's frozen layer with an activation. The one without is torchvision's."""
    return has_forward_of(cls, "timm", "FrozenBatchNormAct2d")


def synchronised_form(cls: Any) -> Any:
    """timm's synchronised twin of the class. A user's subclass has none."""
    is_own = is_norm_act(cls) and cls.__module__ == cls.forward.__module__
    return sys.modules[cls.__module__].SyncBatchNormAct if is_own else None


def activation_of(cls: type) -> str | None:
    is_timms = cls.__name__ in _ACTIVATIONS and cls.__module__.startswith("timm.layers.activations")
    return _ACTIVATIONS[cls.__name__] if is_timms else None
