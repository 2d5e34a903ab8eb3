"""Makes a decision about a module once, and not on every call.

`remembered` decorates a function of a module, or of another callee, and of further constants. Its
verdict is used again until one of these changes, which csrc/bindings/verdicts.h checks each time:

- the module's attributes, parameters, buffers, children or hooks;
- its class, or a base of that;
- a function that its `forward` calls.

So the verdict must follow from those alone, and not from what is inside a child or a tensor.
"""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._activations import DEFINITIONS
from .._patches import places_of
from . import native

F = TypeVar("F", bound=Callable[..., Any])
# One of torch's functions calls on the same others as its module does.
_AS_MODULE = {id(f): each.modules[0] for each in DEFINITIONS.values() for f in each.functions}
_called_by = weakref.WeakKeyDictionary[Any, set[Any]]()  # for each forward, the Python modules


def _owners_for(callee: Any) -> set[Any]:
    """Where its forward and the functions that it calls are, apart from its own classes."""
    cls: Any = _AS_MODULE.get(id(callee), type(callee))
    owners = {cls, *(owner for owner, _, _ in getattr(cls, "_stands_in_for", ()))}
    if type(forward := getattr(cls, "forward", None)) is FunctionType:
        if forward not in _called_by:
            _called_by[forward] = {owner for owner, _, _ in places_of(cls)[1:]}
        owners |= _called_by[forward]
    return owners.difference(type(callee).__mro__)


_recall = native.Verdicts(_owners_for, _torch.OTHER_TABLES).recall


def remembered(decide: F, only_if: Callable[..., bool] | None = None) -> F:
    """`only_if` takes the same arguments, and says whether the verdict may be used again."""
    recall = functools.partial(_recall, decide, only_if)

    def verdict(*arguments: Any) -> Any:
        if is_dynamo_compiling():  # which traces `decide`, and checks by itself what that read
            return decide(*arguments)
        return recall(*arguments)

    _torch.never_compile(verdict)  # by itself. Within a forward it is still traced
    vars(verdict)["natively"] = recall
    return verdict  # type: ignore[return-value]


def natively(verdict: F) -> F:
    """The same function with no Python frame, for code that no compiler traces."""
    return vars(verdict)["natively"]
