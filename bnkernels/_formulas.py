"""Recognises, by its source, a class of someone else's whose `forward` is one of our norms.

A forward with no branches is one formula, once its variables are written out. That formula must be
one of the few below, letter for letter, but for the names of the arguments and of torch's modules.
"""

import ast
import functools
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch.nn import functional

from ._source import Source, SourceError, called_in_turn, statements_of

_GROUP_NORMS = (
    "group_norm({}, self.num_groups, self.weight, self.bias, self.eps)",
    "super().forward({})",
)
# The kernels compute in float32 and return the input's type, so they need no such casts.
_CASTS = ".type(x.dtype)", ".to(x.dtype)", ".type_as(x)"
_SCALE = "({weight} * ({running_var} + {eps}).rsqrt())"
_FROZEN = f"x * {_SCALE} + ({{bias}} - {{running_mean}} * {_SCALE})"
_BUFFERS = "weight", "bias", "running_mean", "running_var"


class Formula(NamedTuple):
    """That of a group norm, or of a frozen batch norm."""

    followers: tuple[str, ...] = ()  # the attributes that are then called on the result, in turn
    eps: float | None = None  # if the source has a number for it


def of_group_norm(cls: Any, stock: Any) -> Formula | None:
    """For a subclass of torch's group norm, which is `stock`."""
    owners = [base for base in cls.__mro__ if "forward" in vars(base)]
    if owners[1:2] != [stock] or (whole := _formula_in(owners[0])) is None:
        return None
    followers, norm = called_in_turn(whole, "self")
    plain = [form.format("x") for form in _GROUP_NORMS]
    with_casts = [form.format("x.float()") + cast for form in _GROUP_NORMS for cast in _CASTS]
    return Formula(followers) if ast.unparse(norm) in plain + with_casts else None


def of_frozen_norm(cls: Any, _: Any) -> Formula | None:
    owner = next((base for base in cls.__mro__ if "forward" in vars(base)), object)
    names = getattr(getattr(vars(owner).get("forward"), "__code__", None), "co_names", ())
    if "rsqrt" not in names or (whole := _formula_in(owner)) is None:
        return None
    numbers = (node.value for node in ast.walk(whole) if isinstance(node, ast.Constant))
    eps = next((number for number in numbers if type(number) is float), None)
    buffers = {name: f"self.{name}.reshape(1, -1, 1, 1)" for name in _BUFFERS}
    wanted = _FROZEN.format(**buffers, eps="self.eps" if eps is None else eps)
    return Formula(eps=eps) if ast.unparse(whole) == wanted else None


def _formula_in(owner: type) -> ast.expr | None:
    forward = vars(owner)["forward"]
    is_plain = type(forward) is FunctionType and forward.__code__.co_argcount == 2
    return _written_out(forward, forward.__code__, owner) if is_plain else None


@functools.cache
def _written_out(forward: FunctionType, _code: Any, owner: type) -> ast.expr | None:
    """What it returns, if it only assigns variables that go into that."""
    try:
        tree = Source(forward).tree
    except SourceError:
        return None
    writer, (*assignments, last) = _Writer(forward, owner), statements_of(tree) or [ast.Pass()]
    values = []
    for statement in assignments:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                values.append(writer.visit(value))
                writer.variables[name] = values[-1]
            case _:
                return None
    takes_more = tree.args.vararg or tree.args.kwarg or tree.args.kwonlyargs
    if takes_more or not isinstance(last, ast.Return):
        return None
    whole = writer.visit(last.value or ast.Constant(None))
    return whole if {*values} <= {*ast.walk(whole)} else None


class _Writer(ast.NodeTransformer):
    """Puts each variable's value in its place. Other names become "?", unless they lead to
    `group_norm` in torch.nn.functional, or are the arguments of `super`."""

    def __init__(self, forward: FunctionType, owner: type) -> None:
        code = forward.__code__
        self.variables: dict[str, Any] = dict(zip(code.co_varnames, map(ast.Name, ("self", "x"))))
        own = {*code.co_varnames, *code.co_freevars}
        outer = {"super": super} | forward.__globals__
        self.outer, self.owner = {name: outer.get(name) for name in {*code.co_names} - own}, owner

    def _value_of(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            owner = self._value_of(node.value)
            return vars(owner).get(node.attr) if type(owner) is ModuleType else None
        return self.outer.get(node.id) if isinstance(node, ast.Name) else None

    def visit_Name(self, node: ast.Name) -> Any:
        return self.variables.get(node.id) or ast.Name("?")

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr == "group_norm" and self._value_of(node.value) is functional:
            return ast.Name("group_norm")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        match node.args if self._value_of(node.func) is super else None:
            case []:
                return ast.Name("super()")
            case [cls, own] if (
                self._value_of(cls) is self.owner and ast.unparse(self.visit(own)) == "self"
            ):
                return ast.Name("super()")
        return self.generic_visit(node)
