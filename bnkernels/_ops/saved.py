"""What autograd holds in place of a saved tensor inside `recompute()`.

Saved-tensor hooks switch off autograd's check for changes in place, so each class here makes that
check itself. None has a finaliser or a weak reference's callback in Python, because Python drops a
Ctrl-C that arrives during one.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _torch
from .._call import State
from .._probes import PLAIN, probe
from .._runtime import launch, native
from .._torch import version_of
from . import operators, writes

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, and unpack
Kept = tuple[Tensor, int]  # a tensor that is saved as it would be without us, and its version
unpack = native.hooks.unpack  # takes that, or anything with a method of this name
_OWN_USES = 2  # of a storage that has its Python object and one tensor
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just strides over a storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and _torch.has_storage(tensor)
    )


def _version_probe(tensor: Tensor) -> Tensor:
    """An alias that shares the tensor's version counter, but none of its memory."""
    alias = tensor.detach()
    alias.data = _NOTHING if alias.is_cpu or alias.is_cuda else alias.new_empty(0)
    return alias


@probe("storage identity")
def follows_storages() -> bool:
    """A storage has one Python object, which lives as long as it does, and counts the tensors that
    use it. A version probe is not counted, and still sees a change in place."""
    tensor = torch.zeros(2, **PLAIN)
    storage, version_probe, version = (
        weakref.ref(tensor.untyped_storage()),
        _version_probe(tensor),
        version_of(tensor),
    )
    uses, view = _torch.uses_of(storage()), tensor.detach()
    counts = storage() is view.untyped_storage() and _torch.uses_of(storage()) == uses + 1
    counts = counts and uses == _OWN_USES
    view.add_(1)
    del tensor, view
    return counts and storage() is None and version_of(version_probe) == version + 1


@probe("node numbers")
def tells_outputs() -> bool:
    """In a pack hook, the node that is saving is the newest. So its outputs can be told."""
    answers: list[bool] = []

    def pack(tensor: Tensor) -> None:
        answers.append(_torch.is_newest(tensor.grad_fn))

    x = torch.ones(1, **PLAIN, requires_grad=True).clone()
    with torch.autograd.graph.saved_tensors_hooks(pack, pack):  # type: ignore[arg-type]
        x.sin().exp().sin().exp_()
    return answers == [False, True] * 2


def _geometry_of(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def check_version(tensor: Tensor | None, expected: int) -> None:
    if tensor is not None and (found := version_of(tensor)) != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor is at version {found}; expected version "
            f"{expected} instead. Hint: torch.autograd.set_detect_anomaly(True) shows the "
            "operation that saved it."
        )


class Cache:
    """Holds a tensor until it is cleared, and at the longest until the running backward ends."""

    tensor: Tensor | None = None

    def fill(self, tensor: Tensor) -> None:
        if _torch.backward_number() >= 0:
            self.tensor = tensor
            _torch.after_backward(self.clear)

    def clear(self) -> None:
        self.tensor = None


class Doubtful:
    """A kept tensor that may be the output of the very node that saves it. That would be a
    reference cycle, so the block detaches the tensor when it ends."""

    __slots__ = ("__weakref__", "kept")

    def __init__(self, kept: Kept) -> None:
        self.kept = kept

    def unpack(self) -> Tensor:
        return unpack(self.kept)


class PassedOn(Cache):
    """A saved tensor that is handed to the hooks which were active before the block."""

    def __init__(self, tensor: Tensor, outer: Hooks) -> None:
        self.version_probe = _version_probe(tensor) if is_plain(tensor) else None
        self.version = version_of(tensor)
        self.outer, self.packed = outer, outer[0](tensor)

    def unpack(self) -> Tensor:
        check_version(self.version_probe, self.version)
        tensor, self.tensor = self.tensor, None
        return self.outer[1](self.packed) if tensor is None else tensor

    def lend(self) -> Tensor:
        """Unpacks it ahead of its own node. Outer hooks are still asked only once in a backward,
        which is all that a checkpoint's allow."""
        self.fill(tensor := self.unpack())
        return tensor


