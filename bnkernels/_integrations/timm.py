"""timm's norms, most of which go on to their own `drop` and `act`; its activations; and the
container of its backbones."""

import functools
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .._foreign import has_forward_of

FOLLOWERS = "drop", "act"
_NORM_ACTS = "BatchNormAct2d", "SyncBatchNormAct", "GroupNormAct", "GroupNorm1Act"
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "HardSwishMe"), "hardswish"),
    **dict.fromkeys(("Swish", "SwishMe"), "silu"),
    **dict.fromkeys(("Mish", "MishMe"), "mish"),
    **{"GELU": "gelu", "GELUTanh": "gelu_tanh"},
}


def is_norm_act(cls: Any) -> bool:
    return any(has_forward_of(cls, "timm", name) for name in _NORM_ACTS)


def is_group_norm(cls: Any) -> bool:
    """Its `fast_norm` flag only keeps autocast from widening the input, which we never do."""
    return any(has_forward_of(cls, "timm", name) for name in ("GroupNorm", "GroupNorm1"))


def collects_features(cls: Any) -> bool:
    """Whether its `_collect` runs its modules in turn, and gives what `return_layers` names."""
    return has_forward_of(cls, "timm", "FeatureDictNet", "_collect")


def collector(cls: Any, taps: Any) -> dict[str, Any]:
    """A method to stand in for that one, given a function that yields those names and results."""
    original = cls._collect

    @functools.wraps(original)  # whose source TorchScript then compiles
    def collect(self: Any, x: Tensor) -> dict[str, Tensor]:
        if getattr(self, "grad_checkpointing", False):
            return original(self, x)
        tapped = OrderedDict()
        for name, y in taps(self, x):
            is_several = isinstance(y, (tuple, list))
            tapped[name] = (torch.cat(y, 1) if self.concat else y[0]) if is_several else y
        return tapped

    return {"_collect": collect} if collects_features(cls) else {}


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
