"""What each callee in a module's source is likely to be. These are hints on where rewriting pays:
the rewritten code checks the real objects when it runs."""

import ast
import builtins
import re
from collections.abc import Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ..._source import codes_in
from . import biases, meaning, plain, sequences

# Pickles hold these strings, in which "relu" stands for any activation.
NORM, ENDS_IN_NORM, ACTIVATION, ACTIVATION_IN_PLACE = "norm", "ends_in_norm", "relu", "relu_"
IDENTITY, ABSENT, INERT, ADD = "identity", "absent", "inert", "add"
BIASED, TAKES_BIAS = "biased", "takes_bias"  # it ends in a convolution with a bias; it is any norm
# Pairs such as ("self.bn1", NORM), with "self.norms[]" for the items of a container.
Roles = tuple[tuple[str, str], ...]
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def first_part(value: Any) -> Any:
    """What an open sequence runs first, identities aside. Anything else is its own first part."""
    parts = sequences.leaves([value])
    return next((part for part in parts if not plain.is_identity(part)), value)


def ends_in_norm(value: Any) -> bool:
    return plain.followers_of(sequences.last_part(value)) is not None


def _role_of(value: Any) -> str | None:
    if value is None:
        return ABSENT
    if value is plain.ADD:
        return ADD
    if meaning.may_be_activation(value):
        return ACTIVATION_IN_PLACE if meaning.works_in_place(value) else ACTIVATION
    if plain.is_norm(value):
        return NORM
    if plain.may_be_identity(value):
        return IDENTITY
    if sequences.is_open(value) and meaning.may_be_activation(first_part(value)):
        return ACTIVATION
    return None if plain.inert_parts(value) is None else INERT


def members(module: nn.Module, path: str = "self", depth: int = 2) -> Iterator[tuple[str, Any]]:
    """The module's attributes and theirs, each under every spelling that reaches it."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name, value in {**public, **module._modules}.items():
        indexed = isinstance(module, _CONTAINERS) and name in module._modules
        for spelling in [f"{path}.{name}", *[f"{path}[]"] * indexed]:
            yield spelling, value
            if depth > 1 and isinstance(value, nn.Module):
                yield from members(value, spelling, depth - 1)


def roles_in(module: nn.Module) -> Roles:
    found: set[tuple[str, str | None]] = set()
    for path, value in members(module):
        found.add((path, role := _role_of(value)))
        found.add((path, ENDS_IN_NORM if role != NORM and ends_in_norm(value) else None))
        found.add((path, TAKES_BIAS if plain.followers_of(value) is not None else None))
        found.add((path, BIASED if biases.is_convolution(sequences.last_part(value)) else None))
    return tuple(sorted((path, role) for path, role in found if role))


class Resolver:
    def __init__(self, function: FunctionType, roles: Roles) -> None:
        self._function, self._roles = function, roles
        code = function.__code__
        self._locals = {
            n for each in codes_in(code) for n in (*each.co_varnames, *each.co_cellvars)
        }
        self.private = {*code.co_varnames} - {*code.co_cellvars}  # no inner function sees these
        self._self = code.co_varnames[0]
        cells = zip(code.co_freevars, function.__closure__ or ())
        self._cells = dict(cells)

    def path(self, callee: ast.expr) -> str:
        """As in `Roles`. A local variable, such as a loop's, could be any container's item."""
        if isinstance(callee, ast.Name) and callee.id in self._locals:
            return "[]"
        text = re.sub(r"\[[^]]*\]", "[]", ast.unparse(callee))
        return re.sub(rf"^{self._self}\b", "self", text)

    def may_be(self, callee: ast.expr, *roles: str) -> bool:
        if any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(callee)):
            return False
        path = self.path(callee)
        if path == "[]" or path.startswith(("self.", "self[")):
            return any(role in roles and _matches(path, known) for known, role in self._roles)
        value = self.outer_value(callee)
        return value is not None and _role_of(value) in roles

    def is_defined_outside(self, name: str) -> bool:
        if name in self._cells:
            return self._cells[name] != CellType()
        scopes = self._function.__globals__, vars(builtins)
        return name not in self._locals and any(name in scope for scope in scopes)

    def outer_value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self.outer_value(node.value)
            return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in self._locals:
            return None
        if node.id not in self._cells:
            return self._function.__globals__.get(node.id)
        return self._cells[node.id].cell_contents if self.is_defined_outside(node.id) else None


def _matches(path: str, known: str) -> bool:
    return known.endswith("[]") if path == "[]" else path == known
