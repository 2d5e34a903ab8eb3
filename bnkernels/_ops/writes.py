"""Sees every write to a tensor's memory, with no wait for its device.

A version counter misses writes through `.data`, NumPy, DLPack and collectives. But all of them ask
the storage for a writable pointer, and that ends a storage's copy-on-write state. So a storage is
put in that state with no copy beside it. No memory moves when it ends.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _torch

# Whether nothing has had the chance to write since `watch`. A few readers count as writers.
is_untouched = _torch.is_copy_on_write


def watch(tensor: Tensor, storage: UntypedStorage) -> None:
    if not tensor.is_cpu:
        _keep_record_stream_working()
    vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
    if _torch.dispatch_modes():  # a mode must not hold on to the copy, or record it
        with _torch.past_modes():
            _torch.lazy_clone(tensor)
    else:
        _torch.lazy_clone(tensor)


def stop_watching(tensor: Tensor, storage: Any) -> None:
    del vars(storage)["resize_"]
    if is_untouched(tensor):
        storage.data_ptr()


def _resize(reference: Any, size: int) -> UntypedStorage:
    """From torch 2.13, a storage that is resized in that state fails at its next use."""
    storage = reference()
    storage.data_ptr()
    return UntypedStorage.resize_(storage, size)


@functools.cache
def _keep_record_stream_working() -> torch.library.Library:
    """A GPU's allocator ignores `record_stream` for a storage in that state, and would hand its
    memory out while another stream still reads it. So that call first ends the state."""
    key, library = torch.DispatchKey.BackendSelect, torch.library.Library("aten", "IMPL")

    def record_stream(keys: Any, tensor: Tensor, stream: torch.Stream) -> None:
        if is_untouched(tensor):
            tensor.data_ptr()
        torch.ops.aten.record_stream.default.redispatch(keys.remove(key), tensor, stream)

    library.impl("record_stream", record_stream, key.name, with_keyset=True)
    return library  # the registration lasts as long as the cache holds this
