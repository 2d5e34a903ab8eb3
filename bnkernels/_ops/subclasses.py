"""Tensor subclasses that only carry metadata. The kernels get plain aliases of them, and the
subclass then wraps the result as it would wrap that of one of torch's functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from .._integrations import monai, torchvision

F = TypeVar("F", bound=Callable[..., Any])
PLAIN_TYPES = frozenset({Tensor, nn.Parameter, type(None)})


def carries_only_metadata(value: Any) -> bool:
    """Whether it is of a subclass that changes the values of no operation."""
    cls: Any = type(value)
    if cls in PLAIN_TYPES or is_dynamo_compiling() or not isinstance(value, Tensor):
        return False
    owner = next(base for base in cls.__mro__ if "__torch_function__" in vars(base))
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and (
        owner in PLAIN_TYPES or monai.is_meta_tensor(owner) or torchvision.is_tv_tensor(owner)
    )


def why_handed_over(tensor: Tensor) -> str:
    cls: Any = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        way = "unwrapping it, as DTensor's to_local() does,"
    else:
        way = "x.as_subclass(torch.Tensor)"
    where = "under torch.compile" if is_dynamo_compiling() else "with operations of its own"
    return f"{cls.__name__} is a subclass of Tensor, {where}; {way} gives a plain tensor"


def unwrapped(value: Any) -> Any:
    return Tensor.as_subclass(value, Tensor) if carries_only_metadata(value) else value


def wrapped(*operands: Any, result: Tensor) -> Tensor:
    """The result, with the type and the metadata that a function of these operands would have."""
    if has_torch_function(operands):
        return handle_torch_function(wrapped, operands, *operands, result=result)
    return result


def unwrapping(function: F) -> F:
    """For a function that returns a tuple of tensors or None."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        operands = [v for v in (*arguments, *keywords.values()) if carries_only_metadata(v)]
        if not operands:
            return function(*arguments, **keywords)
        results = function(
            *map(unwrapped, arguments), **{name: unwrapped(v) for name, v in keywords.items()}
        )
        return tuple(r if r is None else wrapped(*operands, result=r) for r in results)

    return wrapper  # type: ignore[return-value]
