"""`summary`: what each normalisation layer of a model is, and who computes it."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from .._conversion import recomputed
from .._conversion.convert import (
    check_model,
    class_before,
    is_norm_of_any_kind,
    obstacle_to_converting,
)
from .._conversion.fusion.outcomes import Outcome, outcomes_in
from .._kinds import ANY_KIND, NOT_SERVED, is_synchronised, kind_of, takes
from .._layers.base import Norm, is_patched
from .._layers.freezing import frozen_state
from .._torch import COMPILED_FUNCTION, COMPILED_MODULE, COMPILER, NOT_COMPILED
from .report import Part, Report
from .serving import Served, watching
from .trial import Step, Trial, explaining_keywords, norms_of

KERNELS, PYTORCH, NOBODY = "bnkernels", "PyTorch", "not called"
OTHER_NORM = f"it is no {ANY_KIND}"

MOST_ROWS = 30  # beyond which layers that are alike share a row
Row = dict[str, Any]


@explaining_keywords
def summary(model: nn.Module, *inputs: Any, step: Step | None = None) -> Report:
    """Says what each normalisation layer is: converted, fused, frozen, synchronised, or skipped.

    Given inputs or a step, it runs one forward of a copy, and also says who served each layer. The
    model, the inputs and the random state stay as they were.

    Args:
        model: Any module, converted or not, in the mode that you ask about.
        inputs: One batch, as the model's positional arguments.
        step: `step(model, *inputs)` runs the model that it is given. Use it for keyword inputs or
            autocast.
    """
    check_model(model)
    is_compiled = _is_compiled(model) or hasattr(step, COMPILED_FUNCTION)
    model = getattr(model, COMPILED_MODULE, model)
    roots = [model] if is_compiled else filter(_is_compiled, model.modules())
    compiled = {part for root in roots for part in root.modules()}
    runs = (inputs or step is not None) and norms_of(model)
    layers = layers_of(model, _seen_in(model, inputs, step) if runs else None, compiled)
    recomputing = [n or "the model" for n, m in model.named_modules() if recomputed.recomputes(m)]
    parts = _parts_of(layers, recomputing)
    title = f"The normalisation layers of {type(model).__name__}"
    return Report(title, parts, {"layers": layers, "recompute": recomputing})


def _is_compiled(module: nn.Module) -> bool:
    """By `torch.compile` of the module or of its forward, or by its `compile` method."""
    forward = module.forward
    return (
        COMPILED_MODULE in module._modules
        or module._compiled_call_impl is not None
        or (hasattr(forward, COMPILED_FUNCTION) and not hasattr(forward, NOT_COMPILED))
    )


def _layers_in(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name or "the model": module
        for name, module in model.named_modules()
        if is_norm_of_any_kind(module) or isinstance(module, NOT_SERVED)
    }


def _seen_in(model: nn.Module, inputs: tuple[Any, ...], step: Step | None) -> dict[str, Served]:
    trial = Trial(model, inputs, step or (lambda own, *given: own(*given)), keeps_mode=True)
    for module in trial.model.modules():
        if isinstance(module, nn.DataParallel):  # whose replicas would not be watched
            module.device_ids = module.device_ids[:1]
    # What a compiler would change is added afterwards, in far less time than it takes to compile.
    is_loaded = COMPILER in sys.modules
    eagerly = torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()
    with eagerly, trial.protecting() as outside_state, watching(_layers_in(trial.model)) as seen:
        outside_state.run(
            trial.model, functools.partial(trial.step, trial.model, *trial.own_inputs())
        )
    return seen


def layers_of(
    model: nn.Module, seen: dict[str, Served] | None, compiled: Container[nn.Module] = ()
) -> dict[str, Row]:
    outcomes, rows = outcomes_in(model), {}
    for name, layer in _layers_in(model).items():
        before, outcome = class_before(layer), outcomes.get(name)
        has_ghosts = isinstance(layer, Norm) and takes(layer, "ghost_size")
        always_frozen = getattr(kind_of(before), "always_frozen", False)
        rows[name] = row = {
            "class": before.__name__,
            "converted": isinstance(layer, Norm),
            "fused": outcome.text if outcome and outcome.fused else None,
            "frozen": frozen_state(layer) is not None or always_frozen,
            "synchronised": is_synchronised(layer),
            "ghost_size": layer.ghost_size if has_ghosts else None,
            "reason": _why_skipped(layer) if not outcome else "" if outcome.fused else str(outcome),
        }
        served = (seen or {}).get(name)
        if outcome and layer in compiled and (why := _why_not_compiled(layer, served)):
            row |= {"fused": None, "reason": why}
            row |= {} if seen is None else {"served_by": PYTORCH if name in seen else NOBODY}
        elif seen is not None:
            row |= _as_served(layer, outcome, seen[name]) if name in seen else {"served_by": NOBODY}
    return rows


def _why_not_compiled(layer: Any, served: Served | None) -> str:
    """Why PyTorch computes this layer of ours under torch.compile, or nothing."""
    if frozen_state(layer) or not layer._call(None).training:
        return "torch.compile records PyTorch's own operator for a layer that is in eval or frozen"
    if served and served.has_subclass:
        return "under torch.compile, PyTorch computes it for every subclass of Tensor"
    return ""


def _why_skipped(layer: nn.Module) -> str:
    if not is_norm_of_any_kind(layer):
        return OTHER_NORM
    return obstacle_to_converting(layer, False) or "convert(model) would take it"


def _as_served(layer: Any, outcome: Outcome | None, served: Served) -> Row:
    if outcome is None:
        return {"served_by": KERNELS if served.kernels else PYTORCH}
    if served.reason or not served.kernels:
        reason = str(outcome) if is_patched(layer) else served.reason
        return {"served_by": PYTORCH, "fused": None, "reason": reason or "its input was empty"}
    if fusions := sorted("an add and " * adds + name for name, adds in served.kernels if name):
        return {"served_by": KERNELS, "fused": "; ".join(fusions), "reason": ""}
    reason = str(outcome)
    if served.left:
        reason = f"PyTorch applies its {min(served.left)}, whose gradient needs its input"
        reason += outcome.location
    elif outcome.fused:
        reason = f"in this call a condition, or one of fusion's checks, failed{outcome.location}"
    return {"served_by": KERNELS, "fused": None, "reason": reason}


def _state_of(row: Row) -> str:
    states = [name for name in ("converted", "frozen", "synchronised") if row[name]]
    states += [f"ghost batches of {row['ghost_size']}"] * bool(row["ghost_size"])
    return ", ".join(states if row["converted"] else ["skipped", *states])


def _parts_of(layers: dict[str, Row], recomputing: list[str]) -> list[Part]:
    kinds = Counter(row["class"] for row in layers.values() if row["reason"] == OTHER_NORM)
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    text = f"PyTorch computes the kinds that we do not serve: {counts}."
    others: list[Part] = [text] if kinds else []
    layers = {name: row for name, row in layers.items() if row["reason"] != OTHER_NORM}
    if not layers:
        return others or ["It has none that we serve."]
    rows = layers.values()
    is_run = "served_by" in next(iter(rows))
    reasons = dict.fromkeys(row["reason"] for row in rows if row["reason"])
    numbers = {why: number for number, why in enumerate(reasons, 1)}
    table = [["Layer", "Class", "State", "Fused with", *["Served by"] * is_run, "Note"]]
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, row in layers.items():
        cells = [row["class"], _state_of(row), row["fused"] or ""]
        cells += [row["served_by"]] if is_run else []
        own = name if len(layers) <= MOST_ROWS else ""
        alike.setdefault((own, *cells, str(numbers.get(row["reason"], ""))), []).append(name)
    for key, (first, *rest) in alike.items():
        table.append([first + f" and {len(rest)} more" * bool(rest), *key[1:]])
    converted, fused = (sum(bool(row[key]) for row in rows) for key in ("converted", "fused"))
    totals = f"Of {len(layers)} layers, {converted} are converted and {fused} are fused."
    if is_run:
        totals += f" Our kernels served {sum(row['served_by'] == KERNELS for row in rows)}."
    if recomputing:
        totals += f" Each forward of {', '.join(recomputing)} runs under recompute()."
    return [table, *(f"Note {number}: {why}." for why, number in numbers.items()), totals, *others]
