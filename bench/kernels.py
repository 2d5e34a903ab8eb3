"""Times our layers beside stock PyTorch's and beside the floor, through autograd.

The job both times forward and backward together. So does one that is named for an activation, with
that fused, and add_relu, with a residual too. The jobs whose names start with eval time inference.
For the ghost kind, stock is a loop of its layers. For the masked kind, stock has no mask.
Exits with 1 on a wrong result. A missed target is reported, and is no error.
"""

import functools
import itertools
import math
import os
from argparse import Namespace
from typing import Any

import torch

import bnkernels
import plots
import targets
from bnkernels._measuring.racing import seconds_of
from cases import (
    DTYPES,
    KINDS,
    LAYOUTS,
    Case,
    Kind,
    Shape,
    layouts_of,
    parse_shape,
    suite_on_cpu,
    suite_on_gpu,
)
from common import Parser, device_name, positive, pyplot, save
from contenders import (
    INFERENCE,
    JOBS,
    PLAIN,
    SINGLE,
    TENSORS_MOVED,
    USUAL_FUSED,
    VARIANTS,
    steps_for,
)
from timing import Step, race, settle_heap, speed_up

Row = dict[str, Any]
MAP_CHANNELS = 128
HOPELESS = 5  # a forced variant that takes so many times as long as auto is left out of the race
USUAL_JOBS = {"batch": [*PLAIN, *USUAL_FUSED], "instance": ["leaky_relu"]}
USUAL_JOBS |= {"group": ["silu", "eval_silu", "both"], "ghost": ["both"], "masked": ["both"]}


def _without_hopeless(steps: dict[str, Step], device: torch.device) -> dict[str, Step]:
    """With few tiles, channel-parallel leaves a card idle, and racing it would take minutes."""
    seconds = {
        name: min(seconds_of(functools.partial(steps[name], 0), device) for _ in range(2))
        for name in ("auto", *VARIANTS)
    }
    return {
        name: steps[name] for name in steps if seconds.get(name, 0) <= HOPELESS * seconds["auto"]
    }


def measure(case: Case, job: str, options: Namespace, check: bool) -> Row:
    steps = steps_for(case, job, options.compile, check, options.functions, options.kind)
    on_gpu, seconds = case.device.type == "cuda", options.milliseconds / 1000
    with torch.set_grad_enabled(job not in INFERENCE):
        if not on_gpu:
            settle_heap(steps.values(), quiet_rounds=1, most_rounds=8)
        elif job in SINGLE:
            steps = _without_hopeless(steps, case.device)
        times = race(steps, case.device, seconds, options.rounds, sets=len(case.sets), graphs=True)
        both = {name: steps[name] for name in ("stock", "auto")}
        eager = race(both, case.device, seconds, sets=len(case.sets)) if on_gpu else {}
    us = {name: time.median for name, time in times.items()}
    over = {name: speed_up(time, times["auto"])[1] for name, time in times.items()}
    row: Row = case.labels | {
        "kind": options.kind.name,
        "job": job,
        "bytes": case.nbytes,
        "us": us,
        "spread": {name: time.spread for name, time in times.items()},
        "speed_up": over["stock"],
        "gb_per_s": round(TENSORS_MOVED[job] * case.nbytes / us["auto"] / 1000, 1),
        "floor_share": over["floor"],
        "over": {name: over[name] for name in ("compiled", "unmasked", "by hand") if name in over},
    }
    if job in SINGLE:
        row["regret"] = round(1 / min(over.get(variant, HOPELESS) for variant in VARIANTS), 3)
    if on_gpu:
        row["eager_us"] = {name: time.median for name, time in eager.items()}
    return row


def _line(row: Row) -> str:
    line = f"{','.join(map(str, row['shape'])):17} {row['dtype']:8} {row['layout']} {row['job']:10}"
    line += f" {row['speed_up']:7.2f}× {row['floor_share']:8.2f} {row['spread']['auto']:6.0%}  "
    line += ", ".join(f"{name} {us}" for name, us in row["us"].items())
    return line + (f"; with the host: {row['eager_us']}" if "eager_us" in row else "")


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


def _work(options: Namespace) -> dict[tuple[Shape, str, str], list[str]]:
    """The jobs for each shape, type and layout."""
    dtypes = options.dtypes or list(DTYPES)[:3]
    if options.shapes or options.device.type == "cpu":
        return {
            (shape, dtype, layout): options.jobs or USUAL_JOBS[options.kind.name]
            for shape, dtype in itertools.product(
                options.shapes or suite_on_cpu(options.kind), dtypes
            )
            for layout in layouts_of(shape, options.layouts)
        }
    work: dict[tuple[Shape, str, str], list[str]] = {}
    for shape, dtype, layout, job in suite_on_gpu(options.kind):
        if dtype in dtypes and layout in options.layouts and job in (options.jobs or JOBS):
            work.setdefault((shape, dtype, layout), []).append(job)
    return work


def _parse() -> Namespace:
    parser = Parser(__doc__)
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, help="such as 32,64,56,56 (default: the suite)"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="default: all but float64")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--kind", choices=KINDS, default="batch")
    parser.add_argument("--size", type=positive, default=32, help="groups, or a ghost's samples")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="default: the kind's usual ones")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--functions", action="store_true", help="time them, and not the layers")
    parser.add_argument("--rounds", type=positive, default=7, help="the fewest, for each row")
    parser.add_argument("--milliseconds", type=positive, default=500, help="to spend on each row")
    parser.add_argument("--map", action="store_true", help="also map which variant wins where")
    options = parser.parse()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if options.functions and options.kind != "batch":
        parser.error("--functions is for the batch kind alone")
    options.kind = Kind(options.kind, options.size)
    if not (work := _work(options)):
        parser.error("the suite has no such case, so name the shapes")
    memory = torch.cuda.mem_get_info()[1] if options.device.type == "cuda" else _host_memory()
    for shape, _, _ in work:
        if options.kind.name == "group" and shape[1] % options.size:
            parser.error(f"shape {shape} has no {options.size} groups of equal size")
        if options.kind.name == "instance" and math.prod(shape[2:]) == 1:
            parser.error(f"shape {shape} has no plane to normalise")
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
    work, rows = _work(options), []
    print(f"{name}: median microseconds{' of graph replays' * (device.type == 'cuda')}")
    print(" " * 51, "speed-up of floor spread")
    for number, (labels, jobs) in enumerate(work.items(), 1):
        case = Case(*labels, device)
        for index, job in enumerate(jobs):
            # Those that train without fusing run the same kernels, so one check serves them.
            check = job not in (*SINGLE, "both") or not {*jobs[:index]} & {*SINGLE}
            rows.append(measure(case, job, options, check))
            print(f"{number:3}/{len(work):<4}", _line(rows[-1]), flush=True)
            save(options.out / "kernels.json", device, None, rows)
        del case

    summary: Row = {f"mean_{of}": targets.means(rows, of) for of in ("speed_up", "floor_share")}
    for key, means in summary["mean_speed_up"].items():
        print(f"{key:14}", *(f"{job} {mean:5.2f}×" for job, mean in means.items()), sep="  ")
    summary["targets"] = [*targets.of_layers(rows, options)]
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