class RecomputedTensor(Cache):
    """Recomputes a layer's output during the backward, once for all the nodes that saved it.

    It keeps the real output only until `drop_output`, to see whether anything writes to it. It does
    not own the layer's input: the nodes that need the output do, so the input is freed with them.
    """

    kept: Any = None  # the output's storage, if something may have written to it
    passed_on: Any = None  # a weak reference to what outer hooks have made of the input
    held_x: Tensor | None = None
    # On a GPU: the forward's stream, that of the cached tensor, and the count of cuDNN's searches.
    first_stream: int | None = None
    stream: int | None = None
    searches: int | None = None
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
            saved = SavedAlias(tensor, self.storage, _geometry_of(plain))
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
        return _torch.uses_of(storage) > _OWN_USES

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
                return torch.equal(launch.rebuild(self.state, x), output)
            with _torch.past_modes():
                return torch.equal(launch.rebuild(self.state, x), output)
        except torch.OutOfMemoryError:
            return False

    def drop_output(self, is_reachable: bool) -> None:
        """Frees the output, unless a node has saved it and something may have written to it."""
        alias, storage = self.alias, self.storage()
        if is_reachable:
            for known in (*(self.views or {}).values(), self.whole):
                if (saved := known and known()) is not None:
                    saved.hold_only_if_replaced(storage)
        is_doubtful = self.users and self.outer is None and not writes.is_untouched(alias)
        if is_doubtful and not self._is_as_made():
            self.kept = storage
        writes.stop_watching(alias, storage)
        is_settled = not is_reachable and version_of(alias) == self.version
        self.alias, self.held_x = None if is_settled else _version_probe(alias), None

    def output_for(self, user: "SavedOutput") -> Tensor:
        output, streams = self.tensor, self.state.launcher.stream
        stream = streams and streams()
        # An earlier user may have written to it, and no stream waits for the one that rebuilt it.
        if output is None or version_of(output) or stream != self.stream:
            output = self._found_or_rebuilt(user.input, stream)
            if len(self.users) == 1:
                return output
            self.stream, self.waiting = stream, {id(each()) for each in self.users if each()}
            self.fill(output)
        self.waiting.discard(id(user))
        if not self.waiting:
            self.clear()
        return output

    def _found_or_rebuilt(self, input: Kept | PassedOn, stream: int | None) -> Tensor:
        """Uses the output's memory if something else has kept it alive. Not under outer hooks,
        which would have saved the values as they were then."""
        x = input.lend() if isinstance(input, PassedOn) else unpack(input)
        storage, shape = self.storage(), self.geometry[0]
        if (x.shape, x.dtype) != (shape, self.dtype):
            raise RuntimeError(
                f"a batch norm's input came back with the shape and dtype {x.shape} and "
                f"{x.dtype}, but had {shape} and {self.dtype}"
            )
        if self.outer or storage is None or storage.nbytes() < x.nbytes:
            if stream != self.first_stream:  # the user has told the allocator of the output alone
                for read in (
                    t for t in (x, self.state.statistics, self.state.call.mask) if t is not None
                ):
                    read.record_stream(torch.cuda.current_stream(x.device))
            return operators.or_launch().rebuild(self.state, x)
        return x.new_empty(0).set_(storage, 0, *self.geometry[:2]).data


class SavedAlias:
    """The output or a view of it, as some nodes have saved it.

    After `tensor.data = other`, autograd would give those nodes the other data. So this holds the
    tensor for as long as that can happen, and for good once it has.
    """

    __slots__ = ("__weakref__", "geometry", "reference", "storage", "tensor")

    def __init__(self, tensor: Tensor, storage: Any, geometry: Any) -> None:
        self.tensor: Any = tensor
        self.reference, self.storage, self.geometry = weakref.ref(tensor), storage, geometry

    def if_replaced(self) -> Tensor | None:
        t = self.reference()
        if t is None or (
            t.untyped_storage() is self.storage() and _geometry_of(t) == self.geometry
        ):
            return None
        return t

    def hold_only_if_replaced(self, storage: Any) -> None:
        """Now or later. A tensor that outlives its storage has been given other data."""
        self.tensor = self.if_replaced()
        if self.tensor is None and storage is not None:
            held: list[Tensor] = []
            # `held.append(self.reference())` unless that is None, with no Python code to interrupt.
            hold = functools.partial(next, map(held.append, iter(self.reference, None)))
            self.tensor = held, weakref.ref(storage, hold)

    def is_held_elsewhere(self) -> bool:
        """If it is not, this drops the tensor too, unless its data was replaced."""
        if sys.getrefcount(self.tensor) > _HELD_ONCE:
            return True
        self.tensor = self.if_replaced()
        return False


_HELD_ONCE = (lambda saved: sys.getrefcount(saved.tensor))(
    SavedAlias(_NOTHING.detach(), None, None)
)


class SavedOutput:
    """What a node has saved in place of a layer's output, or of a view of that output."""

    __slots__ = ("__weakref__", "input", "recomputed", "saved", "version_probe")

    def __init__(
        self, given: Tensor, plain: Tensor, recomputed: RecomputedTensor, input: Kept | PassedOn
    ) -> None:
        """`plain` is the given tensor, without any subclass."""
        self.recomputed, self.input, self.version_probe = recomputed, input, None
        if given is not recomputed.output() or (
            recomputed.outer and _geometry_of(given) != recomputed.geometry
        ):
            self.saved, self.version_probe = (
                recomputed.holding_view(given, plain),
                _version_probe(plain),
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
