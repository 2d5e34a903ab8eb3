"""A checkpoint runs its forward twice, and the running statistics must move once.

The first run notes what each buffer held before it moved. The repeat then leaves that buffer alone,
unless it holds those values again. So a layer still moves once under code that stops or undoes its
first run's update, as people write for stock batch norm.
"""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _current_graph_task_id, _is_fwd_grad_enabled
from torch.utils import checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from .._arguments import Norm
from .._fallback.handoff import memory_of
from .recomputing import users_hooks
from .saved import is_plain


class Run(NamedTuple):
    """Of one checkpoint's forward."""

    owner: Any  # torch's object for that checkpoint, which is the same in each of its runs
    is_repeat: bool

    @property
    def notes(self) -> dict[Any, tuple[Tensor, Tensor]]:
        """Under each of a buffer's `_keys`: the buffer, and its earlier values."""
        return vars(self.owner).setdefault("_bnkernels_notes", {})


def runs() -> list[Run]:
    """Those that this call is a part of, the innermost first. torch keeps no record of them, so
    the stack is searched. Merely being in a backward would not do: a hook may call a layer too."""
    hooks = users_hooks()
    # A run is under its checkpoint's hooks, in a backward, or in an autograd function's forward.
    if not hooks and _current_graph_task_id() < 0 and _is_fwd_grad_enabled():
        return []
    found = []
    if hooks and getattr(hooks[0], "__globals__", None) is vars(checkpoint):
        # The composable checkpoint of torch.distributed is not on the stack in its first run.
        cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__ or ()))
        found += [Run(cells["frame"].cell_contents, False)] if "frame" in cells else []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_globals is vars(checkpoint):
            found += _run_in(frame)
        frame = frame.f_back
    return found


def _run_in(frame: FrameType) -> Iterator[Run]:
    match frame.f_code.co_name, frame.f_locals:
        case ("forward" | "backward") as name, {"ctx": node}:  # the reentrant kind
            yield Run(node, name == "backward")
        case "unpack_hook", {"frame": owner}:
            yield Run(owner, True)
        case "checkpoint", {"gen": steps} if "new_frame" in steps.gi_frame.f_locals:
            yield Run(steps.gi_frame.f_locals["new_frame"], False)


def _keys(buffer: Tensor) -> list[Any]:
    """A layer passes the same tensor in each run, and a function may get new views of it."""
    return [id(buffer), *([(buffer.data_ptr(), buffer.shape)] if is_plain(buffer) else [])]


def moving_once(normalise: Callable[[Norm], Tensor], norm: Norm, around: list[Run]) -> Tensor:
    """A repeat moves copies of the buffers, so that a selective checkpoint sees the same operations
    in both runs. What to keep of them is decided on their device, and the host does not wait."""
    copied = []
    with _disable_current_modes():
        for name in ("running_mean", "running_var", "batches"):
            if (buffer := getattr(norm, name)) is None:
                continue
            keys, copy = _keys(buffer), buffer.detach().clone()
            notes = (run.notes.get(key) for run in around if run.is_repeat for key in keys)
            if note := next(filter(None, notes), None):
                norm = norm._replace(**{name: copy})
                copied.append((buffer, copy, note[1]))
            for run, key in ((run, key) for run in around if not run.is_repeat for key in keys):
                run.notes.setdefault(key, note or (buffer, copy))
    try:
        return normalise(norm)
    finally:  # a repeat ends with an exception, as soon as it has all that it needs
        if copied:
            with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode():
                for tensors in copied:
                    _move_if_unmoved(*map(memory_of, tensors))


def _move_if_unmoved(buffer: Tensor, moved: Tensor, earlier: Tensor) -> None:
    is_unmoved = buffer == earlier.to(buffer.device)
    torch.where(is_unmoved, moved, buffer, out=buffer)
    earlier.copy_(torch.where(is_unmoved, moved, earlier.to(buffer.device)))  # for a second call
