"""Counts the bytes that kernels read and write, apart from convolutions and matrix products.

A kernel counts each of its tensors once. But a norm that sums and then writes has two passes, and
its inputs count twice: ours, cuDNN's and torch's alike. No cache is allowed for.
"""

import contextlib
import dataclasses
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import operators

PRODUCTS = re.compile("conv(olution|_depthwise)|mm$|attention")
# For these operators, the place of an argument whose values they do not read.
UNREAD = dict(copy_=0, fill_=0, zero_=0, max_pool2d_with_indices_backward=1, avg_pool2d_backward=1)


@dataclasses.dataclass
class Traffic:
    moved: int = 0
    normalised: int = 0  # the bytes of the outputs that our forward kernels wrote


_counts: list[Traffic] = []


def add(moved: int, normalised: int = 0) -> None:
    for count in _counts:
        count.moved += moved
        count.normalised += normalised


def bytes_in(values: Any) -> int:
    """An axis that is expanded counts once."""
    return sum(
        math.prod(size for size, step in zip(t.shape, t.stride()) if step) * t.itemsize
        for t in tree_leaves(values)
        if isinstance(t, Tensor) and t.is_cuda
    )


class _Counted(operators.Operator):
    def __call__(self, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        # What a convolution calls in turn does count, such as the sum for its bias.
        if operators.thread.is_in_host_code or PRODUCTS.search(self.name):
            return self.host_code(keys, arguments, keywords)
        with operators.in_host_code():
            result = self.host_code(keys, arguments, keywords)
        read = [value for i, value in enumerate(arguments) if i != UNREAD.get(self.name)]
        add(bytes_in(read) * (2 if "_norm" in self.name else 1) + bytes_in(result))
        return result


def _of_ours(
    backward: bool, _: Any, __: Any, writes: bool, ___: Any, size: int, moved: int
) -> None:
    add(moved, size * (writes and not backward))


@contextlib.contextmanager
def counting() -> Iterator[Traffic]:
    """On the current card, under --no-values."""
    from bnkernels._runtime.native import launcher_for  # which may not be imported at the start

    launcher = launcher_for(torch.device("cuda", torch.cuda.current_device()))
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        for name, overload in operators.ON_THE_CARD:
            if not f"{name}.".startswith((*operators.AS_THEY_ARE, *operators.READ_BACK)):
                own = _Counted(name, overload)
                library.impl(own.operator, own, "CUDA", with_keyset=True, allow_override=True)
        launcher.observer = _of_ours
        _counts.append(count := Traffic())
        try:
            yield count
        finally:
            launcher.observer = None
            _counts.pop()
