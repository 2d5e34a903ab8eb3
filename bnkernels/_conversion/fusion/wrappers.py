"""Finds how a module's `forward` ends, if it ends by calling its children in turn.

    def forward(self, x):
        x = self.pad(x) * 2             the start, which may be any code
        x = self.norm(self.conv(x))     the end: one stage,
        if self.pool is not None:
            x = self.pool(x)            and an optional one
        return x

Those children can then be run as the parts of a sequence, so that a last norm may wait for what the
caller does next. The module's class stays as it is.
"""

import ast
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..._layers.base import is_read_plainly
from ..._source import Source, SourceError, called_in_turn, statements_of
from ..._torch import constant
from ..derived import blueprint_of, unfused_class

Stage = tuple[tuple[str, ...], bool]  # children's names, and whether the first may be None


def _optional_child(statements: list[ast.stmt], owner: str, variable: str) -> tuple[str, int]:
    """The child that the last statements call on the variable, if it is there, and their count."""
    match statements[-1]:
        case ast.If(test, [ast.Assign([ast.Name(target)], value)], []) if target == variable:
            names, input = called_in_turn(value, owner)
            if len(names) == 1 and ast.unparse(input) == variable:
                if ast.unparse(test) == f"{owner}.{names[0]} is not None":
                    return names[0], 1
                match test:
                    case ast.Compare(ast.Name(alias), [ast.IsNot()], [ast.Constant(None)]):
                        read = f"{alias} = getattr({owner}, '{names[0]}', None)"
                        if [*map(ast.unparse, statements[-2:-1])] == [read]:
                            return names[0], 2 * (alias != variable)
    return "", 0


def _result(value: Any, goes_on: bool) -> ast.expr:
    return ast.Tuple([value or ast.Constant(None), ast.Constant(goes_on)], ast.Load())


def cut(tree: ast.FunctionDef, owner: str) -> tuple[Stage, ...]:
    """Returns the end, and leaves the start in the tree. That then returns a value, and whether the
    end is still to be run on it."""
    *statements, last = statements_of(tree) or [ast.Pass()]
    names, value = called_in_turn(last.value, owner) if isinstance(last, ast.Return) else ((), None)
    stages = [(names, False)] * bool(names)
    while isinstance(value, ast.Name) and statements:
        name, count = _optional_child(statements, owner, value.id)
        match statements[-1]:
            case ast.If() if count:
                stages.append(((name,), True))
            case ast.Assign([ast.Name(value.id)], call) if called_in_turn(call, owner)[0]:
                (names, value), count = called_in_turn(call, owner), 1
                stages.append((names, False))
            case _:
                break
        del statements[-count:]
    returns: Any = [n for each in statements for n in ast.walk(each) if isinstance(n, ast.Return)]
    for early in returns:
        early.value = _result(early.value, goes_on=False)
    tree.body = [*statements, ast.copy_location(ast.Return(_result(value, goes_on=True)), last)]
    return tuple(reversed(stages))


@functools.cache
def _end_of(forward: FunctionType, code: Any) -> tuple[tuple[Stage, ...], bool]:
    try:
        tree = Source(forward).tree
    except SourceError:
        return (), False
    inner = (ast.FunctionDef, ast.Lambda, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    owner, input = code.co_varnames[:2]
    rebinds = any(type(n) is ast.Name and n.id == owner and type(n.ctx) is ast.Store for n in nodes)
    if rebinds or code.co_cellvars or any(isinstance(node, inner) for node in nodes):
        return (), False
    stages = cut(tree, owner)
    takes_more = code.co_argcount - len(forward.__defaults__ or ()) > 2 or code.co_kwonlyargcount
    return stages, bool(takes_more) or ast.unparse(tree.body[0]) != f"return ({input}, True)"


def end_of(module: nn.Module) -> tuple[tuple[Stage, ...], bool]:
    """Its stages, and whether it has a start. Without a start it does nothing else."""
    return _end_if_plain(unfused_class(module).forward)


@constant
def _end_if_plain(forward: Any) -> tuple[tuple[Stage, ...], bool]:
    is_plain = type(forward) is FunctionType and forward.__code__.co_argcount > 1
    return _end_of(forward, forward.__code__) if is_plain else ((), False)


def has_end(module: Any) -> bool:
    """Whether it has one, all of whose children can be read without running the user's code."""
    stages = end_of(module)[0] if isinstance(module, nn.Module) and module._modules else ()
    return len(stages) > 0 and all(is_read_plainly(module, n) for names, _ in stages for n in names)


def parts_in(module: nn.Module, stages: tuple[Stage, ...]) -> Iterator[Any]:
    """Each stage's children are read only when it is reached, as the forward would read them."""
    for names, is_optional in stages:
        parts = [getattr(module, name) for name in names]
        if not (is_optional and parts[0] is None):
            yield from parts


# Makes the function for a start, from a forward and its module's roles. `findings.py` sets it.
compile_start: Any = None


def start(module: nn.Module, input: Any) -> tuple[Any, bool]:
    blueprint, forward = blueprint_of(module), unfused_class(module).forward
    roles = blueprint.details if blueprint and blueprint.kind == "fused" else ()
    return compile_start(forward, forward.__code__, roles)(module, input)
