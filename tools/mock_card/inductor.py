"""Lets Inductor's code run under --no-values. It plans and allocates as it does for a card, and
each Triton kernel is only counted."""

import importlib
import re
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from . import HAS_VALUES, launches, traffic


class Kernel:
    def __init__(self, _name: str, source: str, *_: Any, **__: Any) -> None:
        self.parameters = re.findall(r"def triton\w*\((.*)\):", source)[-1].split(", ")

    def run(self, *arguments: Any, **_: Any) -> None:
        launches.value += 1
        for name, value in zip(self.parameters, arguments):
            if isinstance(value, Tensor):
                traffic.add(traffic.bytes_in(value) * (2 if name.startswith("in_out") else 1))


if not HAS_VALUES:
    compiler: Any = importlib.import_module("torch._inductor.async_compile").AsyncCompile
    compiler.triton = staticmethod(Kernel)
    compiler.warm_pool = compiler.wakeup = staticmethod(lambda: None)
    # Triton would ask the driver which card it compiles for.
    backend = SimpleNamespace(hash=lambda: "the mock card")
    vars(importlib.import_module("torch.utils._triton")).update(triton_backend=lambda: backend)
    helpers: Any = importlib.import_module("torch._inductor.runtime.triton_helpers")
    helpers.set_driver_to_gpu = lambda: None
