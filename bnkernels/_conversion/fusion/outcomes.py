"""For each of a model's converted layers: what it is fused with, or why it is not."""

import dis
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ... import _torch
from ..._layers.base import Norm, is_patched
from ..._layers.layer import Layer
from ..._patches import first_patched
from ..._source import codes_in
from ..locations import code_of, location_of
from . import plain
from .chains import RETURNED
from .findings import IN_EVAL, LAST, findings_in, is_in_force, why_no_activation
from .meaning import activation_of

NOT_ASKED = "convert(model, fuse=True) would fuse it"


class Outcome(NamedTuple):
    fused: bool
    text: str  # with what, or why not
    location: str = ""

    def __str__(self) -> str:
        return self.text if self.fused else self.text + self.location


def _users_classes(module: nn.Module) -> Iterator[type]:
    for cls in type(module).__mro__[:-1]:
        is_generated = "_bnkernels_blueprint" in vars(cls)
        if not (is_generated or cls.__module__.startswith(("torch.nn.", "bnkernels"))):
            yield cls


def _owner_of(model: nn.Module, name: str) -> tuple[list[type], str]:
    """The classes of the nearest module around the layer that torch does not define, and its
    attribute that leads to the layer."""
    path = name.split(".") if name else []
    while path:
        attribute = path.pop()
        if classes := [*_users_classes(model.get_submodule(".".join(path)))]:
            return classes, attribute
    return [], ""


def _location_of_class(classes: list[type], method: str) -> str:
    return next((location_of(vars(cls)[method]) for cls in classes if method in vars(cls)), "")


def _line_that_reads(member: Any, attribute: str) -> int | None:
    code = code_of(member) if isinstance(member, (FunctionType, property)) else None
    for inner in codes_in(code) if code else ():
        for step in dis.get_instructions(inner):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == attribute:
                return next(line for _, end, line in inner.co_lines() if step.offset < end)
    return None


def _why_no_call(classes: list[type], attribute: str) -> Outcome:
    for cls, name, member in ((c, *entry) for c in classes for entry in vars(c).items()):
        if name != "__init__" and (line := _line_that_reads(member, attribute)):
            is_overridden = inspect.getattr_static(classes[0], name) is not member
            text = "is overridden" if is_overridden else "does not simply call it on one tensor"
            return Outcome(
                False, f"{cls.__name__}.{name} uses it, but {text}", location_of(member, line)
            )
    text = f"no method of {classes[0].__name__} names it" if classes else "no module calls it"
    return Outcome(False, text, _location_of_class(classes, "forward"))


def _own_outcome(layer: Any) -> Outcome | None:
    """What follows from the layer alone, whoever calls it."""
    if is_patched(layer) and (patched := first_patched(layer._stands_in_for)):
        owner, name, _ = patched
        return Outcome(
            False, f"{owner.__name__}.{name} is patched", location_of(getattr(owner, name))
        )
    if isinstance(layer, Layer) and layer.activation is not None:
        return Outcome(True, layer.activation)
    if layer._followers and plain.runs_our_forward(layer):
        location = _location_of_class([*_users_classes(layer)], "forward")
        *between, last = (getattr(layer, name) for name in layer._followers)
        if not all(map(plain.may_be_identity, between)):
            return Outcome(
                False, f"its `{layer._followers[0]}` runs before its activation", location
            )
        if not (activation := activation_of(last)):
            return Outcome(False, why_no_activation(last), location)
        if not (layer._fuses and all(map(plain.is_identity, between))):
            return Outcome(False, IN_EVAL if layer._fuses else NOT_ASKED, location)
        return Outcome(True, activation.name, location)
    is_call = type(layer).__call__ is not nn.Module.__call__
    if is_call or not plain.runs_our_forward(layer):
        own = type(layer).__call__ if is_call else type(layer).forward
        return Outcome(False, "its class has its own forward or __call__", location_of(own))
    if not plain.is_unwatched(layer):
        tables = (vars(layer)[name].values() for name in _torch.HOOKS)
        first = next((hook for hooks in tables for hook in hooks), layer.forward)
        return Outcome(False, "it has a hook or its own forward", location_of(first))
    return None


def outcomes_in(model: nn.Module) -> dict[str, Outcome]:
    """It changes nothing."""
    found: dict[nn.Module, Outcome] = {}
    for parent in model.modules():  # from the outside in
        for finding in findings_in(parent)[1]:
            layer, outcome = finding.layer, Outcome(*finding[1:])
            if outcome.fused and not is_in_force(finding, parent):
                outcome = Outcome(False, NOT_ASKED, finding.location)
            # A module's caller knows better what follows its last layer.
            is_known = layer in found and (
                found[layer].fused
                or found[layer].text == NOT_ASKED
                or outcome.text in (LAST, RETURNED)
            )
            if outcome.fused or not is_known:
                found[layer] = outcome
    outcomes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Norm):
            classes, attribute = _owner_of(model, name)
            # A layer whose own activation is an identity may be fused with its caller's.
            outer, is_direct = found.get(layer), isinstance(layer, Layer) and layer.activation
            outcome = (
                outer
                if outer and outer.fused
                else _own_outcome(layer) or outer or _why_no_call(classes, attribute)
            )
            if outcome.fused and not is_direct and plain.has_global_hooks():
                outcome = Outcome(False, "a hook is registered for every module", outcome.location)
            if not outcome.location and classes:
                owner = classes[0].__name__ + _location_of_class(classes, "__init__")
                outcome = outcome._replace(location=f"; it is part of {owner}")
            outcomes[name or "the model"] = outcome
    return outcomes
