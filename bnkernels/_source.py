"""From a function to its syntax tree and back.

The tree is trusted only if it compiles to the very code that runs. The new function keeps the file
and the line numbers, so that tracebacks and TorchScript find the original text.
"""

import __future__

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any


class SourceError(Exception):
    """Why a function's source cannot be had."""


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


class Source:
    def __init__(self, function: FunctionType) -> None:
        self._function, code = function, function.__code__
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        try:
            file = ast.parse(text)
        except SyntaxError:
            raise SourceError(f"the source of {function.__qualname__} has changed") from None
        definitions = [
            node
            for node in ast.walk(file)
            if isinstance(node, ast.FunctionDef)
            and node.name == code.co_name
            and min([node.lineno, *(d.lineno for d in node.decorator_list)]) == code.co_firstlineno
        ]
        if not definitions:
            raise SourceError(f"the source of {function.__qualname__} is not available")
        self.tree = definitions[0]
        # A notebook compiles a cell statement by statement, which gives other code than a file's.
        alone = [statement for statement in file.body if self.tree in ast.walk(statement)]
        if not any(self._compiles_to_the_code(statements) for statements in (alone, file.body)):
            raise SourceError(f"the source of {function.__qualname__} is not the code that runs")
        classes = (node for node in ast.walk(alone[0]) if isinstance(node, ast.ClassDef))
        self._classes = [node.name for node in classes if self.tree in ast.walk(node)]

    def _compile(self, statements: list[ast.stmt]) -> CodeType:
        code = self._function.__code__
        module = ast.fix_missing_locations(ast.Module(statements, []))
        flags = code.co_flags & __future__.annotations.compiler_flag
        compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
        place = code.co_name, code.co_firstlineno
        return next(c for c in codes_in(compiled) if (c.co_name, c.co_firstlineno) == place)

    def _compiles_to_the_code(self, statements: list[ast.stmt]) -> bool:
        try:
            return self._compile(statements) == self._function.__code__
        except SyntaxError:  # such as a cell's `await`
            return False

    def to_function(self, helpers: dict[str, Any]) -> FunctionType:
        """The function as `tree` now has it. The helpers go in its closure, so that it needs
        nothing of its class or its module, and works wherever a wrapper keeps it."""
        old = self._function
        cells = dict(zip(old.__code__.co_freevars, old.__closure__ or ()))
        cells |= {name: CellType(value) for name, value in helpers.items()}
        # A class of the same name, for `super()` and private names, within a scope for the cells.
        own = self._classes[-1] if self._classes else self.tree.name
        scope: Any = ast.parse(f"def _scope({', '.join(cells)}):\n class {own}: pass").body[0]
        (scope.body[0] if self._classes else scope).body = [self.tree]
        if own not in cells:
            scope.body.insert(0, ast.Global([own]))
        code = self._compile([scope])
        closure = tuple(cells[name] for name in code.co_freevars)
        new = FunctionType(code, old.__globals__, None, old.__defaults__, closure)
        new.__kwdefaults__ = old.__kwdefaults__
        functools.update_wrapper(new, old)
        del new.__wrapped__  # type: ignore[attr-defined]
        return new


def statements_of(tree: ast.FunctionDef) -> list[ast.stmt]:
    return tree.body[ast.get_docstring(tree) is not None :]


def called_in_turn(value: Any, owner: str) -> tuple[tuple[str, ...], Any]:
    """For `owner.b(owner.a(x))`, it gives ("a", "b") and `x`."""
    match value:
        case ast.Call(ast.Attribute(ast.Name(name), member), [input], []) if name == owner:
            if not (member.startswith("__") or isinstance(input, ast.Starred)):
                earlier, input = called_in_turn(input, owner)
                return (*earlier, member), input
    return (), value
