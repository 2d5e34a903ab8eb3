"""The report of one call of a batch norm in a method's source."""

import ast
from typing import Any, NamedTuple

from .chains import Chain
from .roles import Resolver


class Site(NamedTuple):
    path: str  # as in `Roles`
    place: str
    obstacle: str = ""  # to rewriting it. The other fields are for one that has none.
    adds: bool = False
    is_optional: bool = False
    through: tuple[str, ...] = ()  # the paths of what comes before the activation
    spelling: str = ""  # of the activation: its path, or its name
    function: Any = None  # the activation, if it is no part of the module
    options: Any = None  # its arguments and keywords, if they are constants


def site_of(chain: Chain, resolver: Resolver, place: str) -> Site:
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
        place,
        adds=any(link.kind == "add" for link in chain.links),
        is_optional=bool(chain.releases),
        through=tuple(resolver.path(link.other) for link in chain.links if link.kind == "through"),
        spelling=ast.unparse(last.other) if spelling == "[]" else spelling,
        function=resolver.outer_value(last.other),
        options=options,
    )
