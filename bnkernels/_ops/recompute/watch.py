"""Follows an output through the forward: who saves it, and whether anything writes to it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._call import State
from ..._runtime import launch
from ..._torch import storage_address, version_of
from . import writes
from .output import DROPPED, KEPT, TRUSTED, WATCHED, Output, SavedOutput
from .saved import (
    OWN_USES,
    Hooks,
    PassedOn,
    SavedAlias,
    Versioned,
    geometry_of,
    is_plain,
    version_alias_of,
)


class Watch:
    """It holds the output's memory until `end`, and is then thrown away. It does not own the
    layer's input: the nodes that need the output do, so the input is freed with them."""

    residual: Any = None  # for `_is_as_made`
    has_root = False  # its chain starts at a root before it
    whole: Any = None  # a weak reference to the SavedAlias of the output itself
    views: Any = None  # those of its views, by the ids of their tensors
    # Under outer hooks: weak references to what they made of the input, and of a root's output.
    passed_input: Any = None
    passed_root: Any = None
    held_x: Tensor | None = None  # since `_is_as_made` cannot ask them for it

    def __init__(
        self, state: State, x: Tensor, y: Tensor, outer: Hooks | None, searches: int | None
    ) -> None:
        """`y` is the output. On a GPU, `searches` counts cuDNN's searches before it."""
        self.y, self.alias, self.storage = weakref.ref(y), y.detach(), y.untyped_storage()
        self.address, self.outer, self.searches = storage_address(y), outer, searches
        self.x, self.version_of_x = weakref.ref(x), version_of(x)
        self.address_of_x = storage_address(x)
        self.output = Output(state, self.alias, self.storage, outer)
        if outer and x.is_cpu:
            self.held_x = x.detach()
        writes.watch(y, self.storage)

    def take_residual(self, residual: Tensor, source: "Watch | None") -> None:
        """`source` watches the residual's storage, if anything does."""
        input = source._input_for_chain(residual) if source else None
        if source is None or input is None:
            self.residual = residual.detach()
            return self.output.become_root()
        self.residual = source.alias
        self.has_root = self.outer is None and (source.output.is_root or source.has_root)
        self.output.follow(source.output, input)

    def _input_for_chain(self, residual: Tensor) -> Versioned | PassedOn | None:
        """What it takes to get this residual back. None unless that is this output, unchanged."""
        output = self.output
        is_output = (
            not residual.is_leaf  # or it was detached, and our input may not be kept as long
            and version_of(residual) == version_of(self.alias) == output.version
            and geometry_of(residual) == output.geometry
            and residual.dtype is output.dtype
            and not residual.is_neg()
        )
        if not (is_output and self._is_as_made()):
            return None
        if output.is_root and self.outer:
            return self.passed_root and self.passed_root()
        return self._input()

    def pack_input(self, x: Tensor) -> Versioned | PassedOn:
        if self.outer is None:
            return x, self.version_of_x
        self.passed_input = weakref.ref(passed := PassedOn(x, self.outer))
        return passed

    def _input(self) -> Versioned | PassedOn | None:
        """The layer's input as its node saved it, or None if it has been freed or replaced."""
        if self.outer is not None:
            return self.passed_input and self.passed_input()
        x = self.x()
        if x is None or storage_address(x) != self.address_of_x:
            return None
        return x.detach(), self.version_of_x

    def pack_output(self, given: Tensor, plain: Tensor) -> SavedOutput | PassedOn | None:
        """For a tensor in the output's memory. `plain` is the same without any subclass. None if it
        cannot be rebuilt."""
        output = self.output
        if output.is_root and self.outer is not None:
            # Outer hooks get a root as they get any tensor that is kept. Its chain shares that.
            passed = PassedOn(plain, self.outer)
            if geometry_of(plain) == output.geometry and self._covers(plain):
                self.passed_root = weakref.ref(passed)
            return passed
        if (input := self._input()) is None:
            return None
        is_whole = given is self.y() and (not self.outer or geometry_of(given) == output.geometry)
        is_as_given = is_whole and self.outer is None
        if not (version_of(plain) == output.version if is_as_given else self._covers(plain)):
            return None
        if not is_whole:
            return SavedOutput(output, input, self._view(given, plain), version_alias_of(plain))
        if (alias := self.whole and self.whole()) is None:
            alias = SavedAlias(given, output.storage, output.geometry)
            self.whole = weakref.ref(alias)
        return SavedOutput(output, input, alias, None)

    def _view(self, given: Tensor, plain: Tensor) -> SavedAlias:
        self.views = self.views or {}
        known = self.views.get(id(given))
        if (alias := known and known()) is None or alias.reference() is not given:
            alias = SavedAlias(given, self.output.storage, geometry_of(plain))
            self.views[id(given)] = weakref.ref(alias)
        return alias

    def _covers(self, tensor: Tensor) -> bool:
        """Whether it can stand in for this alias of the output. Without outer hooks autograd would
        save the memory itself, so `end` deals with the writes that it cannot see."""
        return (
            version_of(tensor) == version_of(self.alias) == self.output.version
            and is_plain(tensor)
            and tensor.dtype is self.output.dtype
            and not tensor.is_neg()
            and (self.outer is None or self._is_as_made())
        )

    def _is_as_made(self) -> bool:
        """Whether the output is unchanged. Some convolutions ask to write to their input and only
        read it, so the values are compared too, unless that would hold up a GPU."""
        if writes.is_untouched(y := self.alias):
            return True
        x = self.x() if self.held_x is None else self.held_x
        if x is None or storage_address(x) != self.address_of_x or self.storage.nbytes() < y.nbytes:
            return False
        if not y.is_cpu:
            # A forward in which cuDNN has searched is waiting for the card anyway.
            if self.searches is None or writes.searches_on(x.get_device()) in (None, self.searches):
                return False
            torch.cuda.synchronize(x.device)  # another stream may be writing
        state = self.output.state
        try:
            with writes.unseen_by_modes():
                rebuilt = launch.rebuild(state, x, self.residual)
                return (state.launcher.have_same_bytes if y.is_cpu else torch.equal)(rebuilt, y)
        except RuntimeError:  # memory has run out, or the residual's storage has shrunk
            return False

    def is_reachable(self) -> bool:
        """Whether anything else has the output or a view of it. It releases those that nothing has,
        the views first, since each holds the output."""
        while self.views:
            key, known = self.views.popitem()
            if (alias := known()) is not None and alias.is_held_elsewhere():
                self.views[key] = known
                return True
        if self.whole and (alias := self.whole()) is not None and alias.is_held_elsewhere():
            return True
        self.whole = None
        return _torch.uses_at(self.address) > OWN_USES

    def must_go_on(self) -> bool:
        """While a root is watched, a write to it could still force us to keep the next output."""
        return self.is_reachable() or (self.has_root and self.output.source.status is WATCHED)

    def end(self, is_reachable: bool) -> None:
        """Frees the memory, unless a node has saved it and something may have written to it."""
        output, y = self.output, self.alias
        if is_reachable:
            for known in (*(self.views or {}).values(), self.whole):
                if (alias := known and known()) is not None:
                    alias.hold_only_if_replaced(self.storage)
        is_changed = output.users and self.outer is None and not self._is_as_made()
        if self.has_root and output.source.is_root and output.source.status is not TRUSTED:
            output.become_root()
        writes.stop_watching(y, self.storage)
        is_settled = not is_reachable and version_of(y) == output.version
        output.version_alias = None if is_settled else version_alias_of(y)
        if not (is_changed or output.is_root):
            output.status = DROPPED
            return
        output.memory = None if self.outer else self.storage
        # If no node has saved a root, the next output is no larger to keep.
        is_trusted = is_settled and not is_changed and any(user() for user in output.users)
        output.status = TRUSTED if is_trusted else KEPT
