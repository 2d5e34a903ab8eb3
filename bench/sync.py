"""Times SyncBatchNorm beside the unsynchronised layer plus two bare collectives.

Run it with: torchrun --nproc-per-node 2 bench/sync.py
"""

import itertools
import os
from typing import Any

import torch
import torch.distributed as dist

import bnkernels
import targets
from bnkernels._fallback import records
from cases import LAYOUTS, Case, parse_shape
from common import Parser, device_name, positive, save
from timing import race

SHAPES = [(32, 64, 56, 56), (32, 256, 14, 14), (32, 512, 7, 7), (8, 64, 8, 8)]


def measure(case: Case, rounds: int) -> dict[str, Any]:
    channels, device = case.shape[1], case.device
    synchronised = bnkernels.SyncBatchNorm(channels).to(device)
    alone = bnkernels.BatchNorm2d(channels).to(device)
    record = records.new(records.FORWARD, channels, device)

    def step(layer: torch.nn.Module, i: int, collectives: bool) -> None:
        x, _, grad, _ = case.sets[i]
        y = layer(x)
        if collectives:
            records.gather(record, dist.group.WORLD)
        torch.autograd.grad(y, [x, *layer.parameters()], grad)
        if collectives:
            records.gather(record, dist.group.WORLD)

    steps = {
        "synchronised": lambda i: step(synchronised, i, False),
        "alone_and_collectives": lambda i: step(alone, i, True),
        "alone": lambda i: step(alone, i, False),
    }
    # A count of rounds and no deadline, so that every process makes the same calls.
    times = race(steps, device, 0, rounds, sets=min(len(case.sets), 16), repeats=1)
    us = {name: time.median for name, time in times.items()}
    ratio = round(us["synchronised"] / us["alone_and_collectives"], 2)
    spread = {name: time.spread for name, time in times.items()}
    return case.labels | {"us": us, "spread": spread, "ratio": ratio}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, default=SHAPES, help="for each process"
    )
    parser.add_argument("--rounds", type=positive, default=40)
    options = parser.parse()
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        parser.error("needs several processes: torchrun --nproc-per-node 2 bench/sync.py")
    if options.rounds < 2 or any(len(shape) != 4 for shape in options.shapes):
        parser.error("needs at least 2 rounds, and shapes of 4 sizes")
    dist.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
    leads, rows = dist.get_rank() == 0, []
    if leads:
        print(f"{dist.get_world_size()} × {device_name(options.device)}: forward and backward, µs")
    for shape, layout in itertools.product(options.shapes, LAYOUTS):
        rows.append(row := measure(Case(shape, "float32", layout, options.device), options.rounds))
        if leads:
            print(
                f"{shape!s:18} {layout}",
                *(f"{k} {v:8.0f}" for k, v in row["us"].items()),
                f"ratio {row['ratio']}",
                sep="  ",
                flush=True,
            )
    if leads:
        targets.report(verdicts := list(targets.of_sync(rows)))
        summary = {"processes": dist.get_world_size(), "targets": verdicts}
        save(options.out / "sync.json", options.device, summary, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
