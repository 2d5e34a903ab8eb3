"""Rebuilds outputs during the backward, through whole chains of residual blocks.

An output that had a residual can be rebuilt only if that residual can. So outputs form chains, each
with the one before as its `source`. A chain starts at an output with no residual, or at a root: an
output whose residual is not ours, or is a root that cannot be trusted. A root is kept, as it would
be without us. We cannot keep its residual in its place, since code may already hold a pointer
through which to write to that unseen.

The backward asks for a chain's last output first, which takes one pass through the whole chain.
That pass keeps all that it rebuilds if the chain is short, or if the backward has freed that much
memory by then. Otherwise it keeps only every few outputs, and each later pass starts from one of
those and keeps all. So most outputs are rebuilt once, and none more than twice.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ... import _torch
from ..._call import State
from ..._torch import version_of
from .. import operators
from .saved import Cache, Hooks, PassedOn, SavedAlias, Versioned, check_version, unpack

SPACING = 8  # of the outputs that the first pass keeps

# An output's status starts as WATCHED. When its `Watch` ends, it gets another for good.
WATCHED = "watched"  # the block holds its memory, to see whether anything writes to it
DROPPED = "dropped"  # its memory goes with the last tensor that uses it, and is rebuilt on demand
KEPT = "kept"  # it is a root, or something may have written to it, so its memory stays
TRUSTED = "trusted"  # a kept root that nothing has changed or can change: a chain may start at it


class Output(Cache):
    """One output of one of our layers. Its users are the nodes that have saved it. They share one
    rebuilt tensor, which is freed after the last of them."""

    status = WATCHED
    memory: Any = None  # its storage, once it is KEPT or TRUSTED. Outer hooks keep theirs instead
    is_root = False
    source: Any = None  # the output that was this one's residual
    source_input: Any = None  # the source's own input; under outer hooks, a root source itself
    successors: Any = ()  # weak references to the outputs that have this one as their source
    # A list that grows through the block: for each layer, the bytes of all the inputs so far.
    totals: list[int]
    place: int  # in that list
    # In a backward:
    rebuilt_in = -1  # the number of the last backward that rebuilt it
    waiting: set[int]  # the users that have yet to get the cached tensor
    stream: int | None = None  # on a GPU, that of the cached tensor

    def __init__(
        self, state: State, y: Tensor, storage: UntypedStorage, outer: Hooks | None
    ) -> None:
        """`y` is an alias of it, and `outer` are the hooks that were active before the block."""
        self.state, self.outer, self.storage = state, outer, weakref.ref(storage)
        self.geometry, self.dtype, self.version = (y.shape, y.stride(), 0), y.dtype, version_of(y)
        self.version_alias: Tensor | None = y  # None once nothing can advance that version
        self.users: list[weakref.ref[SavedOutput]] = []
        self.current_stream = state.launcher.stream  # a function, or None on the CPU
        self.first_stream = self.current_stream and self.current_stream()

    def follow(self, source: "Output", its_input: Versioned | PassedOn) -> None:
        self.source, self.source_input = source, its_input
        source.successors = [*source.successors, weakref.ref(self)]

    def become_root(self) -> None:
        self.is_root, self.source, self.source_input = True, None, None

    def tensor_for(self, user: "SavedOutput") -> Tensor:
        """Uses the output's memory if that is still alive. Not under outer hooks, which would have
        saved the values as they were then."""
        if self.outer is None and (storage := self.storage()) is not None:
            if (output := self.view_of(storage)) is not None:
                return output
            if self.is_root:
                raise RuntimeError(
                    "a norm's output was saved for the backward, but its storage was freed"
                )
        stream = self.current_stream and self.current_stream()
        if self.tensor is None or (output := self._cached(stream)) is None:
            if self.source is None:
                output = self._run(user.input, None, stream)
            else:
                output = self._run_chain(user.input, stream)
            if len(self.users) == 1 and not (self.successors and self._is_needed_by_successor()):
                return output
            self._cache(output, stream)
        self.waiting.discard(id(user))
        self._clear_if_unused()
        return output

    def view_of(self, storage: Any) -> Tensor | None:
        """The output, in this memory. None if the storage has shrunk."""
        shape, strides, _ = self.geometry
        if storage.nbytes() < shape.numel() * self.dtype.itemsize:
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, 0, shape, strides).data

    def _cached(self, stream: int | None) -> Tensor | None:
        # An earlier user may have written to it, and no stream waits for the one that rebuilt it.
        output = self.tensor
        return None if output is None or version_of(output) or stream != self.stream else output

    def _cache(self, output: Tensor, stream: int | None) -> None:
        self.stream, self.waiting = stream, {id(each()) for each in self.users if each()}
        self.fill(output)

    def _will_be_asked(self, next_link: "Output") -> bool:
        """By a node that has saved it, or for a branch off the chain that is being rebuilt."""
        is_gone = self.outer is not None or self.storage() is None
        is_saved = is_gone and any(each() for each in self.users)
        return is_saved or self._is_needed_by_successor(next_link)

    def _is_needed_by_successor(self, other_than: Any = None) -> bool:
        """Without this, a backward that asks for a chain's first output first would start from the
        chain's beginning for each."""
        number = _torch.backward_number()
        return any(
            after not in (None, other_than)
            and after.rebuilt_in != number
            and (after.outer is not None or after.storage() is None)
            for after in (each() for each in self.successors)
        )

    def _clear_if_unused(self) -> None:
        if self.tensor is not None and not self.waiting and not self._is_needed_by_successor():
            self.tensor = None

    def _run_chain(self, input: Versioned | PassedOn, stream: int | None) -> Tensor:
        """Goes back to the nearest output that is at hand, and rebuilds forwards from there."""
        chain, link = [(self, input)], self
        while (source := link.source) is not None:
            if source.is_root:
                output = source._memory_of_root(link.source_input, stream)
            else:
                output = source._cached(stream)
            if output is not None:
                break
            chain.append((source, link.source_input))
            link = source
        number, skipped = _torch.backward_number(), 0
        # The next request is likely to start where another output last branches off this way.
        pairs = itertools.pairwise(link for link, _ in chain)
        fork = next((link for after, link in pairs if link._is_needed_by_successor(after)), None)
        # The inputs of the layers after this one have gone with their nodes.
        freed = 0 if _torch.keeps_graph() else self.totals[-1] - self.totals[self.place]
        size = self.geometry[0].numel() * self.dtype.itemsize
        keeps_all = len(chain) <= SPACING or (len(chain) - 1) * size <= freed
        while True:
            link, input = chain.pop()
            is_needed_soon = link.rebuilt_in == number and len(chain) < SPACING
            output, link.rebuilt_in = link._run(input, output, stream), number
            if link.source is not None:
                link.source._clear_if_unused()
            if not chain:
                return output
            skipped += 1
            is_due = keeps_all or is_needed_soon or skipped >= SPACING or link is fork
            if is_due and link._will_be_asked(chain[-1][0]):
                link._cache(output, stream)
                skipped = 0

    def _memory_of_root(self, passed_on: Any, stream: int | None) -> Tensor:
        output = self.view_of(self.storage()) if self.outer is None else self._checked(passed_on)
        if output is None:
            raise RuntimeError("a norm's output was used as a residual, but its storage was freed")
        if stream != self.first_stream:
            output.record_stream(torch.cuda.current_stream(output.device))
        return output

    def _checked(self, saved: Versioned | PassedOn) -> Tensor:
        x = saved.lend() if type(saved) is PassedOn else unpack(saved)
        if x.shape != self.geometry[0] or x.dtype is not self.dtype:
            raise RuntimeError(
                f"a norm's input came back with the shape and dtype {x.shape} and "
                f"{x.dtype}, but had {self.geometry[0]} and {self.dtype}"
            )
        return x

    def _run(
        self, input: Versioned | PassedOn, residual: Tensor | None, stream: int | None
    ) -> Tensor:
        x, state = self._checked(input), self.state
        if stream != self.first_stream:  # the user has told the allocator of the output alone
            for read in (t for t in (x, state.statistics, state.call.mask) if t is not None):
                read.record_stream(torch.cuda.current_stream(x.device))
        return operators.or_launch().rebuild(state, x, residual)


class SavedOutput:
    """What a node has saved in place of a layer's output, or of a view of that output."""

    __slots__ = ("__weakref__", "alias", "input", "output", "views_version")

    def __init__(
        self,
        output: Output,
        input: Versioned | PassedOn,
        alias: SavedAlias,
        views_version: Tensor | None,
    ) -> None:
        """A view may have a version counter of its own, and so has its own version alias."""
        self.output, self.input = output, input
        self.alias, self.views_version = alias, views_version
        output.users.append(weakref.ref(self))

    def unpack(self) -> Tensor:
        output, alias, is_whole = self.output, self.alias, self.views_version is None
        if (versioned := output.version_alias if is_whole else self.views_version) is not None:
            check_version(versioned, output.version)
        may_be_replaced = alias.reference() is not None and output.outer is None
        if may_be_replaced and (replaced := alias.if_replaced()) is not None:
            return replaced
        if is_whole and not _torch.is_in_transform():
            return output.tensor_for(self)
        with _torch.past_transforms():
            return output.tensor_for(self).as_strided(*alias.geometry)
