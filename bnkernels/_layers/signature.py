"""Makes a layer's `forward` show stock's one parameter, although it takes three.

Some containers pass a layer further arguments if its `forward` has parameters for them, such as a
graph's adjacency matrix. A converted layer would add that to its output.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def residual_and_mask(residual: Any = None, mask: Any = None) -> tuple[Any, Any]:
    """The hidden two, from a call's further arguments."""
    return residual, mask


def forward_of_class(self: Any, input: Tensor, residual: Any = None, mask: Any = None) -> Any:
    """For a method that a wrapper has kept. The module may have a stock class by now."""
    others = () if residual is None and mask is None else (residual, mask)
    return type(self).forward(self, input, *others)


WHOLE = inspect.signature(forward_of_class)
forward_of_class.__name__ = "forward"  # a method is pickled by its name


class ShortSignature(inspect.Signature):
    """torch.export binds a call's arguments to it."""

    def bind(self, /, *arguments: Any, **keywords: Any) -> inspect.BoundArguments:
        if len(arguments) + len(keywords) <= len(self.parameters):
            return super().bind(*arguments, **keywords)
        hidden = [*WHOLE.parameters.values()][2:]
        return inspect.Signature([*self.parameters.values(), *hidden]).bind(*arguments, **keywords)


def showing_one_input(forward: F) -> F:
    """Decorates `forward(self, input, *others, **options)`. Some tools read the function behind
    `__wrapped__`, which has all its parameters named."""
    shown = ShortSignature([*WHOLE.parameters.values()][:2], return_annotation=Tensor)
    vars(forward).update(__signature__=shown, __wrapped__=forward_of_class)
    return forward
