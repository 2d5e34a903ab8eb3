"""Opacus refuses batch norm, which would void its privacy guarantee, and an instance norm with
running statistics. But it knows them by exact type.

It walks a model's modules before it looks one up. So each layer introduces its class during that
walk, which works whichever package was imported first, and imports nothing.
"""

import sys
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._kinds import kind_of


def named_modules(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if not is_dynamo_compiling():
        _introduce(type(self))
    return nn.Module.named_modules(self, *arguments, **keywords)


def _introduce(cls: type) -> None:
    tables = getattr(sys.modules.get("opacus.validators"), "ModuleValidator", None)
    if tables is None or cls in tables.VALIDATORS:
        return
    kind: Any = kind_of(cls)
    if kind.per_sample:
        for table in (tables.VALIDATORS, tables.FIXERS):
            table[cls] = table[kind.classes[0]]
        return

    def fix(layer: Any, **options: Any) -> nn.Module:
        stock = layer._stands_in_for[0][0] if hasattr(layer, "_stands_in_for") else None
        is_plain = getattr(type(layer).forward, "__module__", "") == "bnkernels._layers.layer"
        if (
            stock in tables.FIXERS
            and is_plain
            and not (layer.activation or "_took_residual" in vars(layer))
        ):
            return tables.FIXERS[stock](layer, **options)
        return layer  # which is then refused, rather than losing what it does besides

    tables.VALIDATORS[cls] = lambda layer: tables.VALIDATORS[nn.BatchNorm2d](layer)
    tables.FIXERS[cls] = fix
