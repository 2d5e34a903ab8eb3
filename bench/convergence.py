"""Trains a small network on Fashion-MNIST with each batch norm, and compares them with stock's.

Exits with 0 if all our arms match stock and the faulty control does not, and with 1 otherwise.
At the largest batch, ghost batch norm is also compared with a loop of stock layers.
Under torchrun it compares synchronised layers with one process at the whole batch size.
"""

import itertools
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import fashion_mnist
from common import Parser, positive, pyplot, save
from fashion_mnist import Split
from training import ARMS, CONTROL, GHOST, GHOST_SIZE, LOOP, STOCK, SYNCHRONISED, train

Run = dict[str, Any]
DEVIATIONS = 3  # of stock's final accuracy over seeds, which make the margin
FIRST_STEPS = 1e-3  # relative difference allowed in the first losses, before rounding has grown
MOST_LOSS = 3  # that the plot shows


def judge(runs: list[Run]) -> dict[str, Any]:
    def select(arm: str, batch: int) -> list[Run]:
        return [run for run in runs if (run["arm"], run["batch"]) == (arm, batch)]

    def finals(arm: str, batch: int) -> list[float]:
        return [run["accuracy"][-1] for run in select(arm, batch)]

    batches, arms = (list(dict.fromkeys(run[key] for run in runs)) for key in ("batch", "arm"))
    variance = statistics.mean(statistics.variance(finals(STOCK, batch)) for batch in batches)
    margin = DEVIATIONS * math.sqrt(variance)
    verdicts = []
    for batch, arm in itertools.product(batches, arms):
        if not select(arm, batch):
            continue
        accuracy = statistics.mean(finals(arm, batch))
        peer = LOOP if arm in (LOOP, GHOST) else STOCK
        gap = accuracy - statistics.mean(finals(peer, batch))
        drifts = [
            abs(loss / stock_loss - 1)
            for run, stock in zip(select(arm, batch), select(peer, batch))
            for loss, stock_loss in zip(run["first_losses"], stock["first_losses"])
        ]
        flagged = abs(gap) > margin
        if arm != CONTROL:  # the control must show in the outcome itself
            flagged = flagged or not all(drift <= FIRST_STEPS for drift in drifts)
        verdicts.append(
            {"batch": batch, "arm": arm, "accuracy": round(accuracy, 2), "gap": round(gap, 2)}
            | {"first_steps": float(f"{max(drifts):.1e}"), "flagged": flagged}
        )
    passed = all(verdict["flagged"] == (verdict["arm"] == CONTROL) for verdict in verdicts)
    return {"passed": passed, "margin": round(margin, 2), "arms": verdicts}


def report(summary: dict[str, Any]) -> None:
    print(f"\n{'batch':>5}  {'arm':18} accuracy  to stock  first steps")
    for row in summary["arms"]:
        verdict = "FLAGGED" if row["flagged"] else "" if row["arm"] in (STOCK, LOOP) else "matches"
        print(
            f"{row['batch']:5}  {row['arm']:18} {row['accuracy']:7.2f}%  {row['gap']:+8.2f}  "
            f"{row['first_steps']:11.1e}  {verdict}"
        )
    print(f"The margin is {summary['margin']} points: {DEVIATIONS} deviations of stock over seeds.")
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
    options = parser.parse()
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
    if seeds < 2:
        parser.error("--seeds must be at least 2, since the margin is stock's spread over seeds")
    if not 2 <= min(batches) <= max(batches) <= len(data.labels):
        parser.error(f"--batch-sizes must give from 2 to {len(data.labels)} images a step")
    if options.device.type == "cuda":
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False

    arms = [arm for arm in ARMS if arm != SYNCHRONISED]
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
            run = train(arm, seed, batch, epochs, data, test)
        if mine:
            runs.append(run)
            print(
                f"[{number + 1}/{len(jobs)}, {time.monotonic() - start:.0f} s] {arm}, "
                f"batch {batch}, seed {seed}: {run['accuracy'][-1]:.2f}%",
                flush=True,
            )
    if processes > 1:
        shares: list[Any] = [None] * processes
        dist.all_gather_object(shares, runs)
        runs = sorted(
            itertools.chain(*shares), key=lambda r: jobs.index((r["arm"], r["batch"], r["seed"]))
        )
        dist.destroy_process_group()

    summary = judge(runs)
    if rank == 0:
        name = "convergence" if processes == 1 else "convergence-sync"
        report(summary)
        save(options.out / f"{name}.json", options.device, summary, runs)
        plot(runs, options.out / f"{name}.png")
    return 0 if summary["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
