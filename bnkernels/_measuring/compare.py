"""`compare`: what bnkernels does for one model on one device."""

import collections
import functools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from .._conversion.convert import convert_quietly, revert
from .._conversion.derived import blueprint_of
from .._runtime import native
from .._version import __version__
from . import racing
from .advice import COMPILED, CONVERTED, FUSED, RECOMPUTING, STOCK, UNCOMPILED, Advice, advise
from .comparison_text import MEMORY, parts_of
from .contenders import INFERENCE, JOBS, TRAINING, Contender, difference
from .draws import InLogicalOrder
from .report import Report, show_progress
from .serving import watching
from .share import share_of_step
from .summary import OTHER_NORM, PYTORCH, layers_of
from .trial import Step, Trial, explaining_keywords, norms_of, tensors_in

LEAST_ROUNDS, MOST_ROUNDS = 7, 41
SECONDS = {TRAINING: 30, INFERENCE: 10}  # after which no further round starts
LAYOUT_DRAWS = (
    "Dropout draws its random numbers by the layout, which differs from stock's here: our instance "
    "norm keeps channels-last. So the same seed drops other elements, and results were compared "
    "without that, with every draw made as for a contiguous tensor."
)
SMALL_GAP, FAR_BEYOND_ROUNDING = 1e-2, 20  # outputs are far from stock's if they pass both
FAR = (
    "The outputs differ from stock's by {:.0e}, which is far more than rounding explains. Find out "
    "why before you use bnkernels with this model: compare it in float64, and read `summary`."
)
COMPILER_DRAWS = "A compiled dropout draws other random numbers, so such results are not compared."


@explaining_keywords
def compare(
    model: nn.Module, *inputs: Any, step: Step | None = None, compile: bool = False
) -> Report:
    """Races copies of a model with and without bnkernels, and says which to use.

    The model, its gradients, the inputs and the random state stay as they were.

    Args:
        model: A stock or converted model, on the device and in the layout that you will use.
        inputs: One batch, as the model's positional arguments.
        step: `step(model, *inputs)` runs the model that it is given, and returns a loss. Use it for
            keyword inputs, autocast or your own loss. By default every floating output counts.
        compile: Also race the stock, the fused and the recomputed model under `torch.compile`.

    Raises:
        ValueError: The model has no batch norm, none of them ran, or the original's did.
        RuntimeError: It or its inputs cannot be copied.
    """
    with torch.inference_mode(False), torch.enable_grad():
        trial = Trial(model, inputs, step)
        with trial.leaving_no_trace():
            facts = (comparison := _Comparison(trial, compile)).facts()
    title = f"{type(trial.model).__name__} on {facts['device']}, with torch {facts['torch']}"
    return Report(title, parts_of(facts, [*comparison.notes]), facts)


