"""The share of a training step that a model's batch norms take."""

import contextlib
import functools
import time
from typing import Any

import torch
from torch import Tensor, nn

from .contenders import Contender
from .racing import seconds_of
from .reach import nodes_from
from .trial import norms_of, tensors_in


class _Stopwatch:
    """Adds up stretches of a step. On a GPU it records events, so that the host does not wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.marks: list[Any] = []

    def mark(self, *_: Any) -> None:
        if self.device.type == "cpu":
            self.marks.append(time.perf_counter())
        else:
            self.marks.append(torch.Event(self.device, enable_timing=True))
            self.marks[-1].record(torch.accelerator.current_stream(self.device))

    def seconds(self) -> float:
        pairs = zip(self.marks[::2], self.marks[1::2])
        return sum(b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in pairs)


def share_of_step(stock: Contender) -> float:
    """The part of a training step that stock's batch norms take, in both directions."""
    watch, earlier = _Stopwatch(stock.trial.device), []

    def before(_: nn.Module, inputs: Any, keywords: Any) -> None:
        earlier.append({t.grad_fn for t in tensors_in([inputs, keywords])})
        watch.mark()

    def after(_: nn.Module, __: Any, output: Tensor) -> None:
        watch.mark()
        for node in nodes_from([t.grad_fn for t in tensors_in(output)], earlier.pop()):
            if not hasattr(node, "variable"):
                node.register_prehook(watch.mark)
                node.register_hook(watch.mark)

    shares = []
    with contextlib.ExitStack() as hooks:
        for layer in norms_of(stock.model).values():
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        for inputs in (stock.trial.own_inputs() for _ in range(3)):
            watch.marks.clear()
            whole = seconds_of(functools.partial(stock.run, inputs), watch.device)
            shares.append(watch.seconds() / whole)
    return min(sorted(shares)[1], 0.99)
