"""Times our layers beside stock PyTorch's and beside the floor, through autograd.

The job both times forward and backward together. So does one that is named for an activation, with
that fused, and add_relu, with a residual too. The job eval times inference.
Exits with 1 on a wrong result. A missed target is reported, and is no error.
"""

import itertools
import math
import os
from argparse import Namespace
from typing import Any

import torch

import bnkernels
import plots
import targets
from cases import DTYPES, LAYOUTS, Case, layouts_of, parse_shape, suite
from common import Parser, device_name, positive, pyplot, save
from contenders import FUSED, PLAIN, SINGLE, TENSORS_MOVED, USUAL_FUSED, VARIANTS, steps_for
from timing import race, speed_up

Row = dict[str, Any]
COLUMNS = ("stock", "auto", *VARIANTS, "unfused", "compiled", "floor")
MAP_CHANNELS = 128


def measure(case: Case, job: str, options: Namespace, check: bool) -> Row:
    steps = steps_for(case, job, options.compile, check, options.functions)
    on_gpu, seconds = case.device.type == "cuda", options.milliseconds / 1000
    with torch.set_grad_enabled(job != "eval"):
        times = race(steps, case.device, seconds, options.rounds, sets=len(case.sets), graphs=True)
        eager = race(steps, case.device, seconds, sets=len(case.sets)) if on_gpu else {}
    us = {name: time.median for name, time in times.items()}
    row: Row = case.labels | {
        "job": job,
        "bytes": case.nbytes,
        "us": us,
        "spread": {name: time.spread for name, time in times.items()},
        "speed_up": speed_up(times["stock"], times["auto"])[1],
        "gb_per_s": round(TENSORS_MOVED[job] * case.nbytes / us["auto"] / 1000, 1),
    }
    if job in PLAIN:
        row["floor_share"] = round(us["floor"] / us["auto"], 3)
    if job in SINGLE:
        row["regret"] = max(speed_up(times["auto"], times[variant])[1] for variant in VARIANTS)
    if on_gpu:
        row["eager_us"] = {name: time.median for name, time in eager.items()}
    return row


def _line(row: Row) -> str:
    label = (
        f"{','.join(map(str, row['shape'])):17} {row['dtype']:8} {row['layout']} {row['job']:10}"
    )
    times = "".join(
        f"{row['us'][name]:10.1f}" if name in row["us"] else " " * 10 for name in COLUMNS
    )
    line = f"{label}{times} {row['spread']['auto']:6.0%} {row['gb_per_s']:7.1f}"
    line += f" {row['speed_up']:7.2f}×"
    if "floor_share" in row:
        line += f" {row['floor_share']:8.2f}"
    if "regret" in row:
        line += f" {row['regret']:6.2f}"
    if "eager_us" in row:
        line += f"  eager: stock {row['eager_us']['stock']}, auto {row['eager_us']['auto']}"
    return line


def measure_map(options: Namespace) -> list[Row]:
    """Both variants' backward over N·H·W and H·W, in float32 NCHW."""
    cells, device = [], options.device
    for values, side in itertools.product([4**k for k in range(3, 10)], (1, 2, 4, 8, 16, 32, 64)):
        if values >= side**2:
            shape = (values // side**2, MAP_CHANNELS, side, side)
            case = Case(shape, "float32", "nchw", device)
            steps = steps_for(case, "backward", False, True)
            forced = {variant: steps[variant] for variant in VARIANTS}
            times = race(
                forced, device, options.milliseconds / 1000, sets=len(case.sets), graphs=True
            )
            variant = bnkernels.explain(shape, device=device).variant
            us = {name: time.median for name, time in times.items()}
            cells.append({"values": values, "plane": side**2, "variant": variant, "us": us})
    return cells


def _parse() -> Namespace:
    parser = Parser(__doc__)
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, help="such as 32,64,56,56 (default: the suite)"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="default: all but float64")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--jobs", nargs="+", choices=PLAIN + FUSED, default=[*PLAIN, *USUAL_FUSED])
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--functions", action="store_true", help="time them, and not the layers")
    parser.add_argument("--rounds", type=positive, default=7, help="the fewest, for each row")
    parser.add_argument("--milliseconds", type=positive, default=500, help="to spend on each row")
    parser.add_argument("--map", action="store_true", help="also map which variant wins where")
    options = parser.parse()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    memory = torch.cuda.mem_get_info()[1] if options.device.type == "cuda" else _host_memory()
    for shape in options.shapes:
        if 24 * 4 * math.prod(shape) > memory:
            parser.error(f"shape {shape} needs more memory than {options.device} has")
    return options


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def main() -> None:
    options = _parse()
    pyplot()
    device, name = options.device, device_name(options.device)
    if device.type == "cuda":  # a graph cannot be captured on the default stream
        torch.cuda.set_stream(torch.cuda.Stream())
    cases = [
        (shape, dtype, layout)
        for shape in options.shapes or suite(device)
        for dtype in options.dtypes or list(DTYPES)[:3]
        for layout in layouts_of(shape, options.layouts)
    ]
    print(f"{name}: median microseconds{' of graph replays' * (device.type == 'cuda')}")
    print(
        " " * 51 + "".join(f"{column.split('_')[0]:>10}" for column in COLUMNS),
        "spread    GB/s speed-up of floor regret",
    )
    rows = []
    for number, labels in enumerate(cases, 1):
        case = Case(*labels, device)
        for index, job in enumerate(options.jobs):
            # Those that train without fusing run the same kernels, so one check serves them.
            check = job not in (*SINGLE, "both") or not {*options.jobs[:index]} & {*SINGLE}
            rows.append(measure(case, job, options, check))
            print(f"{number:3}/{len(cases):<4}", _line(rows[-1]), flush=True)
            save(options.out / "kernels.json", device, None, rows)
        del case

    summary: Row = {"mean_speed_up": targets.mean_speed_ups(rows)}
    for key, means in summary["mean_speed_up"].items():
        print(f"{key:14}", *(f"{job} {mean:5.2f}×" for job, mean in means.items()), sep="  ")
    if not options.shapes:
        summary["targets"] = targets.judge(rows, device, options.milliseconds / 1000)
    else:
        summary["targets"] = list(targets.of_fused(rows)) if device.type == "cpu" else []
    targets.report(summary["targets"])
    plots.speed_ups(rows, name, options.out / "speed-up.png")
    if options.map:
        print("mapping the variants", flush=True)
        cells = measure_map(options)
        title = f"{name}\nbackward, float32 NCHW, C = {MAP_CHANNELS}"
        plots.variant_map(cells, title, options.out / "variant-map.png")
        save(options.out / "variant-map.json", device, {"channels": MAP_CHANNELS}, cells)
    save(options.out / "kernels.json", device, summary, rows)


if __name__ == "__main__":
    main()
