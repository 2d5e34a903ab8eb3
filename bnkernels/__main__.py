"""Reports the build, checks the kernels on every device present, and races them against PyTorch.

Exits with 1 if a result is wrong.
"""

import argparse
import json
import os
import platform
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import _torch
from ._dispatch import VARIANTS
from ._measuring import self_check
from ._probes import PROBES
from ._runtime import gpu_build, native
from ._version import __version__

Say = Callable[..., None]


def _examine(device: torch.device, say: Say) -> dict[str, Any]:
    backend = native.backends[device]
    found: dict[str, Any] = {"device": str(device), "name": native.name_of(device)}
    found |= {"checks": [], "races": []}
    heading = f"\n{device} ({found['name']})"
    if isinstance(backend, str):
        say(f"{heading}: NOT CHECKED, PyTorch runs here: {backend}")
        return found | {"served": False, "why": backend}
    say(f"{heading}: {backend.describe()}")
    for row in self_check.checks(device):
        found["checks"].append(row)
        result = row.get("raised") or f"error at most {row['error_over_bound']:.2g} of its bound"
        verdict = "ok," if row["ok"] else f"WRONG in {row['call']}:"
        say(f"  {row['check']:16}", verdict, result)
        if "raised" in row:  # a card that has faulted fails every later call
            break
    # One card's race is enough, and keeps this short.
    if device.index in (None, 0) and all(row["ok"] for row in found["checks"]):
        say(f"  {'forward and backward':35}{'PyTorch':>10}", *(f"{v:>17}" for v in VARIANTS))
        for row in self_check.races(device):
            found["races"].append(row)
            speed_ups = (f"{ratio:16.2f}×" for ratio in row["speed_up"].values())
            say(f"  {row['call']:35}{row['stock_ms']:7.2f} ms", *speed_ups)
    return found | {"served": True, "description": backend.describe()._asdict()}


def _internals(say: Say) -> dict[str, str]:
    """For each probe, why it fails, or nothing."""
    probes = [each for each in PROBES.values() if not each.on_gpu or torch.cuda.is_available()]
    failures = {"private names": "; ".join(_torch.lacks.values())}
    failures |= {each.name: each.failure for each in probes}
    say("\nWhat we assume of torch's internals:")
    for name, failure in failures.items():
        say(f"  {name:16}", f"FAILED: {failure}" if failure else "ok")
    return failures


def _installation(say: Say) -> dict[str, Any]:
    build = gpu_build.report()
    say(f"bnkernels {__version__}, torch {torch.__version__}")
    say(f"CPU module: this processor runs {', '.join(native.AVAILABLE_INSTRUCTION_SETS)}")
    if build["gpu"] == "none":
        say(f"GPU module: not built, because {build['why']}")
    else:
        say(f"GPU module: {build['gpu']}, for {', '.join(build['targets'])}")
    return {
        "bnkernels": __version__,
        "torch": {
            "version": torch.__version__,
            "cuda": torch.version.cuda,
            "hip": torch.version.hip,
        },
        "python": platform.python_version(),
        "platform": platform.platform(),
        "settings": {
            name: value for name, value in os.environ.items() if name.startswith("BNKERNELS_")
        },
        "build": build,
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m bnkernels", description=__doc__)
    parser.add_argument(
        "--require-gpu",
        action="store_true",
        help="also exit with 1 unless there is a GPU, and our kernels serve every one",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a report to attach to a bug; the text goes to stderr",
    )
    options = parser.parse_args()

    def say(*words: str) -> None:
        print(*words, file=sys.stderr if options.json else sys.stdout, flush=True)

    report = _installation(say) | {"probes": _internals(say)}
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [_examine(device, say) for device in (torch.device("cpu"), *gpus)]
    ok = all(row["ok"] for device in devices for row in device["checks"])
    served = ", ".join(device["device"] for device in devices if device["served"]) or "no device"
    say(f"\nAll results are right on: {served}." if ok else "\nSome results are WRONG.")
    unserved = [device["device"] for device in devices[1:] if not device["served"]]
    if options.require_gpu and (unserved or not gpus):
        why = f"PyTorch serves {', '.join(unserved)}" if gpus else "torch sees none"
        say(f"A GPU is required, but {why}.")
        ok = False
    if options.json:
        print(json.dumps(report | {"devices": devices, "ok": ok}, indent=1))
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
