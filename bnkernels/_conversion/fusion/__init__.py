"""Finds batch norm → activation and batch norm → add → activation in a model: see docs/fusion.md.

The parent module gets a generated subclass with rewritten methods. The layers stay as they are, so
a tool that replaces or folds one still finds the activation where it was.
"""

import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..._integrations import torchvision
from ..._layers.modules import as_stock_forward
from ..derived import Blueprint, blueprint_of, derive, makers, obstacle_to_deriving
from . import plain, sequences
from .meaning import activation_of
from .overtaking import UnfusableError
from .rewrite import Site, rewrite
from .roles import NORM, Roles, matches, members, roles_in

Outcome = tuple[nn.Module, bool, str]  # a layer, whether it is fused, and with what or why not


def is_sequence(module: nn.Module) -> bool:
    cls: Any = type(module)
    return cls.forward in (nn.Sequential.forward, sequences.sequence) and (
        getattr(cls, "__iter__", None) is nn.Sequential.__iter__
    )


@functools.cache
def _rewritten(base: type, roles: Roles) -> tuple[dict[str, FunctionType], list[Site]]:
    """The class's methods that have something to fuse, and a report of each batch norm call."""
    paths = [path for path, role in roles if role == NORM]
    names = {path.replace("[]", "").rpartition(".")[2] for path in paths}
    methods: dict[str, FunctionType] = {}
    sites: list[Site] = []
    for name in dir(base):
        function = inspect.getattr_static(base, name, None)
        if not isinstance(function, FunctionType) or name.startswith("__"):
            continue
        code = inspect.unwrap(function).__code__
        used = set(code.co_names) | ({"self"} if name == "forward" else set())
        if not (code.co_argcount and names & used):
            continue
        try:
            if code is not function.__code__:
                raise UnfusableError(f"{function.__qualname__} is decorated")
            method, found = rewrite(function, roles)
        except UnfusableError as error:
            method, found = None, [Site(path, False, str(error)) for path in paths]
        sites += found
        if method:
            methods[name] = method
    return methods, sites


makers["fused"] = lambda base, roles: ((), _rewritten(base, roles)[0])
makers["fused_sequence"] = lambda base, _: ((), {"forward": sequences.sequence})
makers["fused_taps"] = lambda base, _: (
    (),
    {"forward": sequences.tapped_sequence, "_stock_forward": as_stock_forward(base.forward)},
)


def _in_sequence(parent: nn.Module, taps: Any) -> Iterator[Outcome]:
    """What can be fused in a sequence. A result that `taps` names has a second user."""
    parts: list[Any] = []
    for name, part in parent._modules.items():
        parts += [part] * (not plain.is_identity(part)) + [None] * (name in taps)
    for part, following in zip(parts, [*parts[1:], None]):
        if plain.is_norm(part):
            activation = activation_of(following)
            reason = "no fusable activation follows it"
            yield part, bool(activation), activation.name if activation else reason


def _fuse_within(parent: nn.Module) -> list[Outcome]:
    if is_sequence(parent):
        outcomes = list(_in_sequence(parent, ()))
        blueprint = Blueprint("fused_sequence", type(parent))
    elif torchvision.is_tapped_sequence(type(parent)):
        outcomes = list(_in_sequence(parent, parent.return_layers))
        blueprint = Blueprint("fused_taps", type(parent))
    else:
        layers = [(path, part) for path, part in members(parent) if plain.is_norm(part)]
        if not layers:
            return []
        roles = roles_in(parent)
        blueprint = Blueprint("fused", type(parent), roles)
        outcomes = [
            (layer, site.fused, site.outcome)
            for site in _rewritten(blueprint.base, roles)[1]
            for path, layer in layers
            if matches(site.path, path)
        ]
    obstacle = obstacle_to_deriving(parent)
    if "forward" in vars(parent) or type(parent).__module__.startswith("torch.ao"):
        obstacle = "it has a forward set on the instance, or belongs to quantization"
    if obstacle:
        return [(layer, False, f"of its parent: {obstacle}") for layer, _, _ in outcomes]
    if any(fused for _, fused, _ in outcomes):
        parent.__class__ = derive(blueprint)
    return outcomes


def _own_outcome(layer: Any) -> tuple[bool, str]:
    if layer.activation is not None:
        return True, "its own activation"
    if not layer._fuses:
        hooked = "it has a hook or its own forward"
        return False, "no call of it was found" if plain.is_norm(layer) else hooked
    if plain.is_identity(layer.drop) and (activation := activation_of(layer.act)):
        return True, activation.name
    return False, "its `drop` or `act` is not one that the kernels have"


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        blueprint = blueprint_of(module)
        if blueprint and blueprint.kind in ("fused", "fused_sequence", "fused_taps"):
            module.__class__ = blueprint.base


def fuse(model: nn.Module) -> dict[str, tuple[bool, str]]:
    """For each of our layers by name: whether it is fused, and with what or why not."""
    unfuse(model)
    outcomes: dict[nn.Module, tuple[bool, str]] = {}
    for parent in model.modules():
        for layer, fused, outcome in _fuse_within(parent):
            if fused or not outcomes.get(layer, (False,))[0]:
                outcomes[layer] = fused, outcome
    return {
        name or "the model": outcomes.get(layer) or _own_outcome(layer)
        for name, layer in model.named_modules()
        if isinstance(layer, plain.OURS)
    }
