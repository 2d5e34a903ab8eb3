"""Tuned plans as JSON. docs/measuring.md describes the format."""

import json
import os
import re
import uuid
import warnings
from pathlib import Path
from typing import Any

import torch

from .._dispatch import Gpu, Problem, choose
from .._dispatch.alternatives import fixed_settings, is_outdated, settings_of
from .._runtime import native, tuned
from .._runtime.native import Backend
from .._runtime.tuned import Tuned
from .._version import __version__

FORMAT, MOST_BYTES = 4, 4 << 20
_DTYPES = {2: torch.float16, 4: torch.float32, 8: torch.float64}
_ENTRY = {"problem": {}, "plan": {}, "speed_up": 1.0}
# What formats 1 to 3 call these fields.
_OLD_KEYS = {
    "piecewise_linear": "masks",
    "pattern": "walk",
    "tile_channels": "group",
    "merged_rows": "fold",
    "splits": "team",
    "concurrent_tiles": "teams",
    "epilogue": "form",
    "stages": "ring",
    "prefetch_depth": "depth",
}
# Format 2 added the first three of these, format 3 the next and format 4 the last.
_NEWER_FIELDS = {"segments": 1, "extra_rows": 0, "padded": False, "group_channels": 1}
_NEWER_FIELDS |= {"clustered": False}


def check_plan(backend: Backend, problem: Problem, plan: Tuned) -> None:
    """Raises ValueError or RuntimeError, unless it can stand in for the dispatcher's."""
    device = backend.describe()
    for name, value in fixed_settings(problem, device).items():
        if plan.settings[name] != value:
            raise ValueError(f"{name} must be {value!r}, on which both directions agree")
    backend.launcher.check(
        problem, _DTYPES[problem.itemsize], tuned.plan_from(plan, problem, device)
    )


def install(identity: str, plans: dict[Problem, Tuned]) -> None:
    tuned.plans[identity] = plans
    for backend in list(native.backends.values()):
        if isinstance(backend, Backend):
            backend.launcher.forget_plans()


def write(path: Path, identity: str) -> None:
    """Writes all of that device's plans. The old file stays whole until the new one is."""
    entries = [
        {"problem": problem._asdict(), "plan": plan.settings, "speed_up": plan.speed_up}
        for problem, plan in tuned.plans.get(identity, {}).items()
    ]
    content = {"format": FORMAT, "bnkernels": __version__, "device": identity, "plans": entries}
    path = path.resolve()
    beside = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with beside.open("x") as file:
            json.dump(content, file, indent=1)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        beside.replace(path)
    finally:
        beside.unlink(missing_ok=True)


def _like(value: Any, model: dict[str, Any], what: str) -> dict[str, Any]:
    """The value, if it has the model's keys, with values of the same types."""
    if not isinstance(value, dict) or value.keys() != model.keys():
        raise ValueError(f"{what} must have exactly the keys {', '.join(model)}")
    for name, own in value.items():
        wanted = type(model[name])
        if type(own) is not wanted and (type(own), wanted) != (int, float):
            raise ValueError(f"{name} must be of type {wanted.__name__}, but is {own!r:.40}")
        if type(own) is int and not (0 if name == "extra_rows" else 1) <= own < 2**56:
            raise ValueError(f"{name} is out of range")
    return value


def _fields_in(
    stored: dict[str, Any], example: dict[str, Any], keys: dict[str, str], what: str
) -> dict[str, Any]:
    """The fields that `example` has. `keys` has the file's own names for some of them."""
    newer = {name: value for name, value in _NEWER_FIELDS.items() if name in example}
    stored = _like(newer | stored, {keys.get(name, name): example[name] for name in example}, what)
    return {name: stored[keys.get(name, name)] for name in example}


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is too large: a plans file has at most {MOST_BYTES >> 20} MB")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut short, or is not JSON: {error}") from None
    number = content.get("format") if isinstance(content, dict) else None
    if type(number) is int and number > FORMAT:
        raise ValueError(f"it has format {number}, which is newer than {FORMAT}: upgrade bnkernels")
    return _like(content, {"format": 1, "bnkernels": "", "device": "", "plans": []}, "a plans file")


def _parse(entry: Any, backend: Backend, keys: dict[str, str]) -> dict[Problem, Tuned]:
    """The entry's plan, unless it was tuned for earlier kernels and these cannot run it."""
    entry, device = _like(entry, _ENTRY, "it"), backend.describe()
    example = Problem(1, 1, 1, 1)._asdict()
    problem = Problem(**_fields_in(entry["problem"], example, keys, "its problem"))
    if (
        problem.itemsize not in _DTYPES
        or problem.values % problem.plane
        or problem.channels % problem.group_channels
        or problem.extra_rows >= problem.outer
    ):
        raise ValueError("its problem describes no tensor")
    usual = settings_of(choose(problem, device))
    plan = Tuned(_fields_in(entry["plan"], usual, keys, "its plan"), entry["speed_up"])
    is_old = keys is _OLD_KEYS
    if is_old and isinstance(device, Gpu) and is_outdated(plan.settings, problem, device):
        return {}
    check_plan(backend, problem, plan)
    return {problem: plan}


def _present() -> dict[str, Backend]:
    """The devices at hand. Of the cards only the current one, since asking makes a context."""
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    backends = (native.backends[device] for device in devices)
    return {backend.identity(): backend for backend in backends if isinstance(backend, Backend)}


def load_plans(path: str | os.PathLike[str]) -> None:
    """Puts the plans that `tune` wrote in force, for the rest of this process.

    A file for another device is left out, with a warning. The current card, or the CPU with its
    current number of threads, must be like the one that was tuned. Where an older release's plan
    no longer suits the kernels, the dispatcher's is used.

    Args:
        path: The file.

    Raises:
        ValueError: Names what is wrong with the file. No plan has then changed.
    """
    where, plans = f"cannot load plans from {path}", dict[Problem, Tuned]()
    try:
        content = _read(Path(path))
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    identity, present = content["device"], _present()
    if identity not in present:
        here = " and ".join(present) or "no device"
        why = f"they are for {identity}, but the kernels run on {here}"
        warnings.warn(f"bnkernels: the plans in {path} are left out: {why}", stacklevel=2)
        return
    keys = _OLD_KEYS if content["format"] < 4 else {}
    for number, entry in enumerate(content["plans"], 1):
        try:
            plans |= _parse(entry, present[identity], keys)
        except (ValueError, RuntimeError) as error:
            cause = str(error).removeprefix("bnkernels: plan: ")
            cause = re.sub(r"\w+", lambda word: keys.get(word[0], word[0]), cause)
            raise ValueError(f"{where}: plan {number} is refused: {cause}") from None
    install(identity, tuned.plans.get(identity, {}) | plans)
