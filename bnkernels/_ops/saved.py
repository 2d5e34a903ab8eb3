"""What autograd holds in place of a saved tensor inside `recompute()`.

Nothing here has a finaliser or a weak reference's callback, in which Python would drop a Ctrl-C.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import _current_graph_task_id, _storage_Use_Count
from torch.utils._python_dispatch import _disable_current_modes

from .._arguments import Norm
from .._runtime import launch
from .._runtime.native import Backend
from . import writes
from .observed import as_seen_now

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, and unpack
with torch.inference_mode(False):
    _NOTHING = torch.empty(0, device="cpu")


def _drop_memory(alias: Tensor) -> None:
    """It goes on sharing the version counter."""
    alias.data = _NOTHING if alias.is_cpu or alias.is_cuda else alias.new_empty(0)


class Version:
    """Sees a tensor's in-place changes, which autograd leaves to the hooks, and holds no memory."""

    __slots__ = ("dtype", "expected", "shape", "witness")

    def __init__(self, tensor: Tensor, witness: Tensor | None = None) -> None:
        """`witness` is an alias of the tensor, if one is held anyway."""
        if witness is None:
            witness = tensor.detach()
            _drop_memory(witness)
        self.witness, self.expected = witness, tensor._version
        self.dtype, self.shape = tensor.dtype, () if tensor.is_nested else tensor.shape

    def check(self) -> None:
        if (found := self.witness._version) != self.expected:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.dtype} {list(self.shape)}] is at "
                f"version {found}; expected version {self.expected} instead. Hint: "
                "torch.autograd.set_detect_anomaly(True) shows the operation that saved it."
            )


class Cache:
    """Holds a tensor until it is cleared, and at the longest until the running backward ends."""

    __slots__ = ("tensor",)

    def __init__(self) -> None:
        self.tensor: Tensor | None = None

    def fill(self, tensor: Tensor) -> None:
        if _current_graph_task_id() >= 0:
            self.tensor = tensor
            torch.autograd.Variable._execution_engine.queue_callback(self.clear)

    def clear(self) -> None:
        self.tensor = None


class Kept:
    """A tensor that is saved as it would be without us."""

    __slots__ = ("__weakref__", "lent", "outer", "packed", "version")

    def __init__(self, tensor: Tensor, outer: Hooks | None) -> None:
        self.outer = outer
        self.lent: Cache | None = None
        if outer is None:
            # A node that held its own output would never be freed. A parameter is held itself, as
            # by autograd, because sharding wrappers swap its data between the two directions.
            self.packed = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
            self.version: Version | None = Version(tensor, self.packed)
        else:
            self.version = Version(tensor) if is_plain(tensor) else None
            self.packed = outer[0](tensor)

    def unpack(self) -> Tensor:
        if self.version is not None:
            self.version.check()
        if self.outer is None:
            return self.packed
        if self.lent is not None and (tensor := self.lent.tensor) is not None:
            self.lent.clear()
            return tensor
        return self.outer[1](self.packed)

    def lend(self) -> Tensor:
        """Unpacks it ahead of its own node. Outer hooks are still asked only once in a backward,
        which is all that a checkpoint's allow."""
        tensor = self.unpack()
        if self.outer is not None:
            self.lent = Cache()
            self.lent.fill(tensor)
        return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just strides over a storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
    )


