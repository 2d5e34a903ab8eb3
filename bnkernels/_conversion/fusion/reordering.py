"""Which code may be reordered, to run before a norm that is deferred.

The allowed code is what the shortcuts of real residual blocks are made of: reading attributes or a
list's items, testing them, calling a layer on one tensor, and assigning to local variables. This
file judges only the syntax. At run time each such step goes through `Deferred`, which looks at the
actual values.
"""

import ast
from dataclasses import dataclass, field

from .roles import ABSENT, IDENTITY, INERT, NORM, Resolver


class UnfusableError(Exception):
    """Why a batch norm stays as it is."""


def mask_in(call: ast.Call) -> ast.expr | None:
    """What it passes as a layer's mask, if it passes only that and an input."""
    match call.args, call.keywords:
        case ([input], [ast.keyword("mask", mask)]) | ([input, ast.Constant(None), mask], []):
            is_starred = isinstance(input, ast.Starred) or isinstance(mask, ast.Starred)
            return None if is_starred else mask
    return None


class Variables:
    """What is known of a function's variables, and the way up through its syntax tree."""

    def __init__(self, function: ast.FunctionDef, resolver: Resolver) -> None:
        self.function, self.resolver = function, resolver
        nodes = list(ast.walk(function))
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._parameters = {n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)}
        self._deleted = {n.name for n in nodes if isinstance(n, ast.ExceptHandler)}
        self._deleted |= {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Del}

    def ancestors(self, node: ast.AST) -> list[ast.AST]:
        parent = self.parents[node]
        return [] if parent is self.function else [parent, *self.ancestors(parent)]

    def around(self, statement: ast.AST) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The statements of its block that come before it, and those after it."""
        for _, block in ast.iter_fields(self.parents[statement]):
            if isinstance(block, list) and statement in block:
                return block[: block.index(statement)], block[block.index(statement) + 1 :]
        raise AssertionError

    def is_bound(self, name: str, at: ast.AST) -> bool:
        """Whether reading the variable there is sure not to raise."""
        if name in self._deleted:
            return False
        if name in self._parameters or self.resolver.is_defined_outside(name):
            return True
        for statement in (n for n in (at, *self.ancestors(at)) if isinstance(n, ast.stmt)):
            loop = self.parents[statement]
            if _binds(self.around(statement)[0], name) or (
                isinstance(loop, ast.For) and statement in loop.body and _binds([loop.target], name)
            ):
                return True
        return False

    def is_bound_after(self, name: str, branch: ast.If, block: list[ast.stmt]) -> bool:
        """The same at the end of one of the branch's two blocks."""
        return self.is_bound(name, branch) or (name not in self._deleted and _binds(block, name))


def _binds(nodes: list, name: str) -> bool:
    """Whether running these to their end is sure to assign the variable."""

    def does(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=assigned):
                return assigned == name
            case ast.Assign(targets=targets) | ast.Tuple(elts=targets):
                return _binds(targets, name)
            case ast.AnnAssign(target=target, value=value):
                return value is not None and does(target)
            case ast.If(body=body, orelse=orelse):
                return _binds(body, name) and _binds(orelse, name)
        return False

    return any(map(does, nodes))


@dataclass
class Reordering:
    """Collects the steps that the rewritten code must guard."""

    variables: Variables
    steps: list[ast.expr] = field(default_factory=list)  # reads and calls
    tests: list[ast.expr] = field(default_factory=list)  # values whose truth is taken

    def allow(self, code: ast.AST) -> None:
        inner = self._parts_of(code)
        if inner is None:
            raise UnfusableError(f"it cannot safely wait for line {getattr(code, 'lineno', 0)}")
        for part in inner:
            self.allow(part)

    def allow_test(self, test: ast.expr) -> None:
        self._tested(test)
        self.allow(test)

    def _tested(self, *values: ast.expr) -> None:
        for value in values:
            match value:
                case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.UnaryOp(ast.Not()):
                    pass  # a bool
                case _:
                    self.tests.append(value)

    def _parts_of(self, code: ast.AST) -> list | None:
        """What it evaluates, or None if it is not allowed."""
        resolver = self.variables.resolver
        match code:
            case (
                ast.Constant() | ast.Pass() | ast.UnaryOp(ast.USub(), ast.Constant(int() | float()))
            ):
                return []
            case ast.Name(ctx=ast.Load()):
                return [] if self.variables.is_bound(code.id, code) else None
            case ast.keyword(str(), value):
                return [value]
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                return [value] if name in resolver.private else None
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                return [left, right]
            case ast.UnaryOp(ast.Not(), operand):
                self._tested(operand)
                return [operand]
            case ast.BoolOp(_, values):
                self._tested(*values[:-1])
                return values
            case ast.IfExp(test, body, orelse):
                self._tested(test)
                return [test, body, orelse]
            case ast.If(test, body, orelse):
                self._tested(test)
                return [test, *body, *orelse]
            case ast.Attribute(owner, name, ast.Load()) if not name.startswith("__"):  # not mangled
                self.steps.append(code)
                return [owner]
            case ast.Subscript(owner, ast.Constant(int()), ast.Load()):
                self.steps.append(code)
                return [owner]
            case ast.Call(callee, [input], []) if resolver.may_be(
                callee, INERT, IDENTITY, NORM, ABSENT
            ):
                self.steps.append(code)
                return [callee, input]
            case ast.Call(callee, [input, *_]) if mask_in(code) and resolver.may_be(
                callee, NORM, ABSENT
            ):
                self.steps.append(code)
                return [callee, input, mask_in(code)]
        return None
