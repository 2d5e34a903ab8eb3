"""Runs the shipped GPU source on the CPU, thread by thread. A test tool: see docs/testing.md.

with emulated("sm_90") as gpu:
    bnkernels.batch_norm(cpu_tensor, None, None, training=True)
assert gpu.launches
"""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import torch

from bnkernels._dispatch import CARDS, Gpu
from bnkernels._runtime import native

from .build import library_for

__all__ = ["emulated"]

Card = ctypes.c_int * len(Gpu._fields)
_OnLaunch = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 4, ctypes.c_void_p, *[ctypes.c_int] * 2)


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int
    cooperative: int
    stream: int
    cluster: int = 1
    early: int = 0


@functools.cache
def load(name):
    if name not in CARDS:
        raise ValueError(f"the card must be one of {', '.join(CARDS)}, but got {name!r}")
    return opened(library_for(name, CARDS[name]))


def opened(path):
    library = ctypes.CDLL(str(path))
    library.configure.argtypes = [ctypes.c_bool, ctypes.c_bool, _OnLaunch]
    library.backend.restype = ctypes.c_void_p
    library.describe.restype = library.run_faulty.restype = ctypes.c_char_p
    return library


class Emulator:
    """Stands in for the module bnkernels._gpu."""

    STREAM = 0x57

    def __init__(self, library, reverse, refuse_cooperative):
        self.launches = []
        self.reverse, self.refuse_cooperative = reverse, refuse_cooperative
        self._library, self.backend = library, library.backend
        self._on_launch = _OnLaunch(lambda *launch: self.launches.append(Launch(*launch)))

    def describe(self, index):
        description = Card()
        if error := self._library.describe(index, description):
            raise RuntimeError(error.decode())
        return list(description)

    def stream(self):
        """It is asked for right before each run, which is the time to take over the library."""
        self._library.configure(self.reverse, self.refuse_cooperative, self._on_launch)
        return self.STREAM


@contextlib.contextmanager
def emulated(card, *, reverse=False, refuse_cooperative=False, **changes):
    """Sends CPU tensors through the GPU back end. `changes` replace fields of the card."""
    library = load(card)
    index = library.add_card(Card(*CARDS[card]._replace(**changes)))
    emulator = Emulator(library, reverse, refuse_cooperative)
    cpu = torch.device("cpu")
    before = native.backends[cpu]
    native.backends[cpu] = native.GpuBackend(
        emulator, index, emulator.stream, lambda: f"emulated {card}"
    )
    try:
        yield emulator
    finally:
        native.backends[cpu] = before
