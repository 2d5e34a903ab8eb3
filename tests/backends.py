"""The back ends that the suite runs on, each with a record of the native calls that it served."""

import contextlib
import dataclasses
import warnings
from typing import NamedTuple
from unittest import mock

import torch

from bnkernels import _dispatch
from bnkernels._dispatch import choose, small_planes
from bnkernels._runtime import native
from emulator import emulated

CARDS = ["sm_90", "gfx942"]
REAL = ["cuda"] if torch.cuda.is_available() else []
FASTEST = native.AVAILABLE_INSTRUCTION_SETS[-1]
EVERY = [*native.AVAILABLE_INSTRUCTION_SETS, *CARDS, *REAL]
MAIN = [FASTEST, *CARDS, *REAL]


class NativeCall(NamedTuple):
    backward: bool
    activation: str | None
    has_residual: bool
    writes: bool
    splits: int
    bytes_of_input: int
    bytes_moved: int

    @property
    def relu(self):
        return self.activation == "relu"


class Backend:
    def __init__(self, name, device, own, emulator):
        self.name, self.device, self.native, self.emulator = name, device, own, emulator
        self.is_gpu = isinstance(own, native.GpuBackend)
        self.calls = []
        own.launcher.observer = lambda *facts: self.calls.append(NativeCall(*facts))


@contextlib.contextmanager
def plans_changed(change):
    """`change` takes the problem, the device and the dispatcher's plan, and returns new fields."""

    def changed(problem, device, variant="auto"):
        plan = choose(problem, device, variant)
        return dataclasses.replace(plan, **change(problem, device, plan))

    def forget():
        for backend in native.backends.values():
            if not isinstance(backend, str):
                backend.launcher.forget_plans()

    forget()
    try:
        with mock.patch.object(_dispatch, "choose", changed):
            yield
    finally:
        forget()


@contextlib.contextmanager
def using(name, keeps_the_rule=False, **emulator_options):
    """Tests take small tensors, so the kernels get every group norm, unless it `keeps_the_rule`."""
    device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
    is_card = name.startswith(("sm_", "gfx"))
    with emulated(name, **emulator_options) if is_card else contextlib.nullcontext() as emulator:
        before = native.backends[device]
        assert not isinstance(before, str), before
        own = before if is_card or name == "cuda" else native.CpuBackend(name)
        native.backends[device] = own
        least = {} if keeps_the_rule else {"SMALL_PLANE": 0}
        try:
            with mock.patch.dict(vars(small_planes), least):
                yield Backend(name, device, own, emulator)
        finally:
            native.backends[device], own.launcher.observer = before, None


@contextlib.contextmanager
def served_by(name):
    """That back end. With None it is PyTorch, and the warning of that is expected."""
    with using(name or FASTEST) as backend, warnings.catch_warnings():
        if name is None:
            warnings.filterwarnings("ignore", "bnkernels")
            native.backends[torch.device("cpu")] = "a test says so"
        yield backend
