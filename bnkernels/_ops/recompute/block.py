"""The block that `recompute()` opens, in eager code and in code that torch.compile traces."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx import traceback

from ... import _torch
from ..._fallback import notices
from ..._runtime import native
from ..route import is_exporting
from . import writes
from .packer import Packer, active_packer
from .saved import all_hooks, follows_storages, hooks, tells_outputs, unpack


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
    reason = _torch.lacks.get(_torch.RECOMPUTE) or writes.sees_writes.failure
    if reason := reason or follows_storages.failure or tells_outputs.failure:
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
        depth = len(all_hooks())
        try:
            _torch.push_hooks(active_packer() or Packer(_torch.top_hooks(False)), unpack)
        except BaseException:  # such as a Ctrl-C, after which nothing calls `__exit__`
            if len(all_hooks()) > depth:
                _torch.pop_hooks()
            raise

    # A Ctrl-C could stop a Python function before its first line, and so leave the hooks on.
    __exit__ = staticmethod(functools.partial(hooks.leave, unpack))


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


# Where a compiled model falls back to Python, the compiler would try to trace these.
_torch.never_compile(
    recompute, _Recomputing.__enter__, _WhileCompiling.__enter__, _WhileCompiling.__exit__
)
