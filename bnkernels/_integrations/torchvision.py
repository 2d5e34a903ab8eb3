"""torchvision's frozen batch norm, and the container that its detectors' backbones are."""

from typing import Any

from torch import nn

from .names import has_forward_of


def is_frozen_norm(cls: Any) -> bool:
    return has_forward_of(cls, "torchvision", "FrozenBatchNorm2d")


def is_tapped_sequence(cls: Any) -> bool:
    """Whether it runs its modules in turn, and returns the results that `return_layers` names."""
    is_getter = has_forward_of(cls, "torchvision", "IntermediateLayerGetter")
    return is_getter and cls.items is nn.ModuleDict.items
