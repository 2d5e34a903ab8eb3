"""The pack hook of a `recompute()` block, which also has the watches of the block's outputs."""

import collections
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from ..._call import State
from ..._fallback import notices
from ..._runtime import native
from ..subclasses import unwrapped
from . import writes
from .output import SavedOutput
from .saved import Doubtful, Hooks, PassedOn, Versioned, hooks, unpack
from .watch import Watch

FEW, TURNS = 10, 2  # outputs that one call looks at, and how many of them are not the newest


class Packer(_torch.PassedOverHook):
    """It serves one block, and those inside it. Autograd calls only the innermost hooks, so this
    calls the `outer` ones, which were active before it."""

    def __init__(self, outer: Hooks | None) -> None:
        self.outer = outer
        self.watches: dict[int, Watch] = {}  # by the address of a storage, which views share
        # The same addresses, in the order in which `free_unused` looks at them.
        self.young: list[int] = []
        self.old = collections.deque[int]()
        self.totals = [0]  # see `Output.totals`
        self.newest: Any = None  # the Watch whose input is about to be packed
        # For each card whose last output could be watched: cuDNN's searches before its first.
        self.searches: dict[int, int | None] = {}

    def offer(
        self,
        x: Tensor,
        residual: Tensor | None,
        output: Tensor,
        state: State,
        passes_hooks: bool = False,
    ) -> None:
        """Takes an output that can be rebuilt from `x` and the residual. With `passes_hooks`, the
        next tensor that this hook sees is `x`, as the layer's own node saves it."""
        card = output.get_device()
        if card >= 0 and card not in self.searches and not self._can_watch_on(card, state):
            return
        watch = Watch(state, x, output, self.outer, self.searches.get(card))
        if not writes.is_untouched(output):  # a pool of the user's has been entered
            self.searches.pop(card, None)
            return watch.end(True)
        if residual is not None:
            address = _torch.has_storage(residual) and _torch.storage_address(residual)
            watch.take_residual(residual, self.watches.get(address))
        watch.output.totals, watch.output.place = self.totals, len(self.totals)
        self.totals.append(self.totals[-1] + output.nbytes)
        self.watches[watch.address] = watch
        self.young.append(watch.address)
        self.newest = watch if passes_hooks else None

    def _can_watch_on(self, card: int, state: State) -> bool:
        can_watch = writes.can_watch_beside(state.statistics)
        with torch.cuda.device(card):  # where the probe may allocate
            if reason := writes.obstacle_on_gpu(can_watch):
                notices.warn(reason, "recompute() does nothing on a GPU")
                return False
        if can_watch:
            self.searches[card] = writes.searches_on(card)
        return can_watch

    # Native code deals with a tensor that is plainly no output, and calls `pack` for the rest.
    __call__ = native.as_method(hooks.pack)

    def pack(self, given: Tensor) -> Versioned | Doubtful | PassedOn | SavedOutput:
        if self.newest is not None and given is self.newest.x():
            watch, self.newest = self.newest, None
            packed = watch.pack_input(given)
            # Rebuilding would fetch such an input early, to stand beside the output.
            if type(packed) is PassedOn and packed.has_left(given.device):
                self.watches.pop(watch.address).end(True)
            return packed
        is_leaf = given.is_leaf
        tensor = given if is_leaf or type(given) is Tensor else unwrapped(given)
        if not is_leaf and type(tensor) is Tensor and _torch.has_storage(tensor):
            watch = self.watches.get(_torch.storage_address(tensor))
            if watch and (packed := watch.pack_output(given, tensor)):
                return packed
        return hooks.keep(given, tensor) if self.outer is None else PassedOn(tensor, self.outer)

    def free_unused(self) -> None:
        """Ends the watch of each output that no other tensor uses any more, so that nothing can
        write to it. A layer calls this before its kernel. To stay quick, it looks only at the
        newest few outputs, and at a few of the older ones in turn."""
        young, self.young = self.young, []
        for address in young:
            if (watch := self.watches.get(address)) and watch.must_go_on():
                self.young.append(address)
            elif watch := self.watches.pop(address, None):
                watch.end(False)
        # Only the newest stay in `young`. The rest join the queue `old`, whose first few return to
        # `young` for the next call to look at.
        if len(self.young) > FEW or self.old:
            self.old += self.young[: -FEW + TURNS]
            self.young[: -FEW + TURNS] = [
                self.old.popleft() for _ in range(min(TURNS, len(self.old)))
            ]

    def leave(self) -> None:
        """Called when a block has ended and its hooks are off. The outermost ends every watch."""
        if active_packer() is self:
            return self.free_unused()
        self.young, self.old = [], collections.deque()
        for address in [*self.watches]:  # each source before its successors
            watch = self.watches.pop(address)
            watch.end(watch.is_reachable())


# Where a compiled model falls back to Python, the compiler would try to trace these.
_torch.never_compile(
    Packer.leave, Packer.pack, Doubtful.unpack, PassedOn.unpack, SavedOutput.unpack
)


def active_packer() -> Packer | None:
    """The packer of the innermost hooks. None if those are not ours, as under a checkpoint."""
    innermost = _torch.top_hooks(False)
    return innermost[0] if innermost and innermost[1] is unpack else None


def users_hooks() -> Hooks | None:
    """The saved-tensor hooks that are active, apart from ours."""
    packer = active_packer()
    return packer.outer if packer else _torch.top_hooks(False)
