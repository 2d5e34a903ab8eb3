"""Rewrites each chain in a method into calls on a `Deferred`, and leaves every other line as it is.

out = self.conv(x)        out = Deferred.convolve(self.conv, x, False)
out = self.bn(out)        out = (d := Deferred.defer(self.bn, out))
skip = self.down(x)       skip = Deferred.call(d, Deferred.read(d, self, "down"), x)
out += skip               out = Deferred.add(out, skip, "y += r")
return self.relu(out)     return Deferred.activate(Deferred.read(d, self, "relu"), out)
"""

import ast
import copy
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._source import Source
from ..locations import location_of
from .biases import Biased
from .chains import Chain, Follower, Link, OtherUserError
from .deferred import NATIVE_ARGUMENTS, Deferred, native_steps
from .feeding import Feed, feeds_in
from .reordering import UnfusableError, Variables, mask_in
from .roles import ENDS_IN_NORM, INERT, NORM, Resolver, Roles
from .sites import Site, site_of, sources_of

_DEFERRED, _NATIVE, _QUICKEST, _IS_COMPILING, _TYPE, _BIASED = (
    f"_bnkernels_{name}"
    for name in ("deferred", "native", "quickest", "compiling", "type", "biased")
)


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _call(step: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    """The syntax of a call of that step. A string or None among the arguments is a constant."""
    values = [a if isinstance(a, ast.expr) else ast.Constant(a) for a in arguments]
    is_native = NATIVE_ARGUMENTS.get(step) == len(values) and not keywords
    owner = _name(_QUICKEST if is_native else _DEFERRED)
    return ast.Call(ast.Attribute(owner, step, ast.Load()), values, list(keywords))


def _become(node: Any, new: ast.AST) -> None:
    """Replaces a node in place, keeping its position, so that every reference to it follows."""
    position = {name: value for name, value in vars(node).items() if name in node._attributes}
    node.__class__, node.__dict__ = type(new), {**vars(new), **position}


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _step(link: Link, dropped: bool) -> ast.AST:
    kind, node, carried, other, spelling, _ = link
    if isinstance(node, ast.AugAssign) and isinstance(carried, ast.Name):
        return _assign(carried.id, _call("add", _name(carried.id), other, spelling))
    if spelling == "r + y":  # the other operand is still evaluated first
        return _call("added_to", other, carried)
    if spelling:
        return _call("add", carried, other, spelling + "; y" * dropped)
    assert isinstance(node, ast.Call)
    if isinstance(other, ast.Constant):
        return _call("relu_method", carried, other)
    steps = {"add": "added_by", "activation": "dropped" if dropped else "activate"}
    return _call(steps.get(kind, kind), node.func, *node.args, keywords=node.keywords)


def _guarded(step: Any, deferred: ast.expr) -> ast.Call:
    if isinstance(step, ast.Call):
        return _call("call", deferred, step.func, *step.args, keywords=step.keywords)
    if isinstance(step, ast.Subscript):
        return _call("item", deferred, step.value, step.slice)
    return _call("read", deferred, step.value, step.attr)


def _apply(chain: Chain, variable: str) -> None:
    """`variable` holds the `Deferred`, for the code that is reordered before it."""
    head, reordering = chain.head, chain.reordering
    for step in reordering.steps:
        _become(step, _guarded(step, _name(variable)))
    for test in reordering.tests:
        _become(test, _call("tested", _name(variable), copy.copy(test)))
    dropped = [statement.value for statement, _ in chain.dropped]
    for link in chain.links:
        _become(link.node, _step(link, link.node in dropped))
    for statement, name in chain.dropped:
        _become(statement, _assign(name, statement.value))
    for block, name in chain.releases:
        block.insert(0, ast.copy_location(_assign(name, _call("finish", _name(name))), head))
    for block, name in (join for i, join in enumerate(chain.joins) if i not in chain.twins):
        passing = ast.NamedExpr(ast.Name(variable, ast.Store()), _call("passing", _name(name)))
        block.append(ast.copy_location(_assign(name, passing), head))
    defer = _call("defer", head.func, *head.args, keywords=head.keywords)
    named = ast.NamedExpr(ast.Name(variable, ast.Store()), defer)
    _become(head, named if reordering.steps or reordering.tests or not chain.ended else defer)
    for twin in chain.twins.values():
        _apply(twin, variable)


def _take_biases(feeds: list[Feed], chains: list[Chain]) -> None:
    """Call it before the chains are rewritten, and `_ask_for_wholes` after."""
    heads = {node for chain in chains for node in chain.heads()}
    for feed in feeds:
        call = feed.convolution
        _become(call, _call("convolve", call.func, *call.args, feed.waits))
        for add in feed.adds:
            _become(add, _call("plus", add.left, add.right))
        for norm in {*feed.norms} - heads:
            _become(norm, _call("normalise", norm.func, *norm.args))


def _ask_for_wholes(tree: ast.FunctionDef, names: set[str], as_they_are: set[ast.AST]) -> None:
    """Wherever else one of those variables is read, it gets its bias first."""

    def whole(name: str) -> ast.expr:
        text = f"{name}.whole() if {_TYPE}({name}) is {_BIASED} else {name}"
        made = ast.parse(text, mode="eval").body
        for node in ast.walk(made):  # so that each takes the position of the original
            for attribute in node._attributes:
                delattr(node, attribute)
        return made

    for node in [*ast.walk(tree)]:
        match node:
            case ast.Name(name, ast.Load()) if name in names and node not in as_they_are:
                _become(node, whole(name))
            case ast.AugAssign(ast.Name(name)) if name in names:
                both: list[ast.stmt] = [_assign(name, whole(name)), copy.copy(node)]
                _become(node, ast.If(ast.Constant(True), both, []))


def _fused_method(
    source: Source, chains: list[Chain], feeds: list[Feed], owner: str, layers: list[ast.expr]
) -> FunctionType:
    """`layers` are further callees that are likely to be modules."""
    callees = [*layers, *(chain.head.func for chain in chains)]
    callees += [link.node.func for c in chains for link in c.links if type(link.node) is ast.Call]
    taking = {norm.args[0] for feed in feeds for norm in feed.norms}
    taking |= {add.left for feed in feeds for add in feed.adds}
    _take_biases(feeds, chains)
    for number, chain in enumerate(chains):
        _apply(chain, f"{_DEFERRED}{number}")
    _ask_for_wholes(source.tree, {feed.variable for feed in feeds}, {*taking})
    for callee in callees:
        match callee:
            case ast.Attribute(ast.Name(name), member) if name == owner and member[:2] != "__":
                _become(callee, _call("getattr", callee.value, member))
    choice = ast.IfExp(ast.Call(_name(_IS_COMPILING), [], []), _name(_DEFERRED), _name(_NATIVE))
    source.tree.body.insert(0, _assign(_QUICKEST, choice))
    helpers = {_DEFERRED: Deferred, _NATIVE: native_steps, _IS_COMPILING: is_dynamo_compiling}
    return source.to_function(helpers | {_TYPE: type, _BIASED: Biased})


def _spell_out_choices(tree: ast.FunctionDef) -> None:
    """Turns `x = a if test else b`, and such a return, into the `if` statement that it means."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name()], ast.IfExp() as choice) | ast.Return(
                ast.IfExp() as choice
            ):
                blocks: list[Any] = [copy.deepcopy(node), copy.deepcopy(node)]
                for statement, value in zip(blocks, (choice.body, choice.orelse)):
                    ast.copy_location(statement, value).value = value
                _become(node, ast.If(choice.test, blocks[:1], blocks[1:]))


def _has_one_input(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)


def rewrite(
    function: FunctionType, roles: Roles, source: Source
) -> tuple[FunctionType | None, list[Site], bool]:
    """The fused method, or None if nothing in it can be fused; a report of each call; and whether a
    norm in it takes a bias."""
    resolver, code = Resolver(function, roles), function.__code__
    _spell_out_choices(source.tree)
    owner, nodes = code.co_varnames[0], list(ast.walk(source.tree))
    rebinds = any(
        isinstance(n, ast.Name) and n.id == owner and isinstance(n.ctx, ast.Store) for n in nodes
    )
    if rebinds or {"locals", "vars", "eval", "exec", "f_locals"} & set(code.co_names):
        raise UnfusableError(f"the variables of {function.__qualname__} cannot be followed")

    def calls_of(role: str) -> list[ast.Call]:
        calls = (n for n in nodes if isinstance(n, ast.Call) and (_has_one_input(n) or mask_in(n)))
        found = (n for n in calls if resolver.may_be(n.func, role))
        return sorted(found, key=lambda n: (n.lineno, n.col_offset))

    sites, chains, taken = [], list[Chain](), set[ast.AST]()
    follower = Follower(variables := Variables(source.tree, resolver))
    # Sequences come last, so that a shortcut does not take the add from its block's own layer.
    for head in dict.fromkeys([*calls_of(NORM), *calls_of(ENDS_IN_NORM)]):
        location, has_mask = location_of(function, head.lineno), mask_in(head) is not None
        try:
            if head in taken:
                raise UnfusableError("it runs while another batch norm waits for its activation")
            chain = follower.follow(head)
            if not chain.nodes() & taken:
                chains.append(chain)
            elif not any(earlier.adopt(chain) for earlier in chains):
                raise UnfusableError("what follows it is fused with another batch norm")
        except UnfusableError as error:
            site = Site(resolver.path(head.func), location, str(error))
            if isinstance(error, OtherUserError) and (user := error.callee):
                path, value = resolver.path(user), resolver.outer_value(user)
                site = site._replace(spelling=path, function=value)
        else:
            taken |= chain.nodes()
            site = site_of(chain, resolver, location)
        sites.append(site._replace(sources=sources_of(head.func, nodes), has_mask=has_mask))
    layers = [call.func for call in calls_of(INERT)]
    # A call that runs while another norm waits is guarded as a whole, and keeps its bias.
    guarded = taken - {node for chain in chains for node in chain.heads()}
    calls = [n for n in nodes if isinstance(n, ast.Call) and _has_one_input(n) and n not in guarded]
    feeds = feeds_in(variables, calls)
    method = _fused_method(source, chains, feeds, owner, layers) if chains or feeds else None
    return method, sites, bool(feeds)
