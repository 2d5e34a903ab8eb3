"""Detects every write to a tensor's memory, without waiting for its device.

A version counter misses writes through `.data`, NumPy, DLPack and collectives. But all of those ask
the storage for a writable pointer, and such a request ends torch's copy-on-write state. So `watch`
puts the storage in that state and drops the lazy copy at once. With no second owner, no memory
moves when the state ends.
"""

import contextlib
from types import MethodType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ... import _torch
from ..._probes import PLAIN, probe
from ..._runtime import native

# Whether nothing has had the chance to write since `watch`. A few readers count as writers.
is_untouched = _torch.is_copy_on_write


def watch(tensor: Tensor, storage: UntypedStorage) -> None:
    vars(storage)["resize_"] = MethodType(_resize, storage)
    _clone_lazily(tensor)


def _clone_lazily(tensor: Tensor) -> None:
    if _torch.dispatch_modes():  # a mode must not hold on to the copy, or record it
        with _torch.past_modes():
            _torch.lazy_clone(tensor)
    else:
        _torch.lazy_clone(tensor)


def unseen_by_modes() -> Any:
    return _torch.past_modes() if _torch.dispatch_modes() else contextlib.nullcontext()


def can_watch_beside(small: Tensor) -> bool:
    """From torch 2.16, a GPU's tensor in a pool of the user's is really copied. So this tries a
    small one that was allocated with it."""
    _clone_lazily(small)
    return is_untouched(small) and bool(small.untyped_storage().data_ptr())  # which ends the state


def stop_watching(tensor: Tensor, storage: Any) -> None:
    del vars(storage)["resize_"]
    if is_untouched(tensor):
        storage.data_ptr()


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    """From torch 2.13, a storage that is resized in that state fails at its next use."""
    storage.data_ptr()
    return UntypedStorage.resize_(storage, size)


@probe("copy-on-write")
def sees_writes() -> bool:
    """A read leaves the state as it is, each kind of write ends it, and no memory moves."""
    tensor = torch.zeros(2, **PLAIN)
    address, storage, seen = tensor.data_ptr(), tensor.untyped_storage(), []
    for write in (
        lambda: tensor.data.add_(1),
        lambda: storage.copy_(UntypedStorage(8)),
        lambda: torch.from_dlpack(tensor),
        tensor.numpy,
        tensor.data_ptr,
    ):
        watch(tensor, storage)
        tensor.sum()
        before = is_untouched(tensor)
        write()
        seen.append(before and not is_untouched(tensor))
        stop_watching(tensor, storage)
    return all(seen) and tensor.data_ptr() == address


@probe("record_stream", on_gpu=True)
def allocator_records_streams() -> bool:
    """It first mends the GPU's allocator, which would ignore `record_stream` in that state."""
    addresses = _torch.gpu_allocator()
    if not (all(addresses) and native.mend_record_stream(*addresses)):
        return False
    with _torch.past_modes():
        tensor, before = torch.empty(1, device="cuda"), native.records_mended()
        _torch.lazy_clone(tensor)
        tensor.record_stream(torch.cuda.current_stream())
    return native.records_mended() > before


def obstacle_on_gpu(can_watch: bool) -> str:
    """Or nothing. The probe waits for a call in which a tensor can be watched."""
    needs_torchs = torch.backends.cudnn.benchmark or not can_watch
    if needs_torchs and torch.cuda.get_allocator_backend() == "pluggable":
        return "a pluggable allocator does not show us which outputs are written to"
    return allocator_records_streams.failure if can_watch else ""


def searches_on(card: int) -> int | None:
    """A number that grows when cuDNN searches for a convolution's fastest algorithm, which asks to
    write to an input that it only reads. Each search ends by emptying the allocator's cache."""
    if not torch.backends.cudnn.benchmark or torch.cuda.is_current_stream_capturing():
        return None
    return torch.cuda.memory_stats_as_nested_dict(card)["num_sync_all_streams"]
