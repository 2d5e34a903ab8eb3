"""Moves the running statistics once, although a checkpoint runs its forward twice.

The first run notes what each buffer held before it moved. The second run, called the repeat, leaves
a buffer alone unless it holds those values again. That happens if the user's code stops or undoes
the first run's update, as people do for stock batch norm. The repeat then makes the one update.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .. import _torch
from .._call import BUFFERS, Call
from .._fallback import notices
from .._probes import PLAIN, probe
from .recompute.saved import all_hooks, is_plain

# Each run of a checkpoint has saved-tensor hooks, or is in an autograd function or a backward.
# Where it is in neither, these functions give these answers.
OUTSIDE_ANY = (_torch.is_forward_grad_enabled, True), (_torch.backward_number, -1)


def _keys(buffer: Tensor) -> list[Any]:
    """A layer passes the same tensor in each run, and a function may get new views of it."""
    return [id(buffer), *([(buffer.data_ptr(), buffer.shape)] if is_plain(buffer) else [])]


def _may_be_in_a_checkpoint() -> bool:
    return _torch.top_hooks(False) is not None or any(ask() != usual for ask, usual in OUTSIDE_ANY)


def runs() -> list[tuple[Any, bool]]:
    return [*_torch.checkpoints_among(all_hooks()), *_torch.reentrant_checkpoints()]


def moving_once(compute: Callable[[Call], Tensor], call: Call) -> Tensor:
    if not (_torch.KERNELS in _torch.lacks or _may_be_in_a_checkpoint()):
        return compute(call)
    if not finds_checkpoints.failure:
        return _by_notes(compute, call)
    notices.warn(finds_checkpoints.failure, "no call during a backward moves running statistics")
    if _torch.backward_number() < 0:
        return compute(call)
    with _torch.past_modes():
        copies = {name: t.clone() for name in BUFFERS if (t := getattr(call, name)) is not None}
    return compute(call._replace(**copies))


@probe("checkpoints")
def finds_checkpoints() -> bool:
    """A counter moves once under each nesting of two, and once more in a hook of the backward."""
    counter, signs = torch.zeros((), **PLAIN), []

    def count(x: Tensor) -> Tensor:
        signs.append(_torch.KERNELS in _torch.lacks or _may_be_in_a_checkpoint())
        _by_notes(lambda call: call.running_mean.add_(1), Call(running_mean=counter))  # type: ignore[union-attr]
        return x.sin()

    def nested(x: Tensor, reentrant: bool) -> Tensor:
        with saved_tensors_hooks(Tensor.detach, Tensor.detach):
            y = checkpoint(count, x, use_reentrant=reentrant, preserve_rng_state=False)
        if y.requires_grad:
            y.register_hook(count)
        return y.sin()

    for outer, inner in itertools.product((False, True), repeat=2):
        x = torch.ones((), **PLAIN, requires_grad=True)
        checkpoint(nested, x, inner, use_reentrant=outer, preserve_rng_state=False).backward()
    return counter.item() == 4 * 2 and all(signs)


def _by_notes(compute: Callable[[Call], Tensor], call: Call) -> Tensor:
    """A repeat moves copies of the buffers, so that a selective checkpoint sees the same operations
    in both runs. What to keep of them is decided on their device, and the host does not wait."""
    # Each checkpoint's notes. Under each of a buffer's keys they hold it, and its earlier values.
    of_first_runs: list[dict[Any, Any]] = []
    of_repeats: list[dict[Any, Any]] = []
    for owner, is_repeat in runs():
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
