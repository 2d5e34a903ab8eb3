"""Follows an output through the forward: who saves it, and whether anything writes to it.

An output that had a residual can be rebuilt only if that residual can. So outputs form chains, each
with the one before as its `source`. A chain starts at an output with no residual, or at a root: an
output whose residual is not ours. A root is kept, as it would be without us. We cannot keep its
residual in its place, since code may already hold a pointer through which to write to that unseen.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from .._call import State
from .._runtime import launch
from .._torch import version_of
from . import writes
from .rebuilding import Rebuilder
from .saved import (
    OWN_USES,
    Hooks,
    Kept,
    PassedOn,
    SavedAlias,
    check_version,
    geometry_of,
    is_plain,
    version_probe_of,
)


class RecomputedTensor(Rebuilder):
    """One output of one of our layers.

    It keeps the real output only until `drop_output`, to see whether anything writes to it. It does
    not own the layer's input: the nodes that need the output do, so the input is freed with them.
    """

    passed_on: Any = None  # a weak reference to what outer hooks have made of the input
    passed_root: Any = None  # the same of a root's output
    held_x: Tensor | None = None
    # Until `drop_output`, for `_is_as_made`: the residual, or only its storage.
    residual: Any = None
    has_root = False  # its chain starts at a root before it
    is_reliable = False  # a root whose memory nothing has changed, or can change any more
    searches: int | None = None  # on a GPU, the count of cuDNN's searches
    whole: Any = None  # a weak reference to the SavedAlias of the output itself
    views: Any = None  # those of its views, by the ids of their tensors

    def __init__(
        self, state: State, x: Tensor, output: Tensor, storage: UntypedStorage, outer: Hooks | None
    ) -> None:
        self.state, self.outer, self.output = state, outer, weakref.ref(output)
        self.storage, self.geometry = weakref.ref(storage), (output.shape, output.stride(), 0)
        self.alias: Any = output.detach()  # and after `drop_output` a version probe, or None
        self.version, self.dtype = version_of(output), output.dtype
        self.x, self.version_of_x = weakref.ref(x), version_of(x)
        self.storage_of_x = _torch.storage_address(x)
        self.users: list[weakref.ref[SavedOutput]] = []
        if outer and x.is_cpu:  # `_is_as_made` cannot ask outer hooks for it
            self.held_x = x.detach()
        writes.watch(output, storage)

    def take_residual(self, residual: Tensor, source: "RecomputedTensor | None") -> None:
        """`source` is the output that has the residual's storage, if there is one."""
        input = source and source.input_for_chain(residual)
        if source is None or input is None:
            self.residual = residual.detach()
            return self._become_root()
        self.source, self.source_input, self.residual = source, input, source.storage()
        self.has_root = self.outer is None and (source.is_root or source.has_root)
        source.successors = [*source.successors, weakref.ref(self)]

    def input_for_chain(self, residual: Tensor) -> Kept | PassedOn | None:
        """What it takes to get this residual back. None unless that is this output, unchanged."""
        is_output = (
            not residual.is_leaf  # or it was detached, and our input may not be kept as long
            and version_of(residual) == version_of(self.alias) == self.version
            and geometry_of(residual) == self.geometry
            and residual.dtype is self.dtype
            and not residual.is_neg()
        )
        if not (is_output and self._is_as_made()):
            return None
        return (
            (self.passed_root and self.passed_root())
            if self.is_root and self.outer
            else self.input()
        )

    def _become_root(self) -> None:
        self.is_root, self.has_root, self.source, self.source_input = True, False, None, None
        self.kept = None if self.outer else self.storage()

    def pass_root_on(self, tensor: Tensor) -> PassedOn:
        """Outer hooks get a root as they get any tensor that is kept. Its chain shares that."""
        passed = PassedOn(tensor, self.outer)
        if geometry_of(tensor) == self.geometry and self.covers(tensor):
            self.passed_root = weakref.ref(passed)
        return passed

    def pack_input(self, x: Tensor) -> Kept | PassedOn:
        if self.outer is None:
            return x, self.version_of_x
        self.passed_on = weakref.ref(passed := PassedOn(x, self.outer))
        return passed

    def input(self) -> Kept | PassedOn | None:
        """The layer's input as its node saved it, or None if it has been freed or replaced."""
        if self.outer is not None:
            return self.passed_on and self.passed_on()
        x = self.x()
        if x is None or _torch.storage_address(x) != self.storage_of_x:
            return None
        return x.detach(), self.version_of_x

    def holding_view(self, tensor: Tensor, plain: Tensor) -> "SavedAlias":
        """The one holder of a tensor that is being saved, and is not the output itself."""
        self.views = self.views or {}
        known = self.views.get(id(tensor))
        if (saved := known and known()) is None or saved.reference() is not tensor:
            saved = SavedAlias(tensor, self.storage, geometry_of(plain))
            self.views[id(tensor)] = weakref.ref(saved)
        return saved

    def is_reachable(self, storage: UntypedStorage) -> bool:
        """Whether anything else has the output or a view of it. It releases those that nothing has,
        the views first, since each holds the output."""
        while self.views:
            key, known = self.views.popitem()
            if (saved := known()) is not None and saved.is_held_elsewhere():
                self.views[key] = known
                return True
        if self.whole and (saved := self.whole()) is not None and saved.is_held_elsewhere():
            return True
        self.whole = None
        return _torch.uses_of(storage) > OWN_USES

    def waits_for_source(self) -> bool:
        """Until a root is dropped, a write to it could still force us to keep the next output."""
        return self.has_root and self.source.residual is not None

    def covers(self, tensor: Tensor) -> bool:
        """Whether it can stand in for this alias of the output. Without outer hooks autograd would
        save the memory itself, so `drop_output` deals with the writes that it cannot see."""
        return (
            version_of(tensor) == version_of(self.alias) == self.version
            and is_plain(tensor)
            and tensor.dtype is self.dtype
            and not tensor.is_neg()
            and (self.outer is None or self._is_as_made())
        )

    def _is_as_made(self) -> bool:
        """Whether the output is unchanged. Some convolutions ask to write to their input and only
        read it, so the values are compared too, unless that would hold up a GPU."""
        output, storage = self.alias, self.storage()
        if writes.is_untouched(output):
            return True
        x = self.x() if self.held_x is None else self.held_x
        if x is None or _torch.storage_address(x) != self.storage_of_x:
            return False
        if storage.nbytes() < output.nbytes:  # type: ignore[union-attr]
            return False
        if not output.is_cpu:
            # A forward in which cuDNN has searched is waiting for the card anyway.
            if self.searches is None or writes.searches_on(x.get_device()) in (None, self.searches):
                return False
            torch.cuda.synchronize(x.device)  # another stream may be writing
        try:
            if not _torch.dispatch_modes():
                return self._equals_rebuilt(x)
            with _torch.past_modes():
                return self._equals_rebuilt(x)
        except RuntimeError:  # memory has run out, or the residual's storage has shrunk
            return False

    def _equals_rebuilt(self, x: Tensor) -> bool:
        residual = self.residual
        if type(residual) is UntypedStorage and (residual := self.source.view_of(residual)) is None:
            return False
        rebuilt, output = launch.rebuild(self.state, x, residual), self.alias
        return (self.state.launcher.have_same_bytes if x.is_cpu else torch.equal)(rebuilt, output)

    def drop_output(self, is_reachable: bool) -> None:
        """Frees the output, unless a node has saved it and something may have written to it."""
        alias, storage = self.alias, self.storage()
        if is_reachable:
            for known in (*(self.views or {}).values(), self.whole):
                if (saved := known and known()) is not None:
                    saved.hold_only_if_replaced(storage)
        is_saved = self.users and self.outer is None
        is_changed = is_saved and not writes.is_untouched(alias) and not self._is_as_made()
        if self.has_root and self.source.is_root and not self.source.is_reliable:
            self._become_root()
        if is_changed:
            self.kept = storage
        writes.stop_watching(alias, storage)
        is_settled = not is_reachable and version_of(alias) == self.version
        if self.is_root:  # if no node has saved it, the next output is no larger to keep
            self.is_reliable = is_settled and not is_changed and any(user() for user in self.users)
        for after in (each() for each in self.successors):
            if after and after.residual is storage:
                after.residual = alias  # which need not be made again, now that no uses are counted
        self.alias = None if is_settled else version_probe_of(alias)
        self.held_x = self.residual = None


