"""Times instance norm beside stock's, ghost batch norm beside a loop of stock calls, and a U-Net.

A layer's time is that of both directions. Ours are checked against float64 first."""

import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import bnkernels
import targets
from cases import DTYPES, LAYOUTS, Case, Shape, layouts_of
from common import Parser, device_name, positive, save
from layers import check, step_of
from networks import GhostLoop, UNet
from steps import TrainingStep
from timing import race, speed_up

Row = dict[str, Any]
# The levels of a 2-D and of a 3-D U-Net.
INSTANCE: list[Shape] = [(4, 32, 256, 256), (4, 64, 128, 128), (4, 128, 64, 64), (4, 256, 32, 32)]
INSTANCE += [(2, 32, 64, 64, 64), (2, 64, 32, 32, 32), (2, 128, 16, 16, 16)]
GHOST: list[tuple[Shape, int]] = [((16384, 128), 128), ((1024, 64, 7, 7), 32)]
UNETS = {"2-D": (4, 1, 128, 128), "3-D": (2, 1, 32, 32, 32)}


def _raced(job: str, case: Case, size: int, stock: Any, ours: Any, seconds: float) -> Row:
    check(ours.to(case.device), case, size)
    pairs = {"stock": stock.to(case.device), "ours": ours}
    steps = {name: step_of(case, layer, layer) for name, layer in pairs.items()}
    times = race(steps, case.device, seconds, sets=len(case.sets))
    low, median, high = speed_up(times["stock"], times["ours"])
    us = {name: time.median for name, time in times.items()}
    return {"job": job, **case.labels, "us": us, "speed_up": median, "quartiles": [low, high]}


def _instance(options: Any) -> Iterator[Row]:
    for dtype, layout, shape in itertools.product(options.dtypes, LAYOUTS, INSTANCE):
        name, channels = f"InstanceNorm{len(shape) - 2}d", shape[1]
        stock = nn.Sequential(getattr(nn, name)(channels, affine=True), nn.LeakyReLU(inplace=True))
        ours = getattr(bnkernels, name)(channels, affine=True, activation="leaky_relu")
        case = Case(shape, dtype, layout, options.device)
        yield _raced("instance", case, 1, stock, ours, options.seconds)


def _ghost(options: Any) -> Iterator[Row]:
    for dtype, (shape, size) in itertools.product(options.dtypes, GHOST):
        for layout in layouts_of(shape, list(LAYOUTS)):
            name = f"BatchNorm{max(1, len(shape) - 2)}d"
            loop = GhostLoop(getattr(nn, name)(shape[1]), size)
            ours = getattr(bnkernels, name)(shape[1], ghost_size=size)
            case = Case(shape, dtype, layout, options.device)
            yield _raced("ghost", case, size, loop, ours, options.seconds) | {"ghost_size": size}


def _unet_step(model: nn.Module, images: Tensor, **options: bool) -> TrainingStep:
    own = copy.deepcopy(model)
    step = TrainingStep(bnkernels.convert(own, **options) if options else own, images, False)
    step.labels = (images[:, 0] > 0).long()
    return step


def _unet(options: Any) -> Iterator[Row]:
    for (name, shape), layout in itertools.product(UNETS.items(), LAYOUTS):
        torch.manual_seed(0)
        case = Case(shape, "float32", layout, options.device)
        model = UNet(len(shape) - 2).to(options.device, memory_format=case.memory_format)  # type: ignore[call-overload]
        images = case.sets[0].x.detach()
        steps = {
            "stock": _unet_step(model, images),
            "fused": _unet_step(model, images, fuse=True),
            "recomputed": _unet_step(model, images, fuse=True, recompute=True),
        }
        losses = [[float(step()) for _ in range(2)][-1] for step in steps.values()]
        if not max(losses) <= 1.001 * min(losses):
            sys.exit(f"the losses after one step differ: {losses}")
        times = race(steps, options.device, 15 * options.seconds)
        low, median, high = speed_up(times["stock"], times["fused"])
        yield {"job": f"{name} U-Net", **case.labels, "speed_up": median} | {
            "quartiles": [low, high],
            "recomputed": speed_up(times["stock"], times["recomputed"])[1],
            "us": {arm: time.median for arm, time in times.items()},
            "kept_mb": {arm: step.kept_megabytes() for arm, step in steps.items()},
        }


JOBS = {"instance": _instance, "ghost": _ghost, "unet": _unet}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=positive, default=1, help="for a layer; a U-Net gets 15")
    options = parser.parse()
    print(f"{device_name(options.device)}: speed-ups over stock, with their quartiles")
    rows, path = [], options.out / "segments.json"
    for row in itertools.chain.from_iterable(JOBS[job](options) for job in options.jobs):
        rows.append(row)
        labels = f"{row['job']:10} {row['shape']!s:22} {row['dtype']:8} {row['layout']}"
        print(f"{labels}  {row['speed_up']:5.2f}× {row['quartiles']}  {row['us']} µs", flush=True)
        save(path, options.device, None, rows)
    targets.report(verdicts := list(targets.of_segments(rows)))
    save(path, options.device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