class Recipe:
    """Rebuilds one call's output, once in each backward, for all the nodes that saved it.

    It holds the output only until `let_go`, and the input not at all. Those nodes hold the input,
    so it goes when they do.
    """

    def __init__(
        self,
        backend: Backend,
        norm: Norm,
        line: Tensor,
        channels_last: bool,
        x: Tensor,
        output: Tensor,
        outer: Hooks | None,
    ) -> None:
        self.backend, self.options = backend, (line, channels_last, norm.activation, norm.variant)
        self.kind, self.outer = (output.shape, output.dtype, output.device), outer
        self.storage: UntypedStorage | None = output.untyped_storage()
        self.output, self.version = weakref.ref(output), Version(output, output.detach())
        self._weak_storage = weakref.ref(self.storage)
        self._own_uses = _storage_Use_Count(self.storage._cdata) - 1  # all but the output's
        self._x = x.detach() if outer and x.is_cpu else None  # outer hooks cannot be asked yet
        self.input: Callable[[], Kept | None] = lambda: None  # until the layer has saved it
        self.users: list[weakref.ref[Rebuilt]] = []
        self.waiting: set[int] = set()  # those who have not had the cached output
        self.cache = Cache()
        self.stream: int | None = None
        writes.watch(output, self.storage)

    def covers(self, tensor: Tensor) -> bool:
        """Whether it can stand in for this alias of the output. Without outer hooks autograd would
        save the memory itself, so `let_go` deals with the writes that it cannot see."""
        version = self.version
        return (
            tensor._version == version.witness._version == version.expected
            and tensor.dtype is self.kind[1]
            and not tensor.is_neg()
            and (self.outer is None or self._is_as_made())
        )

    def _is_as_made(self) -> bool:
        """Some of the CPU's convolutions ask to write to their input, and only read it. There,
        looking at the values makes nothing wait."""
        output, kept = self.version.witness, self.input()
        if writes.is_untouched(output):
            return True
        with _disable_current_modes():
            if kept is None or not output.is_cpu or self._still_there() is None:
                return False
            rebuilt = self._rebuilt(kept.packed if self._x is None else self._x)
            bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[output.itemsize]
            return torch.equal(rebuilt.view(bits), output.view(bits))

    def can_be_reached(self) -> bool:
        """Whether any other tensor has the output's memory, and so could still write to it."""
        assert self.storage is not None
        return _storage_Use_Count(self.storage._cdata) > self._own_uses

    def let_go(self) -> None:
        """Frees the output, unless a node has saved it and something may have written to it."""
        assert self.storage is not None
        keeps = self.outer is None and bool(self.users) and not self._is_as_made()
        writes.stop_watching(self.version.witness, self.storage)
        _drop_memory(self.version.witness)
        self.storage, self._x = self.storage if keeps else None, None

    def output_for(self, user: "Rebuilt") -> Tensor:
        assert user.input.version is not None
        user.input.version.check()
        output, stream = self.cache.tensor, self.backend.stream() if self.backend.stream else None
        # An earlier user may have written to it, and no stream waits for the one that rebuilt it.
        if output is None or output._version or stream != self.stream:
            # Outer hooks would have taken the values of the moment, and not the memory.
            output = None if self.outer else self._still_there()
            if output is None:
                output = self._rebuilt(user.input.lend())
            self.stream, self.waiting = stream, {id(each()) for each in self.users if each()}
            if len(self.waiting) > 1:
                self.cache.fill(output)
        self.waiting.discard(id(user))
        if not self.waiting:
            self.cache.clear()
        return output

    def _still_there(self) -> Tensor | None:
        """Something else, such as the caller, may have held on to the output."""
        storage, (shape, dtype, device) = self._weak_storage(), self.kind
        if storage is None or storage.nbytes() < shape.numel() * dtype.itemsize:
            return None
        return torch.empty(0, dtype=dtype, device=device).set_(storage).data

    def _rebuilt(self, x: Tensor) -> Tensor:
        if (x.shape, x.dtype, x.device) != self.kind:
            raise RuntimeError(
                f"a batch norm's input came back with the shape, dtype and device "
                f"{(x.shape, x.dtype, x.device)}, but had {self.kind}"
            )
        return launch.rebuild(as_seen_now(self.backend), x, *self.options)


class Rebuilt:
    """A layer's output, or a view of it, that is not kept."""

    __slots__ = ("__weakref__", "geometry", "input", "recipe", "version")

    def __init__(self, tensor: Tensor, recipe: Recipe, input: Kept) -> None:
        self.recipe, self.input = recipe, input
        self.version = recipe.version if tensor is recipe.output() else Version(tensor)
        self.geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
        recipe.users.append(weakref.ref(self))

    def unpack(self) -> Tensor:
        self.version.check()
        with torch._C._DisableFuncTorch():
            return self.recipe.output_for(self).as_strided(*self.geometry)
