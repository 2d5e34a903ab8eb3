"""Finds the calls that a model makes of the kernels, and repeats one under any plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .._activations import Activation, has_bits
from .._arguments import Norm, memory_format_of
from .._dispatch import Plan, Problem, choose, problem_of
from .._ops.eager import wanted_of
from .._runtime import launch
from .._runtime.native import Backend
from .cases import EPS, Case, Signature


class Direction(NamedTuple):
    signature: Signature
    needed: tuple[bool, ...] | None  # the gradients of a backward; None for a forward

    def __str__(self) -> str:
        return f"{self.signature} {'backward' if self.needed else 'forward'}"

    @property
    def problem(self) -> Problem:
        """The question that the launcher puts to the dispatcher for it."""
        signature, needed = self
        return problem_of(
            signature.shape, signature.dtype.itemsize, signature.channels_last
        )._replace(
            backward=bool(needed),
            two_sloped=has_bits(signature.activation),
            other_activation=signature.activation is not None
            and signature.activation.name != "relu",
            residual=signature.residual,
            only_writes=not (signature.training or (needed and any(needed[2:]))),
        )


class Recorder(TorchDispatchMode):
    """Under a dispatch mode the kernels run as operators, which show all their arguments."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.directions: dict[Direction, None] = {}  # in order

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "bnkernels":
            self._note(dict(zip((argument.name for argument in func._schema.arguments), args)))
        return func(*args, **kwargs or {})

    def _note(self, given: dict[str, Any]) -> None:
        x, name = given["input"], given["activation"]
        needed = tuple(given["needed"]) if "needed" in given else None
        residual = needed[1] if needed else given["residual"] is not None
        last = memory_format_of(x) != torch.contiguous_format
        activation = Activation(name, given["slope"]) if name else None
        signature = Signature(
            tuple(x.shape), x.dtype, last, given["training"], activation, residual
        )
        if x.device == self.device and given["variant"] == "auto":
            self.directions[Direction(signature, needed)] = None


class Replay:
    """Runs one direction under plans of the caller's, which no other call sees."""

    def __init__(self, backend: Backend, direction: Direction, case: Case, sets: int) -> None:
        """It takes `sets` copies of the case's tensors in turn. The first is the case's own."""
        signature, self._needed = direction
        self._backend, self._case = backend, case
        mean, var = (None, None) if signature.training else (case.mean, case.var)
        options = signature.training, 0.0, EPS, signature.activation, "auto"
        self._norm = Norm(case.weight, case.bias, mean, var, None, *options)
        own = case.x, case.grad if self._needed else case.residual
        copies = ([t if t is None else t.clone() for t in own] for _ in range(sets - 1))
        self._inputs: list[Any] = [own, *copies]
        if self._needed:
            usual = backend.with_plans(lambda problem: choose(problem, backend.describe()))
            self._saved = launch.forward(usual, case.x, case.residual, self._norm, 2)[1:]

    def under(self, plan_for: Callable[[Problem], Plan]) -> Callable[[int], list[Tensor | None]]:
        """A step for the racer, whose results are those that `Case.error_of` takes."""
        backend, norm, case = self._backend.with_plans(plan_for), self._norm, self._case

        def forward(number: int) -> list[Tensor | None]:
            if not norm.training:
                return [launch.forward(backend, *self._inputs[number], norm)]  # type: ignore[call-arg]
            return [launch.forward(backend, *self._inputs[number], norm, 2)[0]]  # type: ignore[call-arg]

        def backward(number: int) -> list[Tensor | None]:
            (x, grad), (statistics, mask, last) = self._inputs[number], self._saved
            wanted = wanted_of(self._needed or (), case.weight, case.bias.dtype)
            options = last, norm.training, "auto", norm.activation, wanted
            return [
                None,
                *launch.backward(backend, grad, (x, case.weight, statistics, mask), *options),
            ]

        return backward if self._needed else forward
