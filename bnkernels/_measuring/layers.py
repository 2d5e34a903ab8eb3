"""What `compare` says of a model's batch norms: who computes each, and their share of a step."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._conversion.convert import Outcomes
from .._ops.route import RECORDED, route_of
from .contenders import Contender
from .racing import seconds_of
from .trial import norms_of, tensors_in


@contextlib.contextmanager
def watching_routes(model: nn.Module) -> Iterator[dict[str, str]]:
    """For each batch norm that gets called: why PyTorch computes it, or nothing."""
    reasons: dict[str, str] = {}
    names = {layer: name for name, layer in norms_of(model).items()}

    def look(layer: nn.Module, inputs: Any, keywords: Any) -> None:
        route = route_of((*tensors_in([inputs, keywords]), *layer.parameters(), *layer.buffers()))
        reasons[names[layer]] = "" if route.kind == RECORDED else route.reason

    with contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(look, with_kwargs=True))
        yield reasons


def census(outcomes: Outcomes, handed_over: dict[str, str]) -> dict[str, dict[str, str]]:
    """The layers that meet each fate, with what they are fused with, or else the reason."""
    pytorch = {name: why for name, why in handed_over.items() if why} | outcomes.left
    ours = {name: outcome for name, outcome in outcomes.fusions.items() if name not in pytorch}
    return {
        "fused": {name: text for name, (fused, text) in ours.items() if fused},
        "unfused": {name: text for name, (fused, text) in ours.items() if not fused},
        "pytorch": pytorch,
    }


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
        seen, nodes = {None, *earlier.pop()}, [t.grad_fn for t in tensors_in(output)]
        while nodes:
            if (node := nodes.pop()) not in seen and node and not hasattr(node, "variable"):
                seen.add(node)
                node.register_prehook(watch.mark)
                node.register_hook(watch.mark)
                nodes += (following for following, _ in node.next_functions)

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
