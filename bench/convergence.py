"""Trains a small network on Fashion-MNIST with each batch norm, and compares them with stock's.

Exits with 0 if all our arms match stock and the faulty control does not, and with 1 otherwise.
At the largest batch, ghost batch norm is also compared with a loop of stock layers.
With --steps it runs only the first steps, and judges the arms by their losses.
Under torchrun it compares synchronised layers with one process at the whole batch size.
"""

import importlib
import itertools
import math
import os
import statistics
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import fashion_mnist
from common import Parser, mock_mode, positive, pyplot, save
from fashion_mnist import Split
from training import (
    ARMS,
    CONTROL,
    FIRST,
    GHOST,
    GHOST_SIZE,
    LOOP,
    STOCK,
    SYNCHRONISED,
    first_losses,
    train,
)

Run = dict[str, Any]
DEVIATIONS = 3  # of stock's final accuracy over seeds, which make the margin
FIRST_STEPS = 1e-3  # relative difference allowed in the first losses, before rounding has grown
MEAN_LOSS = 0.02  # and with --steps in the mean of all, which rounding moved by up to 0.2%
OURS = [arm for arm in ARMS if arm not in (STOCK, LOOP, CONTROL, SYNCHRONISED)]
MOST_LOSS = 3  # that the plot shows


def _select(runs: list[Run], arm: str, batch: int) -> list[Run]:
    return [run for run in runs if (run["arm"], run["batch"]) == (arm, batch)]


def _beside_peers(runs: list[Run]) -> Iterator[tuple[Run, list[tuple[Run, Run]]]]:
    """For each batch size and arm: the start of its verdict, and each run with its peer's."""
    for batch, arm in sorted(
        {(run["batch"], run["arm"]) for run in runs},
        key=lambda key: (key[0], [*ARMS].index(key[1])),
    ):
        peer = LOOP if arm in (LOOP, GHOST) else STOCK
        pairs = list(zip(_select(runs, arm, batch), _select(runs, peer, batch)))
        losses = (zip(*(run["first_losses"][:FIRST] for run in pair)) for pair in pairs)
        drift = _worst_drift(itertools.chain(*losses))
        yield {"batch": batch, "arm": arm, "first_steps": drift}, pairs


def _worst_drift(pairs: Iterable[tuple[float, float]]) -> float:
    """NaN if any loss is."""
    return float(f"{np.max([abs(own / peer - 1) for own, peer in pairs]):.3g}")


def _summary(verdicts: list[Run], **more: float) -> dict[str, Any]:
    passed = all(verdict["flagged"] == (verdict["arm"] == CONTROL) for verdict in verdicts)
    return {"passed": passed, **more, "arms": verdicts}


def judge(runs: list[Run]) -> dict[str, Any]:
    def finals(runs: Iterable[Run]) -> list[float]:
        return [run["accuracy"][-1] for run in runs]

    stocks = (_select(runs, STOCK, batch) for batch in {run["batch"] for run in runs})
    variance = statistics.mean(statistics.variance(finals(each)) for each in stocks)
    margin, verdicts = DEVIATIONS * math.sqrt(variance), []
    for verdict, pairs in _beside_peers(runs):
        accuracy, of_peer = (statistics.mean(finals(side)) for side in zip(*pairs))
        flagged = abs(gap := accuracy - of_peer) > margin
        if verdict["arm"] != CONTROL:  # the control must show in the outcome itself
            flagged = flagged or not verdict["first_steps"] <= FIRST_STEPS
        found = {"accuracy": round(accuracy, 2), "gap": round(gap, 2), "flagged": flagged}
        verdicts.append(verdict | found)
    return _summary(verdicts, margin=round(margin, 2))


def judge_losses(runs: list[Run]) -> dict[str, Any]:
    verdicts = []
    for verdict, pairs in _beside_peers(runs):
        mean = _worst_drift((sum(a["first_losses"]), sum(b["first_losses"])) for a, b in pairs)
        matches = verdict["first_steps"] <= FIRST_STEPS and mean <= MEAN_LOSS
        verdicts.append(verdict | {"mean_loss": mean, "flagged": not matches})
    return _summary(verdicts)


def report(summary: dict[str, Any]) -> None:
    by_accuracy = "margin" in summary
    heading = "accuracy  to stock" if by_accuracy else "mean loss"
    print(f"\n{'batch':>5}  {'arm':18} {heading}  first steps")
    for row in summary["arms"]:
        verdict = "FLAGGED" if row["flagged"] else "" if row["arm"] in (STOCK, LOOP) else "matches"
        cells = (
            f"{row['accuracy']:7.2f}%  {row['gap']:+8.2f}"
            if by_accuracy
            else f"{row['mean_loss']:9.1e}"
        )
        print(f"{row['batch']:5}  {row['arm']:18} {cells}  {row['first_steps']:11.1e}  {verdict}")
    print(
        f"The margin is {summary['margin']} points: {DEVIATIONS} deviations of stock over seeds."
        if by_accuracy
        else f"The margins are {MEAN_LOSS:g} for the mean loss, and {FIRST_STEPS:g} for the first."
    )
    print(
        "PASS" if summary["passed"] else "FAIL: one of our arms is flagged, or the control is not"
    )