class _Comparison:
    def __init__(self, trial: Trial, compiles: bool) -> None:
        self.trial, trial.model = trial, revert(trial.model)
        names = UNCOMPILED + COMPILED * compiles
        self.rows: dict[str, dict[str, Any]] = {name: dict.fromkeys(MEMORY) for name in names}
        self.layers: dict[str, dict[str, str]] = {"fused": {}, "unfused": {}, "pytorch": {}}
        self.far = 0.0  # the difference from stock, if rounding cannot explain it
        self.share: float | None = None
        self.notes: dict[str, None] = {}  # in order
        # `revert` leaves a class of ours where stock's layer could not do the same.
        self.has_stock = not any(map(blueprint_of, trial.model.modules()))

    def _contender(self, name: str, job: str) -> Contender:
        model = self.trial.twin()
        if not name.startswith(STOCK):
            convert_quietly(model, name != CONVERTED, self.trial.sync, None)
        if job == INFERENCE:
            model.eval()
        return Contender(self.trial, model, job, name in RECOMPUTING, name in COMPILED)

    def _check(self, contenders: dict[str, Contender], job: str) -> None:
        """Runs each once, for its difference from stock."""
        want, stocks_draws = None, list[bool]()
        for name, contender in contenders.items():
            show_progress(f"{job}: checking {name}")
            is_watched = name == FUSED and job == self.jobs[0]
            watch = watching(norms_of(contender.model)) if is_watched else nullcontext()
            is_compiled, draws = contender.callable is not contender.model, InLogicalOrder()
            orders = name == STOCK or (stocks_draws and not is_compiled)
            with watch as seen, self.trial.same_buffers(), draws if orders else nullcontext():
                got = contender.attempt(contender.results)
            if name == STOCK:
                stocks_draws = draws.layouts
            elif got and stocks_draws and (is_compiled or draws.layouts != stocks_draws):
                self.notes[COMPILER_DRAWS if is_compiled else LAYOUT_DRAWS] = None
            if is_watched and got and not seen:
                raise ValueError("no norm ran: step must call the model that it is given")
            if is_watched:
                self._sort_layers(contender.model, seen)
            if name == STOCK and contender.error and job == self.jobs[0]:
                raise contender.error  # the model or the step fails without us
            want = got if name == STOCK else want
            row = self.rows[name][job] = {}
            if got and want and name != STOCK and not (is_compiled and stocks_draws):
                row["difference"] = {
                    key: difference(got[key], want[key]) for key in want if want[key]
                }
                gap = row["difference"].get("outputs") or 0
                if gap > SMALL_GAP and gap > FAR_BEYOND_ROUNDING * self._gap_of_rounding(job, want):
                    self.far = max(gap, self.far)

    def _gap_of_rounding(self, job: str, want: dict[str, Any]) -> float:
        """How far stock's outputs move if each of its norms rounds a little differently."""
        nudged = self._contender(STOCK, job)

        def nudge(_: nn.Module, arguments: Any, keywords: Any, output: Any) -> Any:
            tensors = tensors_in([arguments, keywords, output])
            return output * (1 + max(torch.finfo(tensor.dtype).eps for tensor in tensors))

        for layer in norms_of(nudged.model).values():
            layer.register_forward_hook(nudge, with_kwargs=True)
        with self.trial.same_buffers(), InLogicalOrder():
            got = nudged.attempt(nudged.results)
        return (difference(got["outputs"], want["outputs"]) or 0) if got else math.inf

    def _sort_layers(self, model: nn.Module, seen: Any) -> None:
        for name, row in layers_of(model, seen).items():
            if row["reason"] != OTHER_NORM:
                is_ours = row["converted"] and row["served_by"] != PYTORCH
                fate = "pytorch" if not is_ours else "fused" if row["fused"] else "unfused"
                self.layers[fate][name] = row["fused"] or row["reason"]

    def _time(self, job: str) -> dict[str, list[float]]:
        names = [name for name in self.rows if job == TRAINING or name not in RECOMPUTING]
        contenders = {name: self._contender(name, job) for name in names}
        self._check(contenders, job)
        running = {name: each for name, each in contenders.items() if not each.failure}
        show_progress(f"{job}: timing, for about {SECONDS[job]} seconds or {LEAST_ROUNDS} rounds")
        # Each call's own inputs, made and freed outside the timing.
        batch = collections.deque[Any](maxlen=1)
        times = racing.race(
            {name: functools.partial(_step, each, batch) for name, each in running.items()},
            *(self.trial.device, LEAST_ROUNDS, SECONDS[job]),
            most_rounds=MOST_ROUNDS,
            repeats=1,
            prepare=lambda: batch.append(self.trial.own_inputs()),
        )
        times = {name: samples for name, samples in times.items() if not running[name].failure}
        for name, contender in contenders.items():
            self.rows[name][job] |= (
                _timed(times, name) if name in times else {"failed": contender.failure}
            )
        if job == TRAINING:
            show_progress("measuring the memory, and the norms' share")
            for name, contender in running.items():
                self.rows[name] |= contender.attempt(contender.memory) or {}
            stock = contenders[STOCK]
            stock.failure = "" if STOCK in times else stock.failure
            self.share = stock.attempt(share_of_step, stock)
        return times

    @property
    def jobs(self) -> tuple[str, ...]:
        trains = any(p.requires_grad for p in self.trial.model.parameters())
        return JOBS if trains else (INFERENCE,)

    def facts(self) -> dict[str, Any]:
        times = {job: self._time(job) if job in self.jobs else {} for job in JOBS}
        peaks = {name: row["peak_bytes"] for name, row in self.rows.items() if row["peak_bytes"]}
        advice = advise(times, peaks, self.trial.sync, bool(self.layers["fused"]), self.has_stock)
        return {
            "bnkernels": __version__,
            "torch": str(torch.__version__),
            "device": native.name_of(self.trial.device),
            "contenders": self.rows,
            "batch_norm_share": self.share,
            "layers": self.layers,
            "far_from_stock": self.far or None,
            "advice": (Advice("", FAR.format(self.far)) if self.far else advice)._asdict(),
        }


def _step(contender: Contender, batch: Sequence[Any], _: int) -> None:
    contender.attempt(contender.run, batch[0])


def _timed(times: dict[str, list[float]], name: str) -> dict[str, Any]:
    median, spread = racing.median_and_spread(times[name])
    row: dict[str, Any] = dict(ms=1000 * median, spread_ms=1000 * spread, rounds=len(times[name]))
    if name != STOCK and STOCK in times:
        ratio = racing.speed_up(times[STOCK], times[name])
        verdict = "faster" if ratio.is_gain else "slower" if ratio.is_loss else "no difference"
        row |= {"speed_up": ratio.median, "speed_up_spread": ratio.spread, "verdict": verdict}
    return row
