"""Finds what a step could change, before it runs: all that its variables lead to."""

import gc
import sys
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .._source import codes_in

MOST_HOPS, MOST_ITEMS = 10, 10_000  # a longer container is taken for a data set
_LIBRARIES = {*sys.stdlib_module_names, "bnkernels", "numpy", "torch"}


def has_state(thing: Any) -> bool:
    """Whether it is a module, an optimizer, a scheduler, a gradient scaler or the like."""
    return hasattr(type(thing), "state_dict") and hasattr(thing, "__dict__")


def _is_users(module: Any) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _named_by(function: FunctionType) -> list[Any]:
    """The global variables that it names, also those of the user's other modules."""
    if not _is_users(function.__globals__.get("__name__")):
        return []
    names = {name for code in codes_in(function.__code__) for name in code.co_names}
    found = [function.__globals__.get(name) for name in names]
    modules = [each for each in found if type(each) is ModuleType and _is_users(each.__name__)]
    return found + [vars(module).get(name) for module in modules for name in names]


def _parts_of(thing: Any) -> list[Any]:
    kind = type(thing)  # since `isinstance` would wake a lazy proxy
    if kind is FunctionType:
        return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, *_named_by(thing)]
    if issubclass(kind, type):
        return [*vars(thing).values(), *thing.__bases__] if _is_users(thing.__module__) else []
    parts = [] if issubclass(kind, ModuleType | FrameType | Tensor) else gc.get_referents(thing)
    return parts if len(parts) <= MOST_ITEMS else []


def reached_from(start: Any) -> Iterator[Any]:
    """The tensors, generators and objects with state, from the nearest."""
    seen: dict[int, Any] = {}
    level = [start]
    for _ in range(MOST_HOPS):
        new = {id(thing): thing for thing in level if id(thing) not in seen}
        seen |= new
        for thing in new.values():
            if issubclass(type(thing), Tensor | torch.Generator) or has_state(thing):
                yield thing
        level = [part for thing in new.values() for part in _parts_of(thing)]


def nodes_from(nodes: list[Any], ends: Iterable[Any] = ()) -> Iterator[Any]:
    """The nodes of an autograd graph that these lead to, short of `ends`."""
    seen = {None, *ends}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
            yield node
