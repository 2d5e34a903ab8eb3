"""What one module could fuse, among the batch norms that it calls."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from ..._integrations import timm, torchvision
from ..._kinds import takes
from ..._layers.base import Norm
from ..._patches import runs_as_shipped
from ..._source import Source, SourceError, codes_in
from ..derived import (
    Blueprint,
    Parts,
    StandIn,
    blueprint_of,
    code_in,
    makers,
    obstacle_to_deriving,
    unfused_class,
)
from ..locations import code_of, location_of
from ..recomputed import own_forward
from . import biases, plain, sequences, wrappers
from .meaning import activation_of, activation_with, is_patched_activation, may_be_activation
from .reordering import UnfusableError
from .rewrite import rewrite
from .roles import (
    ENDS_IN_NORM,
    NORM,
    TAKES_BIAS,
    Roles,
    ends_in_norm,
    first_part,
    members,
    roles_in,
)
from .sequences import last_part
from .sites import Site

LAST = "nothing follows it"
IN_EVAL = "a dropout runs before its activation, so they fuse only in eval"


class Finding(NamedTuple):
    layer: nn.Module
    fused: bool
    text: str  # with what, or why not
    location: str = ""  # of its call. A sequence has no source to point to.


class Rewritten(NamedTuple):
    methods: dict[str, FunctionType]  # those that have something to fuse
    sites: list[Site]  # a report of each call of a norm
    takes_biases: bool


def _name_in(path: str) -> str:
    return path.replace("[]", "").rpartition(".")[2]


def _rewritten(base: type, roles: Roles) -> Rewritten:
    return _rewrite_all(base, roles, code_in(base))


@functools.cache
def _rewrite_all(base: type, roles: Roles, _code: Any) -> Rewritten:
    methods: dict[str, FunctionType] = {}
    sites, takes_biases = list[Site](), False
    for name in sorted(dir(base), key=lambda name: name == "forward"):  # the last report wins
        function = inspect.getattr_static(base, name, None)
        code = code_of(function) if isinstance(function, FunctionType) else None
        if code is None or name.startswith("__") or not code.co_argcount:
            continue
        used = {name for each in codes_in(code) for name in each.co_names}
        used |= {"self"} if name == "forward" else set()
        paths = [p for p, role in roles if role in (NORM, ENDS_IN_NORM) and _name_in(p) in used]
        if not (paths or any(role == TAKES_BIAS and _name_in(p) in used for p, role in roles)):
            continue
        try:
            if code is not function.__code__:
                raise UnfusableError(f"{function.__qualname__} is decorated")
            method, found, takes = rewrite(function, roles, Source(function))
            takes_biases |= takes
        except (UnfusableError, SourceError) as error:
            method, found = None, [Site(path, location_of(function), str(error)) for path in paths]
        items = [path for path in paths if path.endswith("[]")]  # which a variable may hold
        for site in found:
            likely = [path for path in items if _name_in(path) in site.sources or not site.sources]
            sites += [site._replace(path=path) for path in likely] if site.path == "[]" else [site]
        if method:
            methods[name] = method
    return Rewritten(methods, sites, takes_biases)


@functools.cache
def _start_of(forward: FunctionType, _code: Any, roles: Roles) -> FunctionType:
    """The part of a forward before its end, with its own fusions: see `wrappers.py`."""
    source = Source(forward)
    wrappers.cut(source.tree, forward.__code__.co_varnames[0])
    with contextlib.suppress(UnfusableError):
        if method := rewrite(forward, roles, source)[0]:
            return method
    return source.to_function({})


wrappers.compile_start = _start_of


def _standing_in(base: type, methods: dict[str, Any]) -> Parts:
    made = {name: StandIn(base, name, method) for name, method in methods.items()}
    return (), made | ({"_generated_forward": made["forward"]} if "forward" in made else {})


def _for_container(base: type, forward: Any) -> Parts:
    """A pickle may be loaded while the container's forward is patched."""
    return _standing_in(base, {"forward": forward} if runs_as_shipped(base) else {})


makers["fused"] = lambda base, roles: _standing_in(base, _rewritten(base, roles).methods)
makers["fused_sequence"] = lambda base, _: _for_container(base, sequences.sequence)
makers["fused_taps"] = lambda base, _: _for_container(base, sequences.tapped_sequence)
makers["fused_features"] = lambda base, _: _standing_in(base, timm.collector(base, sequences.taps))


def why_no_activation(following: Any) -> str:
    name = getattr(following, "__name__", type(following).__name__)
    if isinstance(following, nn.Module) and not plain.is_unwatched(following):
        return f"the {name} after it has a hook or its own forward"
    if is_patched_activation(following):
        return f"the {name} after it, or a function that it calls, is patched"
    return f"the {name} after it is no activation that the kernels have"


def _parts_of(parent: nn.Module, taps: Any) -> list[tuple[str, Any]]:
    """What a sequence runs, each with its child's name. None follows a result that `taps` names."""
    parts: list[tuple[str, Any]] = []
    for name, child in parent._modules.items():
        parts += [(name, part) for part in [*sequences.leaves([child]), *[None] * (name in taps)]]
    return parts


