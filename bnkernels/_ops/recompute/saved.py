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
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ... import _torch
from ..._arguments import ELEMENTS
from ..._probes import PLAIN, probe
from ..._runtime import native
from ..._torch import version_of

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, and unpack
Versioned = tuple[Tensor, int]  # a tensor that is saved as it would be without us, and its version
CHECKPOINTS = "torch.utils.checkpoint"  # the module that defines their hooks
OWN_USES = 2  # of a storage that has its Python object and one tensor
with torch.inference_mode(False):
    _NOTHING = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in ELEMENTS}


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just strides over a storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and _torch.has_storage(tensor)
    )


def version_alias_of(tensor: Tensor) -> Tensor:
    """An alias that shares the tensor's version counter, but none of its memory."""
    alias = tensor.detach()
    nothing = _NOTHING.get(alias.dtype) if alias.is_cpu or alias.is_cuda else None
    alias.data = alias.new_empty(0) if nothing is None else nothing
    return alias


@probe("storage identity")
def follows_storages() -> bool:
    """A storage has one Python object, which lives as long as it does, and counts the tensors that
    use it. A version alias is not counted, and still sees a change in place."""
    tensor = torch.zeros(2, **PLAIN)
    storage = weakref.ref(tensor.untyped_storage())
    version_alias, version = version_alias_of(tensor), version_of(tensor)
    address = _torch.storage_address(tensor)
    uses, view = _torch.uses_at(address), tensor.detach()
    counts = storage() is view.untyped_storage() and _torch.uses_at(address) == uses + 1
    counts = counts and uses == OWN_USES
    view.add_(1)
    del tensor, view
    return counts and storage() is None and version_of(version_alias) == version + 1


@probe("node numbers")
def tells_outputs() -> bool:
    """In a pack hook, the node that is saving is the newest. So its outputs can be told."""
    answers: list[bool] = []

    def pack(tensor: Tensor) -> None:
        answers.append(hooks.is_newest(tensor.grad_fn))

    x = torch.ones(1, **PLAIN, requires_grad=True).clone()
    with torch.autograd.graph.saved_tensors_hooks(pack, pack):  # type: ignore[arg-type]
        x.sin().exp().sin().exp_()
    return answers == [False, True] * 2


def geometry_of(tensor: Tensor) -> Any:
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
            _torch.after_backward(functools.partial(_clear, weakref.ref(self)))


def _clear(reference: weakref.ref[Cache]) -> None:
    """A strong reference would keep all that the cache's owner holds, to the backward's end."""
    if (cache := reference()) is not None:
        cache.tensor = None


class Doubtful:
    """A kept tensor that may be the output of the very node that saves it. Holding it would be a
    reference cycle, so this holds an alias, and follows the tensor only while that lives."""

    __slots__ = ("alias", "reference", "version")

    def __init__(self, given: Tensor, plain: Tensor) -> None:
        self.reference, self.alias = weakref.ref(given), plain.detach()
        self.version = version_of(plain)

    def unpack(self) -> Tensor:
        return unpack((self.alias if (given := self.reference()) is None else given, self.version))


hooks = native.Hooks(check_version, Doubtful, BackwardCFunction)
all_hooks = hooks.all
unpack = hooks.unpack  # takes a Versioned, or anything with a method of this name


class PassedOn(Cache):
    """A saved tensor that is handed to the hooks which were active before the block."""

    def __init__(self, tensor: Tensor, outer: Hooks) -> None:
        self.version_alias = version_alias_of(tensor) if is_plain(tensor) else None
        self.version = version_of(tensor)
        self.outer, self.packed = outer, outer[0](tensor)

    def unpack(self) -> Tensor:
        check_version(self.version_alias, self.version)
        tensor, self.tensor = self.tensor, None
        return self.outer[1](self.packed) if tensor is None else tensor

    def has_left(self, device: torch.device) -> bool:
        """Whether the hooks have taken it off its device, as an offloader does. A checkpoint only
        puts off making it."""
        parts = self.packed if isinstance(self.packed, tuple | list) else [self.packed]
        is_here = any(isinstance(t, Tensor) and t.device == device for t in parts)
        return not is_here and getattr(self.outer[0], "__module__", None) != CHECKPOINTS

    def lend(self) -> Tensor:
        """Unpacks it ahead of its own node. Outer hooks are still asked only once in a backward,
        which is all that a checkpoint's allow."""
        self.fill(tensor := self.unpack())
        return tensor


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
        if t is None or (t.untyped_storage() is self.storage() and geometry_of(t) == self.geometry):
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
    SavedAlias(_NOTHING[torch.float32].detach(), None, None)
)
