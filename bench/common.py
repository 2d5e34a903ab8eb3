"""What the benchmarks share: their command line's errors, and the record of where they ran."""

import argparse
import ctypes
import importlib
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

import bnkernels
from bnkernels._measuring import contenders
from bnkernels._runtime.native import name_of


class Parser(argparse.ArgumentParser):
    """Has --device, --threads and --out, and reports a mistake in one line."""

    def __init__(self, description: str | None) -> None:
        super().__init__(
            description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.add_argument("--device", type=_device, default="cpu", help="cpu, or cuda for any GPU")
        self.add_argument("--threads", type=positive, help="CPU threads (default: torch's choice)")
        self.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def parse(self, warm_memory: bool = True, times_kernels: bool = True) -> argparse.Namespace:
        options = self.parse_args()
        if times_kernels and mock_mode(options.device):
            self.error("this times kernels, which the mock card cannot")
        if warm_memory:
            _keep_freed_memory()
        if options.threads:
            torch.set_num_threads(options.threads)
        try:
            options.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self.error(f"--out: {error}")
        if options.device.type == "cuda":
            torch.cuda.set_device(options.device)
        return options


def mock_mode(device: torch.device) -> str | None:
    """Under tools/on_mock_card, "values" or "no-values"."""
    return os.environ.get("BNKERNELS_MOCK_CARD") if device.type == "cuda" else None


def _keep_freed_memory() -> None:
    """As MALLOC_MMAP_MAX_=0 and a large MALLOC_TRIM_THRESHOLD_ do. Otherwise each large output
    comes fresh from the operating system, and a benchmark times its page faults."""
    m_trim_threshold, m_mmap_max, never = -1, -4, -1
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(m_mmap_max, 0)
    mallopt(m_trim_threshold, never)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _device(text: str) -> torch.device:
    if text == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    index = int(match[1] or os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(
            f"{text} is missing: torch sees {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return name_of(device)
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name_of(device)} ({capability}), {torch.get_num_threads()} threads"


def save(path: Path, device: torch.device, summary: Any, rows: list[Any]) -> None:
    """Writes JSON with one row per line, and everything needed to repeat the run. A run that
    is not over yet has no summary."""
    settings = [
        f"{key}={value}" for key, value in os.environ.items() if key.startswith("BNKERNELS_")
    ]
    header = {
        "device": device_name(device),
        "bnkernels": bnkernels.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "command": shlex.join([*settings, f"bench/{Path(sys.argv[0]).name}", *sys.argv[1:]]),
        "summary": summary,
    }
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.write_text(f'{json.dumps(header, indent=1)[:-2]},\n "rows": [\n{lines}\n ]\n}}\n')
    if summary is not None:
        print(f"wrote {path}")


def allocations(action: Callable[[], object]) -> list[int]:
    """The bytes of each allocation on the CPU, in order. A release is negative."""
    events = contenders.memory_events(action, torch.device("cpu"))
    return [event.nbytes() for event in events if event.nbytes()]


def pyplot() -> Any:
    """Call this before the long part of a run, so that a missing package costs no results."""
    try:
        import matplotlib
    except ModuleNotFoundError:
        sys.exit("the plots need matplotlib: pip install matplotlib")
    matplotlib.use("Agg")
    return importlib.import_module("matplotlib.pyplot")
