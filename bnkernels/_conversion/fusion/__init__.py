"""Finds batch norm → activation and batch norm → add → activation in a model: see docs/fusion.md.

The parent module gets a generated subclass with rewritten methods. The layers stay as they are, so
a tool that replaces or folds one still finds the activation where it was.
"""

from torch import nn

from ..derived import blueprint_of, derive
from .findings import FUSING_KINDS, findings_in


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        blueprint = blueprint_of(module)
        if blueprint and blueprint.kind in FUSING_KINDS:
            module.__class__ = blueprint.base


def fuse(model: nn.Module) -> None:
    unfuse(model)
    for parent in model.modules():
        if blueprint := findings_in(parent)[0]:
            parent.__class__ = derive(blueprint)
