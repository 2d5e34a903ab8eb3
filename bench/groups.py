"""Times group norm beside stock's, on the shapes of Stable Diffusion's U-Net and VAE, in 32 groups.

The jobs are both directions with a SiLU, inference with it, and both directions with no activation.
Ours are checked against float64 first."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bnkernels
import targets
from cases import DTYPES, LAYOUTS, Case, Shape, parse_shape
from common import Parser, device_name, positive, save
from layers import check, step_of
from timing import Step, race, settle_heap, speed_up

Row = dict[str, Any]
GROUPS = 32
# The U-Net on a latent of 64×64, with the batch of two that guidance takes.
UNET: list[Shape] = [(2, 320, 64, 64), (2, 960, 64, 64), (2, 640, 32, 32), (2, 1920, 32, 32)]
UNET += [(2, 1280, 16, 16), (2, 2560, 16, 16), (2, 1280, 8, 8)]
# The VAE on one image of 512×512.
VAE: list[Shape] = [(1, 128, 512, 512), (1, 256, 256, 256), (1, 512, 128, 128), (1, 512, 64, 64)]
JOBS = "silu", "inference", "plain"


def _inference(case: Case, _: nn.Module, forward: Callable[[Tensor], Tensor]) -> Step:
    return torch.no_grad()(lambda i: forward(case.sets[i].x))


def measure(job: str, case: Case, options: Any) -> Row:
    has_silu, channels = job != "plain", case.shape[1]
    stock = nn.Sequential(nn.GroupNorm(GROUPS, channels), *[nn.SiLU()] * has_silu).to(case.device)
    ours = bnkernels.GroupNorm(GROUPS, channels, activation="silu" if has_silu else None)
    if job != "inference":  # which has the same forward as the first job
        check(ours.to(case.device), case, 1)
    layers: dict[str, Any] = {"stock": stock, "ours": ours.to(case.device)}
    if case.device.type == "cuda":  # where stock takes no float32 weight beside another type
        stock.to(case.dtype)
    if options.compile and has_silu:
        torch.compiler.reset()
        layers["compiled"] = torch.compile(stock, dynamic=False)
    make = _inference if job == "inference" else step_of
    steps = {name: make(case, layer, layer) for name, layer in layers.items()}
    settle_heap(steps.values(), quiet_rounds=1, most_rounds=8)
    times = race(steps, case.device, options.milliseconds / 1000, sets=len(case.sets))
    low, median, high = speed_up(times["stock"], times["ours"])
    row: Row = {
        "job": job,
        **case.labels,
        "us": {name: time.median for name, time in times.items()},
    }
    if "compiled" in times:
        row["over_compiled"] = speed_up(times["compiled"], times["ours"])[1]
    return row | {"speed_up": median, "quartiles": [low, high]}


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("shapes", nargs="*", type=parse_shape, default=UNET + VAE)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--compile", action="store_true", help="also race compiled stock with SiLU")
    parser.add_argument("--milliseconds", type=positive, default=300, help="to spend on each row")
    options = parser.parse()
    if any(shape[1] % GROUPS for shape in options.shapes):
        parser.error(f"each shape's channels must be a multiple of {GROUPS}")
    print(f"{device_name(options.device)}: speed-ups over stock, with their quartiles")
    rows, path = [], options.out / "groups.json"
    for dtype, layout, shape in itertools.product(options.dtypes, options.layouts, options.shapes):
        case = Case(shape, dtype, layout, options.device)
        for job in options.jobs:
            rows.append(row := measure(job, case, options))
            labels = f"{job:10} {shape!s:20} {dtype:8} {layout}"
            print(
                f"{labels}  {row['speed_up']:5.2f}× {row['quartiles']}  {row['us']} µs", flush=True
            )
            save(path, options.device, None, rows)
    targets.report(verdicts := list(targets.of_groups(rows)))
    save(path, options.device, {"targets": verdicts, "means": targets.mean_speed_ups(rows)}, rows)


if __name__ == "__main__":
    main()
