"""Rebuilds outputs during the backward, through whole chains of residual blocks.

The backward asks for a chain's last output first, which takes one pass through the whole chain.
That pass keeps only every few outputs, since the blocks after the chain still hold their memory.
Each later pass starts from one of those, and keeps all that it rebuilds. So no output is rebuilt
more than twice, and of a chain of n outputs, n / SPACING + SPACING are in memory at once.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from .._call import State
from .._torch import version_of
from . import operators
from .saved import Cache, Kept, PassedOn, unpack

SPACING = 8  # of the outputs that the first pass keeps


class Rebuilder(Cache):
    """The half of `RecomputedTensor` that works in the backward. Its users are the nodes that have
    saved the output, and they share one rebuilt tensor, which is freed after the last of them."""

    state: State
    outer: Any  # the hooks that were active before the block
    storage: Any  # a weak reference to the output's
    geometry: Any
    dtype: torch.dtype
    users: list[Any]  # weak references
    waiting: set[int]  # the users that have yet to get the cached tensor

    kept: Any = None  # the output's storage, if it is a root or something may have written to it
    is_root = False
    source: Any = None  # the output that was this one's residual
    source_input: Any = None  # the source's own input; under outer hooks, a root source itself
    successors: Any = ()  # weak references to the outputs that have this one as their source
    rebuilt_in = -1  # the number of a backward
    # On a GPU: the forward's stream, and that of the cached tensor.
    first_stream: int | None = None
    stream: int | None = None

    def output_for(self, user: Any) -> Tensor:
        """Uses the output's memory if that is still alive. Not under outer hooks, which would have
        saved the values as they were then."""
        if self.outer is None and (storage := self.storage()) is not None:
            if (output := self.view_of(storage)) is not None:
                return output
            if self.is_root:
                raise RuntimeError(
                    "a norm's output was saved for the backward, but its storage was freed"
                )
        streams = self.state.launcher.stream
        stream = streams and streams()
        if self.tensor is None or (output := self._cached(stream)) is None:
            output = (
                self._run(user.input, None, stream)
                if self.source is None
                else self._run_chain(user.input, stream)
            )
            if len(self.users) == 1 and not (self.successors and self._is_needed_by_successor()):
                return output
            self._cache(output, stream)
        self.waiting.discard(id(user))
        self._clear_if_unused()
        return output

    def view_of(self, storage: UntypedStorage) -> Tensor | None:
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

    def _will_be_asked(self, next_link: "Rebuilder") -> bool:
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

    def _run_chain(self, input: Kept | PassedOn, stream: int | None) -> Tensor:
        """Goes back to the nearest output that is at hand, and rebuilds forwards from there."""
        chain, link = [(self, input)], self
        while (source := link.source) is not None:
            output = (
                source._memory_of_root(link.source_input, stream)
                if source.is_root
                else source._cached(stream)
            )
            if output is not None:
                break
            chain.append((source, link.source_input))
            link = source
        number, skipped = _torch.backward_number(), 0
        # The next request is likely to start where another output last branches off this way.
        pairs = itertools.pairwise(link for link, _ in chain)
        fork = next((link for after, link in pairs if link._is_needed_by_successor(after)), None)
        while True:
            link, input = chain.pop()
            is_needed_soon = link.rebuilt_in == number and len(chain) < SPACING
            output, link.rebuilt_in = link._run(input, output, stream), number
            if link.source is not None:
                link.source._clear_if_unused()
            if not chain:
                return output
            skipped += 1
            is_due = is_needed_soon or skipped >= SPACING or link is fork
            if is_due and link._will_be_asked(chain[-1][0]):
                link._cache(output, stream)
                skipped = 0

    def _memory_of_root(self, passed_on: Any, stream: int | None) -> Tensor:
        output = self.view_of(self.kept) if self.outer is None else self._checked(passed_on)
        if output is None:
            raise RuntimeError("a norm's output was used as a residual, but its storage was freed")
        if stream != self.first_stream:
            output.record_stream(torch.cuda.current_stream(output.device))
        return output

    def _checked(self, saved: Kept | PassedOn) -> Tensor:
        x = saved.lend() if type(saved) is PassedOn else unpack(saved)
        if x.shape != self.geometry[0] or x.dtype is not self.dtype:
            raise RuntimeError(
                f"a norm's input came back with the shape and dtype {x.shape} and "
                f"{x.dtype}, but had {self.geometry[0]} and {self.dtype}"
            )
        return x

    def _run(self, input: Kept | PassedOn, residual: Tensor | None, stream: int | None) -> Tensor:
        x, state = self._checked(input), self.state
        if stream != self.first_stream:  # the user has told the allocator of the output alone
            for read in (t for t in (x, state.statistics, state.call.mask) if t is not None):
                read.record_stream(torch.cuda.current_stream(x.device))
        return operators.or_launch().rebuild(state, x, residual)
