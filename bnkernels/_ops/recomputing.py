"""`recompute()`: saved-tensor hooks that swap our layers' outputs for recipes."""

import contextlib
import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.graph import saved_tensors_hooks

from .._arguments import Norm, real_dtype
from .._runtime import launch, native
from .saved import Hooks, Kept, Rebuilt, Recipe, is_plain

eval_frame = torch._C._dynamo.eval_frame


def recompute() -> AbstractContextManager[None]:
    """Around a forward, saves memory: no operation keeps the output of one of our layers for its
    backward, which rebuilds it from the layer's input instead. Gradients are the same to the bit.

    It applies to this thread, and does nothing under `torch.compile`. The backward may run inside
    the block or after it.
    """
    return contextlib.nullcontext() if _is_recorded() else _Recomputing()


def _is_recorded() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


class _Recomputing(contextlib.ContextDecorator):
    """It has no state of its own, so any thread may enter it, any number of times."""

    def __enter__(self) -> None:
        if not _is_recorded():
            packer = active_packer() or Packer(_top_saved_tensors_default_hooks(False))
            saved_tensors_hooks(packer, _unpack).__enter__()
            packer.blocks += 1

    def __exit__(self, *_: object) -> None:
        if not _is_recorded() and (packer := active_packer()):
            saved_tensors_hooks(packer, _unpack).__exit__()
            packer.blocks -= 1
            packer.let_go(of_all=not packer.blocks)


def _unpack(saved: Kept | Rebuilt) -> Tensor:
    return saved.unpack()


class Packer:
    """The pack hook of one block, and of those inside it. Autograd calls only the innermost hooks,
    so this calls those that were active before it."""

    def __init__(self, outer: Hooks | None) -> None:
        self.outer, self.blocks = outer, 0
        # By the output's storage, which its views share, for as long as anything else has that.
        self.recipes: dict[UntypedStorage, Recipe] = {}
        # By their input's id, from a layer's forward until autograd saves that input.
        self.unfinished: dict[int, tuple[Tensor, Recipe]] = {}

    def let_go(self, of_all: bool = False) -> None:
        """Of the outputs that nothing can write to any more."""
        for storage, recipe in list(self.recipes.items()):
            if (of_all or not recipe.can_be_reached()) and self.recipes.pop(storage, 0):
                recipe.let_go()
        self.unfinished.clear()

    def __call__(self, tensor: Tensor) -> Kept | Rebuilt:
        unfinished = self.unfinished.pop(id(tensor), None)
        if found := self._recipe_for(tensor):
            return Rebuilt(tensor, *found)
        kept = Kept(tensor, self.outer)
        if unfinished:
            unfinished[1].input = weakref.ref(kept)
        return kept

    def _recipe_for(self, tensor: Tensor) -> tuple[Recipe, Kept] | None:
        recipe = self.recipes.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if recipe is None or not recipe.covers(tensor):
            return None
        input = recipe.input()
        return None if input is None else (recipe, input)

    def line_for(self, x: Tensor, residual: Tensor | None, saves_x: bool) -> Tensor | None:
        """Before each of our forwards: a line to fill, if a recipe would save memory."""
        self.let_go()
        if not saves_x or residual is not None or x.ndim < 2 or not x.is_floating_point():
            return None
        if x.nbytes <= 3 * x.shape[1] * real_dtype(x.dtype).itemsize:
            return None
        # An input that must itself be rebuilt would start a chain of any length.
        return None if self._recipe_for(x) else launch.new_line(x)

    def offer(
        self, x: Tensor, norm: Norm, line: Tensor, channels_last: bool, output: Tensor
    ) -> None:
        backend: Any = native.backends[x.device]
        recipe = Recipe(backend, norm, line, channels_last, x, output, self.outer)
        self.recipes[output.untyped_storage()], self.unfinished[id(x)] = recipe, (x, recipe)


# Where a compiled model falls back to Python, the compiler would try to trace these two.
_NEVER = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
eval_frame.set_code_exec_strategy(Packer.__call__.__code__, _NEVER)
eval_frame.set_code_exec_strategy(_unpack.__code__, _NEVER)


def active_packer() -> Packer | None:
    """None too under further hooks inside the block, such as a checkpoint's."""
    hooks = _top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks and type(hooks[0]) is Packer else None


def users_hooks() -> Hooks | None:
    """Those that get every tensor which is kept."""
    hooks = _top_saved_tensors_default_hooks(False)
    return hooks[0].outer if hooks and type(hooks[0]) is Packer else hooks
