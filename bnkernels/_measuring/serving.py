"""Watches who really computes each batch norm of a model, without changing what is fused."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .._conversion.fusion.plain import OURS
from .._ops.route import route_of
from .._runtime import native


@dataclass
class Served:
    """What was seen of one layer's calls."""

    kernels: set[tuple[str | None, bool]] = field(default_factory=set)  # activation, and an add
    asked: set[str] = field(default_factory=set)  # the activations that fusion gave it
    reason: str = ""  # why a call went to PyTorch


class _Watch:
    def __init__(self, layers: Mapping[str, nn.Module], undo: contextlib.ExitStack) -> None:
        self.names, self.undo = {id(layer): name for name, layer in layers.items()}, undo
        self.seen: dict[str, Served] = {}
        self.running: list[Served] = []
        self.last: tuple[str | None, bool] | None = None  # any earlier kernel was a rebuild
        self.launchers: list[Any] = []
        self.thread = threading.get_ident()

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        if id(layer) not in self.names:
            return
        self.running.append(served := self.seen.setdefault(self.names[id(layer)], Served()))
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        tensors = [t for t in (*inputs, *own) if isinstance(t, Tensor)]
        if tensors:
            served.reason = served.reason or route_of(tensors).reason
            self._observe(tensors[0].device)

    def exit(self, layer: nn.Module, *_: Any) -> None:
        if id(layer) in self.names and self.running:
            self.running.pop().kernels |= {self.last} if self.last else set()
            self.last = None

    def fused(self, layer: Any, input: Any, residual: Any, activation: Any, *mask: Any) -> Any:
        """Stands in for `_normalise`, which a fused forward calls in place of the layer."""
        self.enter(layer, (input, residual, *mask))
        self.running[-1].asked |= {activation.name} if activation else set()
        try:
            return type(layer)._normalise(layer, input, residual, activation, *mask)
        finally:
            self.exit(layer)

    def _observe(self, device: torch.device) -> None:
        launcher = getattr(native.backends[device], "launcher", None)
        if launcher is None or launcher in self.launchers:
            return
        earlier = launcher.observer

        def observer(backward: bool, activation: str | None, adds: bool, *rest: Any) -> None:
            if self.running and not backward and threading.get_ident() == self.thread:
                self.last = activation, adds
            if earlier:
                earlier(backward, activation, adds, *rest)

        self.launchers.append(launcher)
        self.undo.callback(setattr, launcher, "observer", earlier)
        launcher.observer = observer


@contextlib.contextmanager
def watching(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Served]]:
    """Gives an entry for each layer that gets called. The hooks are global, since one on a layer
    would stop it from fusing. They also keep fused forwards off their native steps."""
    with contextlib.ExitStack() as undo:
        watch = _Watch(layers, undo)
        undo.enter_context(register_module_forward_pre_hook(watch.enter))
        undo.enter_context(register_module_forward_hook(watch.exit, always_call=True))
        for layer in layers.values():
            if isinstance(layer, OURS):
                vars(layer)["_normalise"] = functools.partial(watch.fused, layer)
                undo.callback(vars(layer).pop, "_normalise")
        yield watch.seen
