"""Finds the calls that a model makes of the kernels, and repeats one under any plan."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .._activations import Activation
from .._arguments import is_channels_last
from .._call import Call
from .._dispatch import Plan, Problem, choose
from .._ops import operators
from .._runtime import launch
from .._runtime.native import Backend
from .cases import EPS, Case, Signature


class Direction(NamedTuple):
    signature: Signature
    needed: tuple[bool, ...] | None  # the gradients of a backward; None for a forward

    def __str__(self) -> str:
        return f"{self.signature} {'backward' if self.needed else 'forward'}"


class Recorder(TorchDispatchMode):
    """Under a dispatch mode the kernels run as operators, which show all their arguments."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.directions: dict[Direction, None] = {}  # in order

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__ if func.namespace == "bnkernels" else None
        if name in ("forward", "backward"):
            self._note(dict(zip(operators.ARGUMENTS[name], args)))
        return func(*args, **kwargs or {})

    def _note(self, given: dict[str, Any]) -> None:
        x, (call, _, _, needed) = given["input"], operators.parsed(given["settings"])
        residual = needed[1] if needed else given["residual"] is not None
        activation = Activation(call.activation, call.negative_slope) if call.activation else None
        size = call.segment_size if call.training else None
        others = activation, residual, size, given["mask"] is not None, call.num_groups
        signature = Signature(tuple(x.shape), x.dtype, is_channels_last(x), call.training, *others)
        if x.device == self.device and call.variant == "auto":
            self.directions[Direction(signature, tuple(needed) or None)] = None


class Replay:
    """Runs one direction under plans of the caller's, which no other call sees."""

    def __init__(self, backend: Backend, direction: Direction, case: Case, sets: int) -> None:
        """It takes `sets` copies of the case's tensors in turn. The first is the case's own."""
        signature, self._needed = direction
        name, slope = signature.activation or (None, 0.0)
        mean, var = (None, None) if signature.training else (case.mean, case.var)
        call = Call(case.weight, case.bias, mean, var, training=signature.training, eps=EPS)
        call = call._replace(segment_size=signature.segment_size, num_groups=signature.num_groups)
        self._call = call._replace(activation=name, negative_slope=slope, mask=case.mask)
        self._backend = backend
        own = case.x, case.grad if self._needed else case.residual
        copies = ([t if t is None else t.clone() for t in own] for _ in range(sets - 1))
        self._inputs: list[Any] = [own, *copies]
        if self._needed:
            usual = backend.launcher_with(lambda problem: choose(problem, backend.describe()))
            _, self._bits, self._state = launch.forward(
                usual, self._call, case.x, case.residual, True
            )

    def problem(self) -> Problem:
        """What the launcher asks the dispatcher for this call."""
        asked: list[Problem] = []
        device = self._backend.describe()
        self.under(lambda problem: asked.append(problem) or choose(problem, device))(0)  # type: ignore[func-returns-value]
        return asked[0]

    def under(self, plan_for: Callable[[Problem], Plan]) -> Callable[[int], list[Tensor | None]]:
        """A step for the racer, whose results are those that `Case.error_of` takes."""
        launcher, call = self._backend.launcher_with(plan_for), self._call

        def step(number: int) -> list[Tensor | None]:
            x, other = self._inputs[number]
            if not self._needed:
                return [launch.forward(launcher, call, x, other, call.training)[0]]
            state, saved = self._state._replace(launcher=launcher), (x, call.weight, self._bits)
            return [None, *launch.backward(state, other, saved, (*self._needed, False))[:-1]]

        return step
