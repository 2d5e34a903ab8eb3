"""Keeps a frozen layer in eval, and protects its running statistics. `freeze` installs this.

Everything is set on the instance. A new class would hide a stock layer from the tools that look up
exact types, such as quantisation.
"""

import weakref
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._call import BUFFERS
from .._fallback import notices
from .module_probes import finds_callers


class StaysInEval:
    """Replaces the layer's `train` method on the instance, so copies and pickles stay frozen too.
    Its path and the constructor's attributes are a stored format: do not change them."""

    __module__ = "bnkernels._derived"
    before_eval: bool | None = None  # `mode`, before the parent's eval() changed it
    _parent: Any = None  # a weak reference to that parent
    _seen: tuple[Tensor, Tensor, Tensor | None] | None = None  # the buffers, at the last look

    def __init__(self, layer: nn.Module, trained: set[str]) -> None:
        self.layer, self.earlier = layer, vars(layer).get("train")
        self.mode = layer.training  # that the layer would be in
        self.trained = trained  # "weight" and "bias", where `freeze` stopped their gradients

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __call__(self, mode: bool = True) -> nn.Module:
        layer, parent = self.layer, _torch.calling_module()
        self.earlier(mode) if self.earlier else type(layer).train(layer, mode)
        if reason := finds_callers.failure:
            notices.warn(reason, "a frozen layer takes each eval() for its parent's")
        if layer.training or (not reason and (parent is None or parent is layer)):
            self.before_eval = None
        elif self.before_eval is None:
            self.before_eval, self._parent = self.mode, None if reason else weakref.ref(parent)
        self.mode, layer.training = layer.training, False
        guard(layer)  # which a layer from an earlier release's pickle lacks
        return layer

    def mode_beside(self, parent: nn.Module | None) -> bool:
        """The mode that the layer would be in. Lightning ends a validation by assigning each module
        the flag that it had before. Ours was False, so only the parent shows that."""
        parent = self._parent and self._parent() if parent is None else parent
        is_restored = self.before_eval is not None and parent is not None and parent.training
        return bool(self.layer.training or (self.before_eval if is_restored else self.mode))

    def keep_statistics(self, looks_again: bool = False) -> None:
        """Lightning's weight averaging assigns zeros and ones, and sets the momentum to None, to
        measure the statistics anew. A frozen layer would stay at those, so it gets its own back."""
        layer: Any = self.layer
        buffers, seen = layer._buffers, self._seen
        mean, var, count = (buffers.get(name) for name in BUFFERS)
        is_same = seen is not None and mean is seen[0] and var is seen[1]
        if (is_same and not looks_again) or not type(mean) is type(var) is Tensor:
            return
        is_reset = not is_same and layer.momentum is None and not mean.is_meta
        if seen and is_reset and not seen[0].is_meta and not mean.any() and (var == 1).all():
            for buffer, values in zip((mean, var, count), seen):
                if buffer is not None and values is not None:
                    buffer.copy_(values)
        self._seen = mean, var, None if count is None else count.clone()


def frozen_state(layer: nn.Module) -> StaysInEval | None:
    state = layer.__dict__.get("train")
    return state if type(state) is StaysInEval else None


def enforce(layer: nn.Module) -> None:
    """Puts a frozen layer back in eval before each forward, since `training` can be assigned."""
    if (state := frozen_state(layer)) is not None:
        if layer.training:
            state.mode, state.before_eval, layer.training = True, None, False
        if not is_dynamo_compiling() and state.layer is layer:  # and no replica of it
            state.keep_statistics()


def stay_in_eval(self: Any, input: tuple[Tensor]) -> None:
    """The forward pre-hook of a frozen stock layer."""
    enforce(self)


def reset_nothing() -> None:
    """Stands in for `reset_running_stats`."""


stay_in_eval.__module__ = reset_nothing.__module__ = "bnkernels._derived"


def guard(layer: Any) -> None:
    """Adds the hook and the disabled reset that a frozen layer needs, or removes them from another.
    Our own layers need no hook, which would stop them from fusing: they call `enforce`."""
    state, own, hooks = frozen_state(layer), vars(layer), layer._forward_pre_hooks
    numbers = [number for number, hook in hooks.items() if hook is stay_in_eval]
    if state is None or getattr(layer, "_stays_in_eval", False):
        for number in numbers:
            del hooks[number]
    elif not numbers:
        hooks[-1] = stay_in_eval  # torch counts from 0, so no hook of a later process takes this
    if state is not None:
        state.keep_statistics(looks_again=True)
        if not layer.running_mean.is_meta:  # then `to_empty` leaves garbage for a reset to mend
            own.setdefault("reset_running_stats", reset_nothing)
    elif own.get("reset_running_stats") is reset_nothing:
        del own["reset_running_stats"]
