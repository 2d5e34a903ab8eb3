"""Makes a layer's `forward` show stock's one parameter, although it takes three.

Some containers pass a layer further arguments if its `forward` has parameters for them, such as a
graph's adjacency matrix. A converted layer would add that to its output.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from .._torchscript import is_reading_defaults

F = TypeVar("F", bound=Callable[..., Any])
_HIDDEN = [
    inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    for name in ("residual", "mask")
]


class _Signature(inspect.Signature):
    """torch.export binds a call's arguments to it, and TorchScript reads its defaults."""

    def _whole(self) -> inspect.Signature:
        return inspect.Signature([*super().parameters.values(), *_HIDDEN])

    @property
    def parameters(self) -> Any:
        return self._whole().parameters if is_reading_defaults() else super().parameters

    def bind(self, /, *arguments: Any, **keywords: Any) -> inspect.BoundArguments:
        if len(arguments) + len(keywords) <= len(self.parameters):
            return super().bind(*arguments, **keywords)
        return self._whole().bind(*arguments, **keywords)


def showing_one_input(whole: Any) -> Callable[[F], F]:
    """Decorates `forward(self, input, *others, **options)`. `whole` is the same method with all its
    parameters named, for the tools that read the function behind `__wrapped__`."""

    def decorate(forward: Any) -> Any:
        shown = inspect.signature(whole)
        parameters = [*shown.parameters.values()][:2]
        forward.__signature__ = _Signature(parameters, return_annotation=shown.return_annotation)
        forward.__wrapped__ = whole
        return forward

    return decorate
