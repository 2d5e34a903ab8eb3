"""Watches who really computes each norm of a model, without changing what is fused.

Each kernel and each hand-off to PyTorch reports itself. The stack then shows which layer it was
for, however and in whichever thread that was called.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._fallback import notices
from .._layers.base import Norm
from .._ops.subclasses import PLAIN_TYPES
from .._runtime import launch, native
from .._torch import compiled_name


@dataclass
class Served:
    """What was seen of one layer's calls."""

    kernels: set[tuple[str | None, bool]] = field(default_factory=set)  # activation, and an add
    left: set[str] = field(default_factory=set)  # the activations that PyTorch applied for it
    reason: str = ""  # why a call went to PyTorch
    has_subclass: bool = False  # of Tensor, as its input


class _Watch:
    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self.names = {id(layer): name for name, layer in layers.items()}
        self.seen: dict[str, Served] = {}

    def called(self, layer: Any, *_: Any) -> None:
        if id(layer) in self.names:
            self.seen.setdefault(self.names[id(layer)], Served())

    def call(self, layer: nn.Module, forward: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self.called(layer)
        return forward(*arguments, **keywords)

    def _running(self) -> Served:
        """Of the innermost layer on the stack. With none, it is a record that nobody reads."""
        frame: FrameType | None = sys._getframe()
        found = None
        while frame is not None and frame.f_code is not launch.rebuild.__code__:
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            layer, input, *_ = *(frame.f_locals.get(name) for name in names[:2]), None, None
            if name := self.names.get(id(layer)):
                found = found or self.seen.setdefault(name, Served())
                found.has_subclass |= isinstance(input, Tensor) and type(input) not in PLAIN_TYPES
            frame = frame.f_back
        return found or Served()

    def kernel(self, earlier: Any, backward: bool, activation: Any, adds: bool, *rest: Any) -> None:
        if not backward:
            self._running().kernels.add((activation, adds))
        if earlier:
            earlier(backward, activation, adds, *rest)

    def notice(self, reason: str, activation: str) -> None:
        served = self._running()
        served.reason = served.reason or reason
        served.left |= {activation} - {""}


def _backends() -> Iterator[native.Backend]:
    """Of each device that a layer could be given tensors on."""
    cards = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    for device in (torch.device("cpu"), *(torch.device("cuda", i) for i in range(cards))):
        if not isinstance(backend := native.backends[device], str):
            yield backend


@contextlib.contextmanager
def watching(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Served]]:
    """Gives an entry for each layer that gets called."""
    with contextlib.ExitStack() as undo:
        watch = _Watch(layers)
        # A hook on a layer would stop it from fusing. One for all modules only keeps fused
        # forwards off their native steps, which leave no frame on the stack.
        undo.enter_context(register_module_forward_pre_hook(watch.called))
        for layer in layers.values():
            if not (isinstance(layer, Norm) or compiled_name(layer) or "forward" in vars(layer)):
                vars(layer)["forward"] = functools.partial(watch.call, layer, layer.forward)
                undo.callback(vars(layer).pop, "forward")
        for launcher in (backend.launcher for backend in _backends()):
            undo.callback(setattr, launcher, "observer", launcher.observer)
            launcher.observer = functools.partial(watch.kernel, launcher.observer)
        notices.listeners.append(watch.notice)
        undo.callback(notices.listeners.remove, watch.notice)
        yield watch.seen
