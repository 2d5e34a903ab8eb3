"""Follows a norm's result through a function's syntax tree, to see whether it can be fused.

A chain is the way from the norm to an activation, through at most one add and any identities.
Nothing else may use the values on that way.
"""

import ast
import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

from .reordering import Reordering, UnfusableError, Variables
from .roles import ABSENT, ACTIVATION, ACTIVATION_IN_PLACE, ADD, IDENTITY

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
_SCOPES += (ast.ListComp, ast.SetComp, ast.DictComp)  # type: ignore[assignment]
_ALWAYS_EVALUATED = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Attribute)
_ALWAYS_EVALUATED += (ast.Subscript, ast.keyword)  # type: ignore[assignment]
RETURNED = "its result is returned, and no caller fuses it"


class OtherUserError(UnfusableError):
    """The result goes to something that is no step of a chain: `callee`, if that is called."""

    def __init__(self, value: ast.AST, user: ast.AST) -> None:
        is_input = isinstance(user, ast.Call) and value in user.args[:1]
        self.callee = user.func if is_input else None  # type: ignore[attr-defined]
        text = (
            f"its result goes into `{textwrap.shorten(ast.unparse(user), 60, placeholder='...')}`"
        )
        super().__init__(RETURNED if isinstance(user, ast.Return) else text)


class Link(NamedTuple):
    """One step of the chain, in which `node` takes `carried` as an operand."""

    kind: str  # "through", "add" or "activation"
    node: ast.AST
    carried: ast.expr
    other: ast.expr  # the callee, or what is added
    spelling: str = ""  # of an add, as `Deferred` knows it, unless it has a callee
    in_place: bool = False


@dataclass
class Chain:
    head: ast.Call
    reordering: Reordering
    links: list[Link] = field(default_factory=list)
    dropped: list[tuple[ast.Expr, str]] = field(default_factory=list)  # in-place, on a variable
    # Blocks of an `if`, with the variable: those that lack the batch norm, or the activation.
    joins: list[tuple[list[ast.stmt], str]] = field(default_factory=list)
    releases: list[tuple[list[ast.stmt], str]] = field(default_factory=list)
    twins: dict[int, "Chain"] = field(default_factory=dict)  # by the join that each starts in

    def nodes(self) -> set[ast.AST]:
        """All that rewriting it replaces."""
        links = (link.node for link in self.links)
        return {self.head, *links, *self.reordering.steps, *self.reordering.tests}

    def heads(self) -> list[ast.Call]:
        return [self.head, *(head for twin in self.twins.values() for head in twin.heads())]

    def adopt(self, other: "Chain") -> bool:
        """If the other starts in the opposite block of an `if` and then goes on as this one does,
        takes its part within that block, and returns True."""
        number = next((i for i, (b, _) in enumerate(self.joins) if other.head in _nodes_in(b)), -1)
        # With an `elif`, the other has joins of its own before it reaches that `if`.
        inner = len(other.joins) - (len(self.joins) - number)
        if number < 0 or inner < 0:
            return False
        (theirs, name), (ours, their_name) = self.joins[number], other.joins[inner]
        inside, own = _nodes_in(theirs), _nodes_in(ours)
        is_opposite = self.head in own and name == their_name
        if not is_opposite or other.nodes() - inside != self.nodes() - own:
            return False
        steps, tests = other.reordering.steps, other.reordering.tests
        steps, tests = ([n for n in nodes if n in inside] for nodes in (steps, tests))
        links = [link for link in other.links if link.node in inside]
        dropped = [each for each in other.dropped if each[0] in inside]
        reordering = Reordering(other.reordering.variables, steps, tests)
        twin = Chain(other.head, reordering, links, dropped, other.joins[:inner])
        return self.twins.setdefault(number, twin) is twin or self.twins[number].adopt(twin)

    @property
    def ended(self) -> bool:
        return bool(self.links) and self.links[-1].kind == "activation"


def _nodes_in(block: list[ast.stmt]) -> set[ast.AST]:
    return {node for statement in block for node in ast.walk(statement)}


def mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == name]


def loads(node: ast.AST, name: str) -> list[ast.AST]:
    """Every place that needs the variable's present value."""
    updates = [n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)]
    return [n for n in mentions(node, name) if not isinstance(n.ctx, ast.Store) or n in updates]


