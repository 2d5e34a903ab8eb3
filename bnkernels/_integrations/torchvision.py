"""torchvision's tensors, and the container of its detectors' backbones."""

from typing import Any

from torch import nn

from .._foreign import has_forward_of, is_named


def is_tapped_sequence(cls: Any) -> bool:
    """Whether it runs its modules in turn, and returns the results that `return_layers` names."""
    is_getter = has_forward_of(cls, "torchvision", "IntermediateLayerGetter")
    return is_getter and cls.items is nn.ModuleDict.items


def is_tv_tensor(cls: type) -> bool:
    return is_named(cls, "torchvision", "TVTensor")