def plot(runs: list[Run], path: Path) -> None:
    batches, arms = (list(dict.fromkeys(run[key] for run in runs)) for key in ("batch", "arm"))
    figure, axes = pyplot().subplots(
        2,
        len(batches),
        figsize=(5 * len(batches), 7),
        squeeze=False,
        sharey="row",
        layout="constrained",
    )
    measures = {"loss": f"training loss, cut at {MOST_LOSS}", "accuracy": "test accuracy, %"}
    for (row, key), (column, batch) in itertools.product(enumerate(measures), enumerate(batches)):
        axis = axes[row, column]
        for arm, marker in zip(arms, "o+x12s4."):
            own = [run[key] for run in runs if (run["arm"], run["batch"]) == (arm, batch)]
            if not own:
                continue
            curves = np.array(own, float)
            if key == "loss":  # a run that diverges would flatten every other curve
                curves = np.fmin(curves, MOST_LOSS)
            epochs = range(1, curves.shape[1] + 1)
            (line,) = axis.plot(
                epochs, np.median(curves, 0), marker=marker, label=arm, color=f"C{arms.index(arm)}"
            )
            axis.fill_between(
                epochs, curves.min(0), curves.max(0), color=line.get_color(), alpha=0.12
            )
        axis.set(title=f"batch {batch}", xlabel="epoch", ylabel=measures[key], xticks=epochs)
    axes[0, -1].legend(title="median and range over seeds")
    figure.savefig(path, dpi=80)


def main() -> int:
    parser = Parser(__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, metavar="DIR")
    parser.add_argument("--quick", action="store_true", help="3 seeds of 2 epochs on 16,384 images")
    parser.add_argument("--batch-sizes", type=positive, nargs="+", help="for each process")
    parser.add_argument("--epochs", type=positive, help="default: 4")
    parser.add_argument("--seeds", type=positive, help="default: 5")
    parser.add_argument("--steps", type=positive, help="run only so many, and judge the losses")
    parser.add_argument(
        "--arms", nargs="+", choices=OURS, default=OURS, help="ours, in one process"
    )
    options = parser.parse(times_kernels=False)
    if not options.steps:
        pyplot()
    processes, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    seeds = options.seeds or (3 if options.quick else 5)
    epochs = options.epochs or (2 if options.quick else 4)
    sizes = options.batch_sizes or [512 // processes, 1024 // processes]
    batches = [size * processes for size in dict.fromkeys(sizes)]
    try:
        data, test = (fashion_mnist.load(options.data, split) for split in ("train", "t10k"))
    except fashion_mnist.DataError as error:
        parser.error(str(error))
    data = Split(*(t[: 16384 if options.quick else None].to(options.device) for t in data))
    test = Split(*(t.to(options.device) for t in test))
    if seeds < 2 and not options.steps:
        parser.error("--seeds must be at least 2, since the margin is stock's spread over seeds")
    if not 2 <= min(batches) <= max(batches) <= len(data.labels):
        parser.error(f"--batch-sizes must give from 2 to {len(data.labels)} images a step")
    most = epochs * (len(data.labels) // max(batches))
    if options.steps and not FIRST <= options.steps <= most:
        parser.error(f"--steps must be from {FIRST}, which the control needs to show, to {most}")
    if mock_mode(options.device) == "no-values":
        parser.error("nothing is computed under --no-values")
    if options.device.type == "cuda":
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False

    warnings.filterwarnings(
        "error", "bnkernels"
    )  # an arm that PyTorch computes would prove nothing
    peers = [STOCK, CONTROL, *[LOOP] * (GHOST in options.arms)]
    arms = [arm for arm in ARMS if arm in (*options.arms, *peers)]
    if processes > 1:
        dist.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
        arms = [STOCK, SYNCHRONISED]
    # The loop would leave a remainder on its own, where ours joins it to the last ghost batch.
    jobs = [
        (arm, batch, seed)
        for arm, batch, seed in itertools.product(arms, batches, range(seeds))
        if arm not in (LOOP, GHOST) or (batch == max(batches) and batch % GHOST_SIZE == 0)
    ]
    runs, start = [], time.monotonic()
    for number, (arm, batch, seed) in enumerate(jobs):
        mine = number % processes == rank  # processes share out the runs that need only one
        if mine or arm == SYNCHRONISED:
            run: Run = {"arm": arm, "batch": batch, "seed": seed}
            if options.steps:
                run["first_losses"] = first_losses(arm, seed, batch, epochs, data, options.steps)
                outcome = f"last loss {run['first_losses'][-1]:.4f}"
            else:
                run |= train(arm, seed, batch, epochs, data, test)
                outcome = f"{run['accuracy'][-1]:.2f}%"
        if mine:
            runs.append(run)
            print(
                f"[{number + 1}/{len(jobs)}, {time.monotonic() - start:.0f} s] {arm}, "
                f"batch {batch}, seed {seed}: {outcome}",
                flush=True,
            )
    if processes > 1:
        shares: list[Any] = [None] * processes
        dist.all_gather_object(shares, runs)
        runs = sorted(
            itertools.chain(*shares), key=lambda r: jobs.index((r["arm"], r["batch"], r["seed"]))
        )
        dist.destroy_process_group()

    summary = judge_losses(runs) if options.steps else judge(runs)
    if rank == 0:
        name = "convergence" + "-sync" * (processes > 1) + "-steps" * bool(options.steps)
        if mock_mode(options.device):
            summary["clustered_launches"] = importlib.import_module(
                "mock_card"
            ).clustered_launches.value
            print(f"{summary['clustered_launches']} launches had thread-block clusters.")
        report(summary)
        save(options.out / f"{name}.json", options.device, summary, runs)
        if not options.steps:
            plot(runs, options.out / f"{name}.png")
    return 0 if summary["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
