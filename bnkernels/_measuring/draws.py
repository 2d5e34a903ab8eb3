"""Makes dropout draw the same for two models whose tensors have different layouts.

torch fills a tensor with random numbers in the order of its memory. So after a channels-last
instance norm, whose output stock makes contiguous, the same seed drops other elements.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The operators that fill a tensor like their first argument. Others, such as attention's, have
# rules of their own for strides.
_FILLS = {"bernoulli", "native_dropout", "normal", "uniform"}
_FILLS |= {"rand_like", "randint_like", "randn_like"}


class InLogicalOrder(TorchDispatchMode):
    """Each of those draws as it would for a contiguous tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: list[bool] = []  # whether each tensor was contiguous

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name.rstrip("_") not in _FILLS or not isinstance(like := args[0], Tensor):
            return func(*args, **kwargs)
        self.layouts.append(like.layout is not torch.strided or like.is_contiguous())
        if self.layouts[-1]:
            return func(*args, **kwargs)
        drawn = func(like.contiguous(), *args[1:], **kwargs)
        if name.endswith("_"):
            return like.copy_(drawn)
        each = drawn if isinstance(drawn, tuple) else (drawn,)
        results = tuple(torch.empty_like(like, dtype=t.dtype).copy_(t) for t in each)
        return results if isinstance(drawn, tuple) else results[0]
