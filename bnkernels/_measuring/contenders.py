"""The forms of a model that `compare` races, and what is measured of each by itself."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import DeviceType

from .._ops.recompute.block import recompute
from .trial import Trial, tensors_in

T = TypeVar("T")
TRAINING, INFERENCE = JOBS = "training", "inference"
OUT_OF_MEMORY = "out of memory"
NODE = "autograd::engine::"  # how the profiler's name for each node of a backward starts


def is_out_of_memory(error: Exception) -> bool:
    on_the_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_the_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Contender:
    """One form of the model, in one job. After a failure it only remembers why."""

    def __init__(
        self, trial: Trial, model: nn.Module, job: str, recomputes: bool, compiles: bool
    ) -> None:
        self.trial, self.model, self.job = trial, model, job
        self.callable = torch.compile(model) if compiles else model
        self.around: Any = recompute if recomputes else contextlib.nullcontext
        self.parameters = list(model.parameters())
        self.failure = ""
        self.error: Exception | None = None  # unless it ran out of memory

    def attempt(self, action: Callable[..., T], *arguments: Any) -> T | None:
        if self.failure:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            # A traceback holds the step's tensors, whose memory the next contender needs.
            self.error = None if is_out_of_memory(error) else error
            first_line = str(error).strip().partition("\n")[0]
            self.failure = f"{type(error).__name__}: {first_line}" if self.error else OUT_OF_MEMORY
            return None
        finally:
            for parameter in self.parameters:
                parameter.grad = None

    def run(self, inputs: Any) -> Any:
        if self.job == INFERENCE:
            with torch.no_grad():
                return self.trial.step(self.callable, *inputs)
        with self.around():
            loss = self.trial.loss_of(self.callable, inputs)
        if loss.requires_grad or all(p.grad is None for p in self.parameters):
            loss.backward()  # unless the step has taken its own, as a GAN's does
        return loss.detach()

    def results(self) -> dict[str, list[Tensor]]:
        """Its outputs and gradients, from the same random state as every other's."""
        outputs: list[Tensor] = []

        def keep(*arguments: Any) -> None:
            outputs.extend(t.detach().to("cpu", copy=True) for t in tensors_in(arguments[-1]))

        with self.callable.register_forward_hook(keep), self.trial.same_random_state():  # type: ignore[attr-defined]
            result = self.run(self.trial.own_inputs())
        if not outputs:  # the step called another method
            keep(result)
        grads = [p.grad.to_dense().cpu() for p in self.parameters if p.grad is not None]
        return {"outputs": outputs, "gradients": grads}

    def memory(self) -> dict[str, int]:
        """What the step has allocated when its first backward starts, and the most at any time."""
        events = memory_events(lambda: self.run(self.trial.own_inputs()), self.trial.device)
        before = itertools.takewhile(lambda event: not event.name().startswith(NODE), events)
        totals = itertools.accumulate(event.nbytes() for event in events)
        return {"kept_bytes": sum(e.nbytes() for e in before), "peak_bytes": max(totals, default=0)}


def memory_events(action: Callable[[], object], device: torch.device) -> list[Any]:
    """The profiler's events there, in order. Their `nbytes` is negative for a release."""
    with torch.autograd.profiler.profile(profile_memory=True) as run:
        action()
    events = sorted(run.kineto_results.events(), key=lambda event: event.start_ns())
    on_cpu = device.type == "cpu"
    return [e for e in events if not e.nbytes() or (e.device_type() == DeviceType.CPU) == on_cpu]


def difference(got: list[Tensor], want: list[Tensor]) -> float | None:
    """The largest difference, over the largest value of `want`. Equal NaNs do not differ."""
    if [t.shape for t in got] != [t.shape for t in want]:  # as with a detector's boxes
        return None
    pairs = [(a.double(), b.double()) for a, b in zip(got, want) if a.numel()]
    if not pairs:
        return None
    gaps = (torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b).abs().max() for a, b in pairs)
    scale = max(float(b.nan_to_num(0, 0, 0).abs().max()) for _, b in pairs)
    return float(torch.stack([*gaps]).nan_to_num(torch.inf).max()) / (scale or 1)
