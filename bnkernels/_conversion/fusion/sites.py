"""The report of one call of a batch norm in a method's source."""

import ast
from typing import Any, NamedTuple

from .chains import Chain
from .roles import Resolver


class Site(NamedTuple):
    path: str  # as in `Roles`
    location: str
    obstacle: str = ""  # to rewriting it. Then `spelling` and `function` are of what it goes to.
    adds: bool = False
    is_optional: bool = False
    through: tuple[str, ...] = ()  # the paths of what comes before the activation
    spelling: str = ""  # of the activation: its path, or its name
    function: Any = None  # the activation, if it is no part of the module
    options: Any = None  # its arguments and keywords, if they are constants
    sources: frozenset[str] = frozenset()  # for a variable: the attributes that it comes from
    has_mask: bool = False


def site_of(chain: Chain, resolver: Resolver, location: str) -> Site:
    last = chain.links[-1]
    assert isinstance(last.node, ast.Call)
    try:
        keywords = {each.arg: ast.literal_eval(each.value) for each in last.node.keywords}
        options = tuple(map(ast.literal_eval, last.node.args[1:])), keywords
    except ValueError:
        options = None
    spelling = "relu" if isinstance(last.other, ast.Constant) else resolver.path(last.other)
    return Site(
        resolver.path(chain.head.func),
        location,
        adds=any(link.kind == "add" for link in chain.links),
        is_optional=bool(chain.releases),
        through=tuple(resolver.path(link.other) for link in chain.links if link.kind == "through"),
        spelling=ast.unparse(last.other) if spelling == "[]" else spelling,
        function=resolver.outer_value(last.other),
        options=options,
    )


def _sources(name: str, to: ast.expr, source: ast.expr) -> set[str]:
    match to, source:
        case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [items, *_]):
            return _sources(name, item, items)
        case ast.Tuple(targets), ast.Call(ast.Name("zip"), sources):
            return {found for pair in zip(targets, sources) for found in _sources(name, *pair)}
    is_bound = any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(to))
    return {node.attr for node in ast.walk(source) if is_bound and isinstance(node, ast.Attribute)}


def sources_of(callee: ast.expr, nodes: list[ast.AST]) -> frozenset[str]:
    found: set[str] = set()
    for node in nodes if isinstance(callee, ast.Name) else ():
        match node:
            case ast.For(to, source) | ast.comprehension(to, source) | ast.Assign([to], source):
                found |= _sources(ast.unparse(callee), to, source)
    return frozenset(found)
