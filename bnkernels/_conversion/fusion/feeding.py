"""Finds the convolutions in a method whose results go to a norm, which can then take their biases.

This only decides where rewriting pays. Whatever else uses such a variable gets the whole result.
"""

import ast
from dataclasses import dataclass, field

from .chains import Chain, Follower, loads, mentions
from .reordering import Reordering, UnfusableError, Variables
from .roles import BIASED, TAKES_BIAS


@dataclass
class Feed:
    convolution: ast.Call
    variable: str = ""  # that holds its result, unless the call is a norm's argument
    waits: bool = False  # other statements come before the norm
    norms: list[ast.Call] = field(default_factory=list)  # each in a branch of its own
    adds: list[ast.BinOp] = field(default_factory=list)  # on the way, as of a time embedding


def feeds_in(variables: Variables, calls: list[ast.Call]) -> list[Feed]:
    """Among those calls, each of which has one argument."""
    may_be = variables.resolver.may_be
    norms = {call.args[0]: call for call in calls if may_be(call.func, TAKES_BIAS)}

    def follow(feed: Feed, statements: list[ast.stmt]) -> bool:
        """Whether the result is used up within these statements."""
        name = feed.variable
        for statement in statements:
            match statement:
                case _ if not mentions(statement, name):
                    pass
                case ast.If(test, body, orelse) if not mentions(test, name):
                    feed.waits = True
                    if all([follow(feed, body), follow(feed, orelse)]):
                        return True
                case ast.Assign(
                    [ast.Name(feed.variable)],
                    ast.BinOp(ast.Name(feed.variable), ast.Add(), other) as add,
                ) if not mentions(other, name):
                    feed.adds.append(add)
                case _:
                    first, *others = [*loads(statement, name), None]
                    if first in norms and others == [None] and is_last_use(name, statement):
                        feed.norms.append(norms[first])  # type: ignore[index]
                        around = variables.ancestors(first)  # type: ignore[arg-type]
                        feed.waits |= any(
                            type(n) is ast.Call and n not in around for n in ast.walk(statement)
                        )
                    return True
            feed.waits = True
        return False

    def is_last_use(name: str, statement: ast.stmt) -> bool:
        try:
            Follower(variables).check_dead(Chain(calls[0], Reordering(variables)), name, statement)
        except UnfusableError:
            return False
        return True

    feeds = []
    for call in (call for call in calls if may_be(call.func, BIASED)):
        match variables.parents[call]:
            case _ if call in norms:
                feeds.append(Feed(call, norms=[norms[call]]))
            case ast.Assign([ast.Name(name)]) as statement if name in variables.resolver.private:
                feeds.append(Feed(call, name))
                follow(feeds[-1], variables.around(statement)[1])
    return [feed for feed in feeds if feed.norms]
