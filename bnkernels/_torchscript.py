"""Everything that exists only for TorchScript: `torch.jit.script` and `torch.jit.trace`.

torch 2.16 has removed both, so this file can go once no older torch is supported.

TorchScript compiles a method from its source, and could not compile ours. It looks for that source
behind `__wrapped__`. So `scripted_as` points it at one of the plain twins below, which use stock
operations, while Python goes on running the real method. Tools such as accelerate also look behind
`__wrapped__`, and make what they find a module's `forward`. So a twin that Python calls goes back
to the real method.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def scripted_as(twin: Any) -> Callable[[F], F]:
    def decorate(function: Any) -> Any:
        function.__wrapped__ = twin
        function.__globals__.setdefault("torch", torch)  # it looks up the twin's names there
        return function

    return decorate


def forward_of_class(module: Any, input: Tensor, residual: Any = None, mask: Any = None) -> Any:
    """For a method that a wrapper has kept. The module may have a stock class by now."""
    others = () if residual is None and mask is None else (residual, mask)
    return type(module).forward(module, input, *others)


def layer(
    self: Any, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, input, residual, mask)
    return self._by_stock(input, residual, mask)


def norm_drop_act(self: Any, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self.act(self.drop(self._normalise_by_stock(x, None)))


def original(self: Any, x: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self._stock_forward(x)


def tapped_sequence(self: Any, x: Tensor) -> dict[str, Tensor]:
    if not torch.jit.is_scripting():
        return forward_of_class(self, x)
    return self._stock_forward(x)


def sequence(self: Any, input: Tensor) -> Tensor:
    if not torch.jit.is_scripting():
        return forward_of_class(self, input)
    for module in self:
        input = module(input)
    return input


for _twin in (layer, norm_drop_act, original, tapped_sequence, sequence):
    _twin.__name__ = "forward"  # a method is pickled by its name


def no_hook(self: Any, input: tuple[Tensor]) -> None:
    pass


def renamed(method: Any, name: str = "_stock_forward") -> Any:
    """A copy of the method. TorchScript tells a module's methods apart by their own names."""
    return FunctionType(method.__code__, method.__globals__, name, None, method.__closure__)


def is_tracing() -> bool:
    """Whether `torch.jit.trace` is recording. It would record each comparison of sizes too."""
    return torch.jit.is_tracing()


def compiled_name(module: Any) -> str:
    """The name of a compiled module's original class. It is empty for any other module."""
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else ""


def is_reading_defaults() -> bool:
    """From within a property of a signature: whether it is TorchScript that reads it."""
    return sys._getframe(2).f_code.co_name == "get_default_args"


def has_another_dtype(mask: Tensor) -> str:
    """TorchScript would print a dtype as a number."""
    return "is not bool" if torch.jit.is_scripting() else f"has dtype {mask.dtype}"


def assign(running: Tensor, values: Tensor) -> None:
    """`running.copy_(values)`, in a form that `torch.jit.freeze` can take.

    If any branch writes to a buffer, freezing folds nothing, and crashes on an error. But it
    exempts batch norm. So the values go in as the mean of two copies of them, which is exact.
    """
    if torch.jit.is_scripting():
        twice = values.to(running.dtype).expand(2, -1).contiguous()
        y = torch.batch_norm(twice, None, None, running, running.clone(), True, 1.0, 1.0, False)
        if y.storage_offset() != 0:  # never, but a call whose result is unused would be removed
            raise RuntimeError("batch_norm returned a view")
    else:
        running.copy_(values)


class PassesForAFunction:
    """A base for an object that replaces a `forward`, and has the original as `__wrapped__`.
    TorchScript then compiles the original."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """TorchScript asks `inspect.getfile` for the source, and that takes only functions. Every
        other caller gets the true class, without which torch.compile would misread the object."""
        asker = sys._getframe(1).f_back
        return FunctionType if asker and asker.f_code.co_name == "getfile" else type(self)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
