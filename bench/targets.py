"""The speed and memory targets, judged on a benchmark's rows."""

import statistics
from typing import Any

import torch

from cases import Case, cache_bytes
from common import allocations
from contenders import FUSED, steps_for
from timing import race

Row = dict[str, Any]

# The speed-ups over stock of a prototype on an H200: backward, forward, and both with a ReLU.
PROTOTYPE = {
    ("float16", "nchw"): (3.86, 3.44, 4.02),
    ("float16", "nhwc"): (1.21, 1.27, 1.57),
    ("bfloat16", "nchw"): (5.44, 6.86, 6.15),
    ("bfloat16", "nhwc"): (1.61, 2.88, 2.36),
    ("float32", "nchw"): (2.99, 2.65, 3.34),
    ("float32", "nhwc"): (1.07, 1.29, 1.43),
}


def _target(what: str, value: float, sign: str, limit: float) -> Row:
    met = value >= limit if sign == ">=" else value <= limit
    return {"what": what, "measured": round(value, 3), "target": f"{sign} {limit:g}", "met": met}


def mean_speed_ups(rows: list[Row]) -> dict[str, dict[str, float]]:
    """Geometric means, for each type and layout and then for each job."""
    groups: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        for key in (f"{row['dtype']} {row['layout']}", "all"):
            groups.setdefault(key, {}).setdefault(row["job"], []).append(row["speed_up"])
    return {
        key: {job: round(statistics.geometric_mean(values), 2) for job, values in jobs.items()}
        for key, jobs in sorted(groups.items())
    }


def _extra_bytes(case: Case) -> int:
    """What a backward allocates beyond its three gradients."""
    step = steps_for(case, "backward", False, False)["auto"]
    allocated = sum(size for size in allocations(lambda: step(0)) if size > 0)
    return allocated - case.nbytes - 2 * case.weight.nbytes


def _size_targets(device: torch.device, seconds: float) -> list[Row]:
    tiny = steps_for(Case((8, 16, 4, 4), "float32", "nchw", device), "both", False, True)
    times = race(tiny, 64, device, seconds)
    targets = [
        _target(
            "tiny tensor, time over stock's", times["auto"].median / times["stock"].median, "<=", 2
        )
    ]
    batch = 1 + 2 * cache_bytes(device) // (64 * 56 * 56 * 4)
    for layout in ("nchw", "nhwc"):
        cases = {f"{n}": Case((n * batch, 64, 56, 56), "float32", layout, device) for n in (1, 10)}
        steps = {n: steps_for(case, "both", False, False)["auto"] for n, case in cases.items()}
        times = race(steps, 1, device, seconds)
        growth = _extra_bytes(cases["10"]) - _extra_bytes(cases["1"])
        targets += [
            _target(
                f"10× the elements, {layout}: time",
                times["10"].median / times["1"].median,
                "<=",
                12,
            ),
            _target(f"10× the elements, {layout}: more extra bytes", growth, "<=", 0),
        ]
    return targets


def judge(rows: list[Row], device: torch.device, seconds: float) -> list[Row]:
    """`rows` must cover the whole suite and every job."""
    means = mean_speed_ups(rows)
    if device.type == "cuda":
        return [
            _target(f"{job}, {dtype} {layout}", means[key][job], ">=", round(0.9 * figure, 2))
            for (dtype, layout), figures in PROTOTYPE.items()
            for job, figure in zip(("backward", "forward", "relu"), figures)
            if (key := f"{dtype} {layout}") in means
        ]
    single = [row for row in rows if row["job"] in ("forward", "backward")]
    large = [
        row for row in single if row["job"] == "backward" and row["bytes"] > cache_bytes(device)
    ]
    regrets = [row["regret"] for row in single]
    fused = [row["us"]["unfused"] / row["us"]["auto"] for row in rows if row["job"] in FUSED]
    slowest = min(row["speed_up"] for row in single if row["bytes"] >= 100_000)
    return [
        _target("backward, mean speed-up", means["all"]["backward"], ">=", 2.2),
        _target("forward, mean speed-up", means["all"]["forward"], ">=", 1.5),
        _target("least speed-up from 100 KB", slowest, ">=", 0.95),
        *(
            [
                _target(
                    "backward past the cache, over the floor",
                    max(1 / row["floor_share"] for row in large),
                    "<=",
                    1.5,
                )
            ]
            if large
            else []
        ),
        _target("mean regret", statistics.mean(regrets), "<=", 1.03),
        _target("worst regret", max(regrets), "<=", 1.25),
        *(_target(f"{job}, mean speed-up", means["all"][job], ">=", 2.2) for job in FUSED),
        _target("fused, least speed-up over our unfused", min(fused), ">=", 1),
        *_size_targets(device, seconds),
    ]
