"""What `convert(model, recompute=True)` puts on a module, in place of its `forward`.

It is set on the instance, because many frameworks' models depend on their exact class. A pair of
hooks would not do: torch skips the second after a Ctrl-C.
"""

import functools
import gc
import inspect
import sys
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._fallback import notices
from .._layers.base import Norm
from .._layers.module_probes import finds_callers
from .._ops.recompute.block import recompute
from .derived import StandIn

_MARK = "_bnkernels_recomputes"  # on such a module, and on the function that `__func__` gives
_UNSHARED = sys.getrefcount((_table := {_MARK: list[None]()})[_MARK])


class LikeAFunction:
    """Has the name and the code of the function in `__wrapped__`."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__globals__", "__closure__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


class RecomputedForward(LikeAFunction):
    """Its path and its attributes are a stored format: do not change them."""

    __module__ = "bnkernels._derived"

    is_inner = False  # it is on a child, for methods such as `encode` that call that by themselves

    def __init__(self, module: nn.Module, earlier: Any, is_inner: bool = False) -> None:
        self.module, self.earlier = module, earlier  # which was on the instance before, or None
        self.is_inner = is_inner

    @property
    def __wrapped__(self) -> Any:
        """Frameworks read a forward's signature through this."""
        if self.earlier is not None:
            return self.earlier
        return MethodType(type(self.module).forward, self.module)

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __func__(self) -> Any:
        """As a bound method has. accelerate wraps it, and binds the result to the module."""
        function = self.__wrapped__.__func__

        @functools.wraps(function)
        def forward(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
            return _recomputing(function, module, *arguments, **keywords)

        vars(forward)[_MARK] = True
        return forward

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            if self.earlier is not None:
                return _recomputing(self.earlier, *arguments, **keywords)
            if _has_stand_in(type(self.module)):
                return _recomputing(self.module._generated_forward, *arguments, **keywords)
            return _recomputing(type(self.module).forward, self.module, *arguments, **keywords)
        has_nothing_to_do = self.is_inner and _torch.top_hooks(False)  # a block is open
        if has_nothing_to_do and not _may_have_copies(self.module):
            return type(self.module).forward(self.module, *arguments, **keywords)
        forward, caller = self.__wrapped__, _torch.calling_module()
        # A shallow copy, such as DataParallel's replica, starts out with its original's object.
        if caller is not None and caller is not self.module and vars(caller).get("forward") is self:
            own = vars(caller)["forward"] = RecomputedForward(caller, self.earlier, self.is_inner)
            forward = own.__wrapped__
        elif caller is None and not _can_serve_copies():  # as after unpickling
            end(self.module)
        elif caller is not self.module:
            self._refuse_if_ambiguous()
        if has_nothing_to_do:
            return forward(*arguments, **keywords)
        return _recomputing(forward, *arguments, **keywords)

    def _refuse_if_ambiguous(self) -> None:
        """`module.forward(x)` does not say whether it means the module or a shallow copy of it."""
        if not _may_have_copies(self.module):
            return
        own = vars(self.module)
        modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
        copies = [m for m in modules if vars(m).get("forward") is self and m is not self.module]
        differs = any(_identities(vars(each)) != _identities(own) for each in copies)
        own[_MARK] = []
        for each in copies:
            vars(each)["forward"] = RecomputedForward(each, self.earlier, self.is_inner)
        if differs:
            raise RuntimeError(
                f"this {type(self.module).__name__} has recompute=True and a shallow copy, and a "
                "direct call of their shared forward cannot tell which of them is meant. Call the "
                "module itself, as in model(x), or copy it before convert. Each now has a forward "
                "of its own, so this call will work if you repeat it"
            )


def _may_have_copies(module: nn.Module) -> bool:
    """A shallow copy shares the list under `_MARK`."""
    own = module.__dict__
    return _MARK not in own or sys.getrefcount(own[_MARK]) != _UNSHARED


@_torch.constant
def _has_stand_in(cls: type) -> bool:
    """torch.compile can read one only from a module, where we hide it. So it has a second name."""
    return type(inspect.getattr_static(cls, "forward")) is StandIn


def _identities(attributes: dict[str, Any]) -> dict[str, int]:
    return {name: id(value) for name, value in attributes.items() if name != _MARK}


def _recomputing(forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled() or _torch.is_transformed():
        return forward(*arguments, **keywords)
    with recompute():
        return forward(*arguments, **keywords)


def _can_serve_copies() -> bool:
    if reason := finds_callers.failure:
        notices.warn(reason, "recompute=True does nothing")
    return not reason


def is_inner(forward: Any) -> bool:
    return type(forward) is RecomputedForward and forward.is_inner


def recomputes(module: nn.Module) -> bool:
    """Also where another wrapper, such as accelerate's, has been put around ours."""
    forward = vars(module).get("forward")
    while forward is not None and type(forward) is not RecomputedForward:
        if getattr(forward, _MARK, None) is True:
            return True
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None and not forward.is_inner


def own_forward(module: nn.Module) -> Any:
    """The `forward` that someone else has set on the instance, or None."""
    forward = vars(module).get("forward")
    return forward.earlier if type(forward) is RecomputedForward else forward


def begin(module: nn.Module) -> None:
    if not recomputes(module) and _can_serve_copies():
        vars(module).update({"forward": RecomputedForward(module, own_forward(module)), _MARK: []})
        _begin_inside(module)


def _begin_inside(module: nn.Module) -> None:
    """On the children that hold norms, and on the items of containers, which callers loop over."""
    for child in module.children():
        if not isinstance(child, Norm) and any(isinstance(m, Norm) for m in child.modules()):
            if "forward" not in vars(child) and type(child).forward is not nn.Module.forward:
                vars(child).update({"forward": RecomputedForward(child, None, True), _MARK: []})
            if isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
                _begin_inside(child)


def end(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        if type(forward := vars(module).get("forward")) is RecomputedForward:
            del vars(module)["forward"]
            vars(module).update({} if forward.earlier is None else {"forward": forward.earlier})