def _assigned(statement: ast.AST) -> str | None:
    match statement:
        # An annotation with no value binds nothing.
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()):
            return name
    return None


def _start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _end(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


class Follower:
    def __init__(self, variables: Variables) -> None:
        self._variables, self._resolver = variables, variables.resolver
        self.parents, self._ancestors = variables.parents, variables.ancestors

    def _following(self, statement: ast.AST) -> list[ast.stmt]:
        return self._variables.around(statement)[1]

    def _link(self, value: ast.expr) -> Link | None:
        node, may_be = self.parents[value], self._resolver.may_be
        match node:
            case ast.BinOp(left, ast.Add(), right):
                other, spelling = (right, "y + r") if left is value else (left, "r + y")
                return Link("add", node, value, other, spelling)
            case ast.AugAssign(target, ast.Add(), other) if target is value:
                return Link("add", node, value, other, "y += r", True)
            case ast.Call(callee, [left, right], []) if value in (left, right) and may_be(
                callee, ADD
            ):
                return Link("add", node, value, callee)
            case ast.Call(callee, [first, *rest], keywords) if first is value:
                options = [*rest, *(keyword.value for keyword in keywords)]
                if may_be(callee, ACTIVATION, ACTIVATION_IN_PLACE):
                    said = any(isinstance(o, ast.Constant) and o.value is True for o in options)
                    in_place = said or may_be(callee, ACTIVATION_IN_PLACE)
                    return Link("activation", node, value, callee, "", in_place)
                if may_be(callee, IDENTITY, ABSENT) and not options:
                    return Link("through", node, value, callee)
            case ast.Attribute(attr=method):
                match call := self.parents[node]:
                    case ast.Call(f, [], []) if f is node and method in ("relu", "relu_"):
                        return Link(
                            "activation", call, value, ast.Constant(method), "", method[-1] == "_"
                        )
                    case ast.Call(f, [other], []) if f is node and method in ("add", "add_"):
                        return Link("add", call, value, other, f"y.{method}(r)", method == "add_")
        return None

    def _climb(self, chain: Chain, value: ast.expr) -> ast.AST:
        """Takes the links that lie within one statement, and returns the outermost."""
        top: ast.AST = value
        while isinstance(top, ast.expr) and not chain.ended and (link := self._link(top)):
            if link.kind == "add" and any(earlier.kind == "add" for earlier in chain.links):
                raise UnfusableError("more than one value is added to it")
            chain.links.append(link)
            top = link.node
        return top

    def _cross_operands(self, chain: Chain, start: ast.expr, top: ast.AST) -> None:
        """Allows what one statement evaluates while the batch norm waits."""
        since = _end(start) if start is chain.head else (0, 0)
        path = [start, *self._ancestors(start)]
        for node in path[1:]:
            if not isinstance(node, (ast.Assign, ast.AnnAssign)):  # whose targets come afterwards
                for operand in ast.iter_child_nodes(node):
                    is_early = _start(operand) < _end(top) or (
                        isinstance(operand, ast.Starred) and start is not chain.head
                    )
                    is_code = isinstance(operand, (ast.expr, ast.keyword))
                    if is_code and operand not in path and since <= _start(operand) and is_early:
                        chain.reordering.allow(operand)
            if isinstance(node, ast.stmt):
                return

    def check_dead(self, chain: Chain, name: str, statement: ast.AST) -> None:
        """Nothing may read the variable after this statement, since it will hold no tensor."""
        if isinstance(statement, ast.Return) or _assigned(statement) == name:
            return
        for later in self._following(statement):
            if loads(later, name):
                raise UnfusableError("its result has another user")
            if _assigned(later) == name or isinstance(later, ast.Return):
                return
            if any(isinstance(node, (ast.Break, ast.Continue)) for node in ast.walk(later)):
                break
        loops = [n for n in self._ancestors(statement) if isinstance(n, (ast.For, ast.While))]
        since = _start(loops[-1]) if loops else _end(statement)
        # In a loop's next round, a branch without the batch norm would not assign it anew.
        own = [] if chain.joins and loops else loads(statement, name)
        if any(_start(n) >= since and n not in own for n in loads(self._variables.function, name)):
            raise UnfusableError("its result may have another user")

    def _take(self, chain: Chain, name: str, statement: ast.stmt) -> str:
        """Takes a statement that uses the variable, and returns the one that holds the result."""
        uses = loads(statement, name)
        if len(uses) != 1 or not isinstance(uses[0], ast.Name):
            raise UnfusableError("its result has another user")
        if not isinstance(
            statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
        ):
            raise UnfusableError("control flow hides what follows it")
        taken = len(chain.links)
        top = self._climb(chain, uses[0])
        if top is uses[0]:
            raise OtherUserError(top, self.parents[top])
        self._cross_operands(chain, uses[0], top)
        if top is statement:  # +=
            return name
        if isinstance(statement, ast.Expr) and statement.value is top:
            if not all(link.in_place for link in chain.links[taken:]):
                raise UnfusableError("what follows it is not in place, and its result is dropped")
            chain.dropped.append((statement, name))
            return name
        outer = self._ancestors(top)
        if not all(isinstance(node, _ALWAYS_EVALUATED) for node in outer[: outer.index(statement)]):
            raise UnfusableError("control flow hides what follows it")
        self.check_dead(chain, name, statement)
        return name if chain.ended else self._variable(top)

    def _variable(self, value: ast.AST) -> str:
        name = _assigned(self.parents[value])
        if name is None:
            raise OtherUserError(value, self.parents[value])
        if name not in self._resolver.private:
            raise UnfusableError("its result may have another user")
        return name

    def _take_block(self, chain: Chain, name: str, statements: list[ast.stmt]) -> str:
        """Takes statements until the chain ends. Returns the variable that holds the result."""
        for statement in statements:
            if chain.ended:
                break
            if not mentions(statement, name):
                chain.reordering.allow(statement)
            elif isinstance(statement, ast.If):
                self._take_optional(chain, name, statement)
            else:
                name = self._take(chain, name, statement)
        return name

    def _ending(self, chain: Chain, name: str, block: list[ast.stmt]) -> Chain | None:
        """How the chain would go on in this block, if it ends there."""
        trial = Chain(chain.head, Reordering(self._variables), [*chain.links], joins=chain.joins)
        try:
            self._take_block(trial, name, block)
        except UnfusableError:
            return None
        return trial if trial.ended else None

    def _take_optional(self, chain: Chain, name: str, branch: ast.If) -> None:
        """Takes `if self.part is not None: x = self.part(x)`, or an optional add or activation."""
        if mentions(branch.test, name):
            raise UnfusableError("its result has another user")
        chain.reordering.allow_test(branch.test)
        blocks, taken = (branch.body, branch.orelse), len(chain.links)
        endings = [self._ending(chain, name, block) for block in blocks]
        for block, ending in zip(blocks, endings):
            if ending:
                chain.links += ending.links[taken:]
                chain.dropped += ending.dropped
                chain.releases += ending.releases
                chain.reordering.steps += ending.reordering.steps
                chain.reordering.tests += ending.reordering.tests
            elif any(endings):
                chain.releases.append((block, name))
            else:
                for statement in block:
                    if not mentions(statement, name):
                        chain.reordering.allow(statement)
                    elif self._take(chain, name, statement) != name:
                        raise UnfusableError("control flow hides what follows it")

    def follow(self, head: ast.Call) -> Chain:
        ancestors = self._ancestors(head)
        if any(isinstance(node, _SCOPES) for node in ancestors):
            raise UnfusableError("it is called in an inner function or a comprehension")
        chain = Chain(head, Reordering(self._variables))
        top = self._climb(chain, head)
        self._cross_operands(chain, head, top)
        if chain.ended:
            return chain
        name = self._variable(top)
        if any(type(node).__name__.startswith(("Try", "With")) for node in ancestors):
            raise UnfusableError("its result could be seen after an exception")
        statement = self.parents[top]
        while True:
            name = self._take_block(chain, name, self._following(statement))
            if chain.ended:
                return chain
            # After an optional batch norm, the chain goes on where the two branches join.
            branch = self.parents[statement]
            if not isinstance(branch, ast.If):
                raise UnfusableError("no activation follows it in the same block")
            other = branch.orelse if statement in branch.body else branch.body
            if not self._variables.is_bound_after(name, branch, other):
                raise UnfusableError("control flow hides what follows it")
            chain.joins.append((other, name))
            statement = branch
