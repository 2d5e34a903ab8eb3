"""`recompute()`: saved-tensor hooks that keep our layers' outputs from being saved.

Each of our forwards offers its output to the block's `Packer`. When a later operation saves that
output, or a view of it, the packer hands autograd a small `SavedOutput` in its place. That holds
only the layer's input, which the layer's own node keeps anyway. The backward rebuilds the output
from it. `outputs.py` follows an output through the forward, and `rebuilding.py` rebuilds it.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling
from torch.fx import traceback

from .. import _torch
from .._call import State
from .._fallback import notices
from .._runtime import native
from .._torch import version_of
from . import writes
from .outputs import RecomputedTensor, SavedOutput
from .route import is_exporting
from .saved import (
    Doubtful,
    Hooks,
    Kept,
    PassedOn,
    follows_storages,
    tells_outputs,
    unpack,
)
from .subclasses import unwrapped

FEW, TURNS = 10, 2  # outputs that one call looks at, and how many of them are not the newest


def recompute() -> AbstractContextManager[None]:
    """Around a forward, saves memory: our layers' outputs are not kept for the backward, which
    rebuilds them from the layers' inputs. Gradients are the same to the bit. docs/memory.md lists
    the outputs that are kept all the same.

    It applies to this thread, and also inside or around compiled code. The backward may run inside
    the block or after it.
    """
    if is_dynamo_compiling() and not is_exporting():
        return _WhileCompiling()
    if _torch.is_recording():
        return contextlib.nullcontext()
    reason = _torch.lacks.get(_torch.RECOMPUTE)
    if (
        reason := reason
        or writes.sees_writes.failure
        or follows_storages.failure
        or tells_outputs.failure
    ):
        notices.warn(reason, "recompute() does nothing")
    return _Idle() if reason or _torch.lacks else _Recomputing()


class _Idle(contextlib.nullcontext, contextlib.ContextDecorator):
    """Does nothing, in a block or as a decorator."""


class _Recomputing(contextlib.ContextDecorator):
    """It has no state of its own, so any thread may enter it, any number of times."""

    def _recreate_cm(self) -> Any:
        """What a decorated function enters."""
        return recompute()

    def __enter__(self) -> None:
        depth = len(native.hooks.all())
        try:
            _torch.push_hooks(active_packer() or Packer(_torch.top_hooks(False)), unpack)
        except BaseException:  # such as a Ctrl-C, after which nothing calls `__exit__`
            if len(native.hooks.all()) > depth:
                _torch.pop_hooks()
            raise

    # A Ctrl-C could stop a Python function before its first line, and so leave the hooks on.
    __exit__ = staticmethod(functools.partial(native.hooks.leave, unpack))


@contextlib.contextmanager
def _annotating() -> Iterator[None]:
    with traceback.annotate({"bnkernels": "recompute"}):
        yield


class _WhileCompiling:
    """The block in code that torch.compile traces. It cannot set a flag, since a checkpoint around
    it would forbid that. But the compiler enters an annotation for real while it traces."""

    def __enter__(self) -> None:
        # After a graph break inside the block, Python runs the function that has the block.
        self.inner = _annotating() if is_dynamo_compiling() else recompute()
        self.inner.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.inner.__exit__(*error)


@_torch.constant
def _is_annotated() -> bool:
    return "bnkernels" in traceback.get_current_meta().get("custom", {})


class _Block:
    # Whether a block is around the compiled code. The compiler checks it before each call.
    is_around = native.as_getset(
        "is_around", lambda: (_torch.top_hooks(True) or (None, None))[1] is unpack
    )


_BLOCK = _Block()


def is_asked_of_compiler() -> bool:
    """Whether the code that is being compiled is inside a block."""
    return _is_annotated() or _BLOCK.is_around


class Packer(_torch.PassedOverHook):
    """The pack hook of one block, and of those inside it. Autograd calls only the innermost
    hooks, so this calls those that were active before it."""

    def __init__(self, outer: Hooks | None) -> None:
        self.outer = outer
        # By the output's storage, which its views share, for as long as anything else has that.
        self.outputs: dict[UntypedStorage, RecomputedTensor] = {}
        # The same storages, in the order in which `free_unused` looks at them.
        self.young: list[UntypedStorage] = []
        self.old = collections.deque[UntypedStorage]()
        self.newest: Any = None  # the RecomputedTensor whose input is about to be packed
        self.searches: dict[int, int | None] = {}  # cuDNN's, before each card's first output

    def leave(self) -> None:
        """Called when a block has ended and its hooks are off. The outermost frees all outputs."""
        if active_packer() is self:
            return self.free_unused()
        self.young, self.old = [], collections.deque()
        for storage in [*self.outputs]:  # each source before its successors
            recomputed = self.outputs.pop(storage)
            recomputed.drop_output(recomputed.is_reachable(storage))

    def free_unused(self) -> None:
        """Frees the outputs that no other tensor uses any more, so that nothing can write to them.
        Each of our forwards calls this. To stay quick, it looks only at the newest few outputs, and
        at a few of the older ones in turn."""
        young, self.young = self.young, []
        for storage in young:
            if (recomputed := self.outputs.get(storage)) and (
                recomputed.is_reachable(storage) or recomputed.waits_for_source()
            ):
                self.young.append(storage)
            elif recomputed := self.outputs.pop(storage, None):
                recomputed.drop_output(False)
        # Only the newest stay in `young`. The rest join the queue `old`, whose first few return to
        # `young` for the next call to look at.
        if len(self.young) > FEW or self.old:
            self.old += self.young[: -FEW + TURNS]
            self.young[: -FEW + TURNS] = [
                self.old.popleft() for _ in range(min(TURNS, len(self.old)))
            ]

    __call__ = native.as_method(
        native.hooks.pack
    )  # which keeps a leaf, and calls `pack` for the rest

    def pack(self, given: Tensor) -> Kept | Doubtful | PassedOn | SavedOutput:
        if self.newest is not None and given is self.newest.x():
            recomputed, self.newest = self.newest, None
            packed = recomputed.pack_input(given)
            # Rebuilding would fetch such an input early, to stand beside the output.
            if type(packed) is PassedOn and packed.has_left(given.device):
                self.outputs.pop(recomputed.storage()).drop_output(True)
            return packed
        is_leaf = given.is_leaf
        tensor = given if is_leaf or type(given) is Tensor else unwrapped(given)
        if self.outputs and not is_leaf and type(tensor) is Tensor and _torch.has_storage(tensor):
            recomputed = self.outputs.get(tensor.untyped_storage())
            if recomputed is not None and recomputed.is_root and self.outer is not None:
                return recomputed.pass_root_on(tensor)
            if recomputed is not None and (input := recomputed.input()):
                is_output = tensor is recomputed.output() and self.outer is None
                if (
                    version_of(tensor) == recomputed.version
                    if is_output
                    else recomputed.covers(tensor)
                ):
                    return SavedOutput(given, tensor, recomputed, input)
        if self.outer is not None:
            return PassedOn(tensor, self.outer)
        # As autograd does, it holds a node's input itself, and so follows a later `.data = other`.
        # A node that held its own output would never be freed.
        node = given.grad_fn
        is_ours = type(node).__name__ == "BatchNormBackward" and hasattr(node, "state")
        if node is None or is_ours:  # which saves no output
            return given, version_of(tensor)
        if _torch.is_newest(node):
            return tensor.detach(), version_of(tensor)
        if not isinstance(node, BackwardCFunction):
            return given, version_of(tensor)
        # An autograd function may make further nodes in its forward, and so not be the newest.
        return Doubtful(given, tensor)

    def offer(
        self,
        x: Tensor,
        residual: Tensor | None,
        output: Tensor,
        state: State,
        passes_hooks: bool = False,
    ) -> None:
        """Registers an output that can be rebuilt from `x` and the residual. With `passes_hooks`,
        the next tensor that this hook sees is `x`, as the layer's own node saves it."""
        card = output.get_device()
        can_watch = card < 0 or writes.can_watch_beside(state.statistics)
        if card >= 0 and card not in self.searches:
            with torch.cuda.device(card):  # where the probe may allocate
                if reason := writes.obstacle_on_gpu(can_watch):
                    return notices.warn(reason, "recompute() does nothing on a GPU")
            self.searches |= {card: writes.searches_on(card)} if can_watch else {}
        if not can_watch:
            return
        storage = output.untyped_storage()
        recomputed = self.outputs[storage] = RecomputedTensor(state, x, output, storage, self.outer)
        if streams := state.launcher.stream:
            recomputed.first_stream, recomputed.searches = streams(), self.searches.get(card)
        if residual is not None:
            has_storage = self.outputs and _torch.has_storage(residual)
            recomputed.take_residual(
                residual, self.outputs.get(residual.untyped_storage()) if has_storage else None
            )
        self.young.append(storage)
        self.newest = recomputed if passes_hooks else None


# Where a compiled model falls back to Python, the compiler would try to trace these.
_torch.never_compile(
    recompute,
    _Recomputing.__enter__,
    _WhileCompiling.__enter__,
    _WhileCompiling.__exit__,
    Packer.leave,
    Packer.pack,
    Doubtful.unpack,
    PassedOn.unpack,
    SavedOutput.unpack,
)


def active_packer() -> Packer | None:
    """The packer of the innermost hooks. None if those are not ours, as under a checkpoint."""
    hooks = _torch.top_hooks(False)
    return hooks[0] if hooks and hooks[1] is unpack else None


def users_hooks() -> Hooks | None:
    """The saved-tensor hooks that are active, apart from ours."""
    packer = active_packer()
    return packer.outer if packer else _torch.top_hooks(False)