class SavedOutput:
    """What a node has saved in place of a layer's output, or of a view of that output."""

    __slots__ = ("__weakref__", "input", "recomputed", "saved", "version_probe")

    def __init__(
        self, given: Tensor, plain: Tensor, recomputed: RecomputedTensor, input: Kept | PassedOn
    ) -> None:
        """`plain` is the given tensor, without any subclass."""
        self.recomputed, self.input, self.version_probe = recomputed, input, None
        if given is not recomputed.output() or (
            recomputed.outer and geometry_of(given) != recomputed.geometry
        ):
            self.saved, self.version_probe = (
                recomputed.holding_view(given, plain),
                version_probe_of(plain),
            )
        elif recomputed.whole and (saved := recomputed.whole()):
            self.saved = saved
        else:
            self.saved = SavedAlias(given, recomputed.storage, recomputed.geometry)
            recomputed.whole = weakref.ref(self.saved)
        recomputed.users.append(weakref.ref(self))

    def unpack(self) -> Tensor:
        recomputed, saved = self.recomputed, self.saved
        if (
            version_probe := recomputed.alias if self.version_probe is None else self.version_probe
        ) is not None:
            check_version(version_probe, recomputed.version)
        may_be_replaced = saved.reference() is not None and recomputed.outer is None
        if may_be_replaced and (replaced := saved.if_replaced()) is not None:
            return replaced
        if self.version_probe is None and not _torch.is_in_transform():
            return recomputed.output_for(self)
        with _torch.past_transforms():
            return recomputed.output_for(self).as_strided(*saved.geometry)
