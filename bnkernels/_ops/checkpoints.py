"""A checkpoint runs its forward twice, and the running statistics must move once.

The first run notes what each buffer held before it moved. The repeat then leaves that buffer alone,
unless it holds those values again. So a layer still moves once under code that stops or undoes its
first run's update, as people write for stock batch norm.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._call import BUFFERS, Call
from .recomputing import users_hooks
from .saved import is_plain


def _keys(buffer: Tensor) -> list[Any]:
    """A layer passes the same tensor in each run, and a function may get new views of it."""
    return [id(buffer), *([(buffer.data_ptr(), buffer.shape)] if is_plain(buffer) else [])]


def moving_once(compute: Callable[[Call], Tensor], call: Call) -> Tensor:
    """A repeat moves copies of the buffers, so that a selective checkpoint sees the same operations
    in both runs. What to keep of them is decided on their device, and the host does not wait."""
    # Each checkpoint's notes. Under each of a buffer's keys they hold it, and its earlier values.
    of_first_runs: list[dict[Any, Any]] = []
    of_repeats: list[dict[Any, Any]] = []
    for owner, is_repeat in _torch.checkpoint_runs((users_hooks() or [None])[0]):
        notes = vars(owner).setdefault("_bnkernels_notes", {})
        (of_repeats if is_repeat else of_first_runs).append(notes)
    if not (of_first_runs or of_repeats):
        return compute(call)
    copied = []
    with _torch.past_modes():
        for name in BUFFERS:
            if (buffer := getattr(call, name)) is None:
                continue
            keys, copy = _keys(buffer), buffer.detach().clone()
            note = next((notes[key] for notes in of_repeats for key in keys if key in notes), None)
            if note:
                call = call._replace(**{name: copy})
                copied.append((buffer, copy, note[1]))
            for notes, key in ((notes, key) for notes in of_first_runs for key in keys):
                notes.setdefault(key, note or (buffer, copy))
    try:
        return compute(call)
    finally:  # a repeat ends with an exception, as soon as it has all that it needs
        if copied:
            with _torch.past_modes(), _torch.past_transforms(), torch.inference_mode():
                for tensors in copied:
                    _move_if_unmoved(*map(_torch.memory_of, tensors))


def _move_if_unmoved(buffer: Tensor, moved: Tensor, earlier: Tensor) -> None:
    is_unmoved = buffer == earlier.to(buffer.device)
    torch.where(is_unmoved, moved, buffer, out=buffer)
    earlier.copy_(torch.where(is_unmoved, moved, earlier.to(buffer.device)))  # for a second call
