"""Opacus refuses batch norm, which would void its privacy guarantee, and an instance norm with
running statistics. For the norms that it accepts, it has rules for each sample's gradients. But it
knows all of them by exact type.

It walks a model's modules before it looks one up. So each layer introduces its class during that
walk, which works whichever package was imported first, and imports nothing.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import batchnorm

from .._kinds import kind_of


def named_modules(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    if not is_dynamo_compiling():
        _introduce(type(self))
    return nn.Module.named_modules(self, *arguments, **keywords)


def _is_plain(cls: Any) -> bool:
    return getattr(cls.forward, "__module__", "") == "bnkernels._layers.layer"


def _gradients_of_samples(layer: Any, inputs: list[Tensor], grad: Tensor) -> dict[Tensor, Tensor]:
    """Runs the layer again, with a row of its parameters for each sample."""
    x, residual, *_ = *inputs, None
    if layer.activation and residual is None and "_took_residual" in vars(layer):
        raise ValueError("Opacus does not see keyword arguments: pass the residual by position")
    call = layer._call(None)
    if call.training:  # the statistics have moved already
        call = call._replace(running_mean=None, running_var=None)
    own = {name: t for name in ("weight", "bias") if (t := getattr(call, name)) is not None}
    rows = {name: t.detach().expand(len(x), -1).requires_grad_() for name, t in own.items()}
    with torch.enable_grad():
        y = layer._compute(call._replace(segment_size=1, by_segment=True, **rows), x, residual)
    grads = torch.autograd.grad(y, [*rows.values()], grad)
    return {t: of_rows for t, of_rows in zip(own.values(), grads) if t.requires_grad}


def _introduce(cls: type) -> None:
    tables = getattr(sys.modules.get("opacus.validators"), "ModuleValidator", None)
    if tables is None or cls in tables.VALIDATORS:
        return
    kind: Any = kind_of(cls)
    if kind.per_sample:
        for table in (tables.VALIDATORS, tables.FIXERS):
            if kind.classes[0] in table:
                table[cls] = table[kind.classes[0]]
        if _is_plain(cls):
            sys.modules["opacus.grad_sample"].register_grad_sampler(cls)(_gradients_of_samples)
        return

    def fix(layer: Any, **options: Any) -> nn.Module:
        stock = layer._stands_in_for[0][0] if hasattr(layer, "_stands_in_for") else None
        is_known = stock in tables.FIXERS and _is_plain(type(layer))
        if is_known and not (layer.activation or "_took_residual" in vars(layer)):
            return tables.FIXERS[stock](layer, **options)
        return layer  # which is then refused, rather than losing what it does besides

    tables.VALIDATORS[cls] = lambda layer: tables.VALIDATORS[batchnorm.BatchNorm2d](layer)
    tables.FIXERS[cls] = fix
