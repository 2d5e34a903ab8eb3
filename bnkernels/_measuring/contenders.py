"""The forms of a model that `compare` races, and what is measured of each by itself."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._ops.recomputing import recompute
from .._torch import has_storage
from .trial import Trial, tensors_in

T = TypeVar("T")
TRAINING, INFERENCE = JOBS = "training", "inference"
OUT_OF_MEMORY = "out of memory"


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

    def kept_bytes(self) -> int:
        """The size of what a forward saves for its backward, without the model's own tensors."""
        saved: list[weakref.ref[torch.UntypedStorage]] = []
        own = {id(s): s for t in (*self.parameters, *self.model.buffers()) for s in _storages(t)}

        def pack(tensor: Tensor) -> Tensor:
            saved.extend(weakref.ref(s) for s in _storages(tensor) if id(s) not in own)
            return tensor.detach()

        def alive() -> int:
            return sum(s.nbytes() for s in {reference() for reference in saved} if s is not None)

        def unpack(tensor: Tensor) -> Tensor:
            before_a_backward.append(0 if before_a_backward else alive())
            return tensor

        before_a_backward: list[int] = []  # one that the step takes by itself
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack), self.around():
            loss = self.trial.loss_of(self.callable, self.trial.own_inputs())
        kept = max([alive(), *before_a_backward])
        del loss
        return kept


def _storages(tensor: Any) -> list[torch.UntypedStorage]:
    """The storages behind a tensor. A subclass may have its own, or wrap other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [
            storage for each in inner if isinstance(each, Tensor) for storage in _storages(each)
        ]
    return [tensor.untyped_storage()] if has_storage(tensor) else []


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
