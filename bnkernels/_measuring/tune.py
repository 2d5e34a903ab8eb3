"""`tune`: times other plans for the calls that a model makes, and keeps those that are faster."""

import contextlib
import functools
import math
import os
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _dispatch
from .._bounds import BOUNDS
from .._conversion import recomputed
from .._conversion.convert import convert_quietly
from .._dispatch import Problem
from .._dispatch.alternatives import alternatives, settings_of
from .._layers.base import Norm
from .._runtime import native, tuned
from .._runtime.native import Backend
from .._runtime.tuned import Tuned
from .._version import __version__
from . import plan_files, racing
from .calls import Direction, Recorder, Replay
from .cases import Case
from .contenders import JOBS, TRAINING, Contender
from .report import Part, Report, show_progress
from .trial import Step, Trial, explaining_keywords, norms_of

# The best of many is partly the luckiest, so it must then win a final by itself.
HEATS, FINAL = 7, 25  # rounds


@explaining_keywords
def tune(
    model: nn.Module,
    *inputs: Any,
    step: Step | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Report:
    """Times other plans for each shape that a model uses, and puts the faster ones in force.

    A plan is kept only if it matches the float64 reference, and beats the dispatcher's by more than
    the noise. The model, its gradients, the inputs and the random state stay as they were.

    Args:
        model: A converted model. A stock one is tuned for `convert` with and without `fuse=True`.
        inputs: One batch, as the model's positional arguments. Plans are for its exact size.
        step: As in `compare`.
        path: A JSON file to write this device's tuned plans to, for `load_plans`.

    Raises:
        ValueError: The model has no batch norm, or none of them ran our kernels.
        RuntimeError: It cannot be copied, or PyTorch serves its device.
    """
    file = None if path is None else Path(path)
    if file and (file.is_dir() or not file.resolve().parent.is_dir()):  # before the long part
        raise ValueError(f"path must name a file in a folder that exists, but is {file}")
    with torch.inference_mode(False), torch.enable_grad():
        trial = Trial(model, inputs, step)
        backend = native.backends[trial.device]
        if isinstance(backend, str):
            raise RuntimeError(
                f"there is nothing to tune, since PyTorch serves {trial.device}: {backend}"
            )
        with trial.leaving_no_trace():
            directions, notes = _directions_of(trial)
        rows = _tune_all(backend, trial.device, directions)
    identity = backend.identity()
    earlier = {p: plan for p, plan in tuned.plans.get(identity, {}).items() if p not in rows}
    found = {p: Tuned(row["plan"], row["speed_up"]) for p, row in rows.items() if row["plan"]}
    plan_files.install(identity, earlier | found)
    if file:
        plan_files.write(file, identity)
    facts = {"bnkernels": __version__, "device": identity, "path": file and str(file)}
    parts = [*_parts_of(list(rows.values()), file), *notes]
    title = f"Plans for {type(trial.model).__name__} on {identity}"
    return Report(title, parts, facts | {"calls": list(rows.values())})


def _directions_of(trial: Trial) -> tuple[list[Direction], list[str]]:
    show_progress("finding the calls that the model makes")
    recorder, notes = Recorder(trial.device), {}
    recomputed.end(trial.model)  # rebuilding has no plans of its own
    layers = norms_of(trial.model).values()
    is_stock = not any(isinstance(layer, Norm) for layer in layers)
    trains = any(p.requires_grad for p in trial.model.parameters())
    for fuse in (False, True) if is_stock else (None,):
        model = trial.twin()
        if fuse is not None:
            convert_quietly(model, fuse, trial.sync, None)
        for job in JOBS[not trains :]:
            contender = Contender(
                trial, model if job == TRAINING else model.eval(), job, False, False
            )
            with recorder:
                contender.attempt(contender.run, trial.own_inputs())
            if contender.error and (job == TRAINING or not trains):
                raise contender.error
            if contender.failure:
                notes[job] = f"Plans for {job} may be missing, since it failed: {contender.failure}"
    if not recorder.directions:
        raise ValueError(" ".join(["no norm of the model ran our kernels.", *notes.values()]))
    return list(recorder.directions), list(notes.values())


def _tune_all(
    backend: Backend, device: torch.device, directions: list[Direction]
) -> dict[Problem, dict[str, Any]]:
    signatures = list(dict.fromkeys(direction.signature for direction in directions))
    largest = max(math.prod(each.shape) * each.dtype.itemsize for each in signatures)
    rows = {}
    for number, signature in enumerate(signatures, 1):
        show_progress(f"tuning {number} of {len(signatures)}: {signature}")
        case = Case(signature, device)
        # Its copies together take no more memory than the largest layer's input.
        sets = min(racing.sets_for(case.x.nbytes, device), largest // case.x.nbytes)
        for direction in (each for each in directions if each.signature == signature):
            replay = Replay(backend, direction, case, sets)
            if (problem := replay.problem()) not in rows:
                rows[problem] = {"call": str(direction)} | _tune_one(
                    backend, problem, replay, case, sets
                )
            del replay
        del case  # before the next is drawn
    return rows


def _tune_one(
    backend: Backend, problem: Problem, replay: Replay, case: Case, sets: int
) -> dict[str, Any]:
    device = backend.describe()
    plans = [usual := settings_of(_dispatch.choose(problem, device))]
    for settings in alternatives(problem, device, usual):
        with contextlib.suppress(RuntimeError):  # the kernels refuse it
            plan_files.check_plan(backend, problem, Tuned(settings, 1))
            plans.append(settings)
    steps = [
        replay.under(functools.partial(tuned.plan_from, Tuned(settings, 1), device=device))
        for settings in plans
    ]

    def race(indices: Iterable[int], rounds: int) -> dict[int, list[float]]:
        chosen = {index: steps[index] for index in indices}
        return racing.race(chosen, case.x.device, rounds, sets=sets, graphs=True)

    times, ratio, wrong = race(range(len(plans)), HEATS), racing.Ratio(1, 0), 0
    for best in sorted(times, key=lambda index: statistics.median(times[index])):
        if best == 0 or case.error_of(steps[best](0)) <= BOUNDS[case.x.dtype]:
            break
        wrong += 1
    if best:
        times = race((0, best), FINAL)
        ratio = racing.speed_up(times[0], times[best])
    return {
        "tried": len(plans) - 1,
        "outside_the_bounds": wrong,
        "dispatcher_us": 1e6 * statistics.median(times[0]),
        "dispatcher_plan": usual,
        "plan": plans[best] if ratio.is_gain else None,
        "speed_up": round(ratio.median, 3),
        "speed_up_spread": ratio.spread,
    }


def _parts_of(rows: list[dict[str, Any]], file: Path | None) -> list[Part]:
    table = [["Call", "Dispatcher, µs", "Speed-up", "What changed"]]
    for row in (row for row in rows if row["plan"]):
        changes = (f"{k}={v}" for k, v in row["plan"].items() if v != row["dispatcher_plan"][k])
        ratio = f"{row['speed_up']:.2f}× ± {row['speed_up_spread']:.2f}"
        table.append([row["call"], f"{row['dispatcher_us']:.1f}", ratio, ", ".join(changes)])
    summary = (
        f"Tried {sum(row['tried'] for row in rows)} other plans for {len(rows)} kinds of call. For "
        f"{len(table) - 1} of those, one beat the dispatcher's by more than the noise."
    )
    parts: list[Part] = [summary, table] if len(table) > 1 else [summary]
    if wrong := sum(row["outside_the_bounds"] for row in rows):
        parts.append(f"{wrong} plans were dropped, since their results missed the error bounds.")
    if file:
        parts.append(f"Another process gets them from bnkernels.load_plans({str(file)!r}).")
    return parts