def _passes_biases(parts: list[tuple[str, Any]]) -> bool:
    pairs = itertools.pairwise(each for each in parts if not plain.may_be_identity(each[1]))
    return any(
        name != other and biases.is_convolution(part) and plain.followers_of(after) is not None
        for (name, part), (other, after) in pairs
    )


def _in_sequence(parts: list[tuple[str, Any]]) -> Iterator[Finding]:
    """An inner sequence finds its own pairs."""
    for index, (name, part) in enumerate(parts):
        if not ends_in_norm(part):
            continue
        layer, rest, drops = last_part(part), parts[index + 1 :], False
        while rest and plain.may_be_identity(rest[0][1]):
            drops |= not plain.is_identity(rest.pop(0)[1])
        if not rest:
            yield Finding(layer, False, LAST)
        elif rest[0][1] is None:
            yield Finding(layer, False, "its result is one of those that are returned")
        elif not (activation := activation_of(rest[0][1])):
            yield Finding(layer, False, why_no_activation(rest[0][1]))
        elif rest[0][0] != name:
            yield Finding(layer, not drops, IN_EVAL if drops else activation.name)


def _judged(site: Site, parts: dict[str, Any]) -> tuple[bool, str]:
    """What would become of a call, with the module's present parts."""
    name, callee = site.spelling, parts.get(site.spelling, site.function)
    if site.obstacle:
        is_other = callee is not None and not may_be_activation(first_part(callee))
        return False, why_no_activation(first_part(callee)) if is_other else site.obstacle
    if site.options is not None and callee is not None:
        callee = first_part(callee)
        if not (activation := activation_with(callee, *site.options)):
            return False, why_no_activation(callee)
        name = activation.name
    between = (parts.get(path) for path in site.through)
    if any(plain.may_be_identity(part) and not plain.is_identity(part) for part in between):
        return False, IN_EVAL
    return True, "an add and " * site.adds + name + ", if its condition holds" * site.is_optional


def _in_methods(parent: nn.Module, blueprint: Blueprint) -> Iterator[Finding]:
    found = list(members(parent))
    for site in _rewritten(blueprint.base, blueprint.details).sites:
        fused, text = _judged(site, dict(found))
        for path, part in found:
            if path == site.path and ends_in_norm(part):
                yield Finding(last_part(part), fused, text, site.location)


def given_masks_by(parent: nn.Module) -> list[nn.Module]:
    """The batch norms to which its source passes a mask. It must not be fused."""
    norms = [(path, part) for path, part in members(parent) if isinstance(part, Norm)]
    found = [(path, part) for path, part in norms if takes(part, "mask")]
    cls: type = type(parent)
    sites = _rewritten(cls, tuple((path, NORM) for path, _ in found)).sites if found else []
    return [part for site in sites if site.has_mask for path, part in found if path == site.path]


def _kind_of_container(parent: nn.Module, base: Any) -> str:
    if plain.is_sequence(parent):
        return "fused_sequence"
    if torchvision.is_tapped_sequence(base) and runs_as_shipped(base):
        return "fused_taps"
    return "fused_features" if timm.collects_features(base) else ""


def findings_in(parent: nn.Module) -> tuple[Blueprint | None, list[Finding]]:
    """The blueprint of the class that would fuse them, if there is a need for one."""
    is_fused = (base := unfused_class(parent)) is not type(parent)
    if kind := _kind_of_container(parent, base):
        parts = _parts_of(parent, () if kind == "fused_sequence" else parent.return_layers)
        blueprint, findings = Blueprint(kind, base), [*_in_sequence(parts)]
        takes_biases = _passes_biases(parts)
    elif any(ends_in_norm(part) or plain.followers_of(part) for _, part in members(parent)):
        blueprint = Blueprint("fused", base, roles_in(parent))
        findings = [*_in_methods(parent, blueprint)]
        takes_biases = _rewritten(base, blueprint.details).takes_biases
    else:
        return None, []
    gains = [finding for finding in findings if finding.fused or finding.text == IN_EVAL]
    if not (gains or takes_biases) or is_fused:
        return blueprint if gains or takes_biases else None, findings
    obstacle = obstacle_to_deriving(parent)
    if (forward := own_forward(parent)) is not None:
        obstacle = f"it has a forward set on the instance{location_of(forward)}"
    elif base.__module__.startswith("torch.ao"):
        obstacle = "it belongs to quantization"
    if not obstacle:
        return blueprint, findings
    text = f"the {base.__name__} that calls it cannot be changed: {obstacle}"
    return None, [f._replace(fused=False, text=text) if f in gains else f for f in findings]


def is_in_force(finding: Finding, parent: nn.Module) -> bool:
    """Whether the parent's present class makes that fusion."""
    present = blueprint_of(parent)
    if present is None or present.kind != "fused":
        return unfused_class(parent) is not type(parent)
    sites = _rewritten(present.base, present.details).sites
    return any(site.location == finding.location and not site.obstacle for site in sites)
