"""Finds batch norm → activation and batch norm → add → activation in a model: see docs/fusion.md.

The parent module gets a generated subclass with rewritten methods. The layers stay as they are, so
a tool that replaces or folds one still finds the activation where it was.
"""

from torch import nn

from ..derived import derive, unfused_class
from .findings import findings_in


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if (cls := unfused_class(module)) is not type(module):
            module.__class__ = cls


def fuse(model: nn.Module) -> None:
    unfuse(model)
    for parent in model.modules():
        if blueprint := findings_in(parent)[0]:
            parent.__class__ = derive(blueprint)
