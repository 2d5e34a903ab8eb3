"""Every speed and memory target, judged on a benchmark's rows. A miss is reported, not raised."""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bnkernels._measuring.racing import cache_bytes
from cases import SMALL, Case, is_resnet50s, suite_on_gpu
from common import allocations
from contenders import FUSED, PLAIN, SINGLE, steps_for
from timing import race, settle_heap, speed_up

Row = dict[str, Any]

OF_H200 = 0.9  # of the mean speed-up that an H200 had on the same cases: the least on a GPU
# Of a fused layer, beside a mean of 2.2 over all types.
FUSED_LAYERS = {
    ("silu", "float32"): 2.5,
    ("silu", "bfloat16"): 2.3,
    ("relu", "bfloat16"): 2.1,
    **{(job, dtype): 2.2 for job in ("gelu", "hardswish") for dtype in ("float32", "bfloat16")},
}
# With fuse=True in channels-last: the least speed-ups of a training step, and of inference.
FUSED_MODELS = {
    "mobilenet_v2": {"training": 1.15, "inference": 1.05},
    "efficientnet_b0": {"training": 1.2, "inference": 1.05},
    "mobilenet_v3_large": {"training": 1.05, "inference": 1.05},
    "densenet121": {"training": 1.05, "inference": 1.05},
    "small_unet2d": {"training": 1.35},
}
# With recompute(): the most memory kept, and the longest step, over stock's.
RECOMPUTED_MODELS = {
    "mobilenet_v2": (0.40, 1),
    "efficientnet_b0": (0.48, 1 / 1.08),
    "densenet121": (0.58, 1),
    "resnet50": (0.58, 1 / 0.97),
    "resnet152": (0.58, None),
}
MOST_PEAK = {"resnet50": 0.68, "resnet152": 0.66}
# Group norm with a SiLU, in both directions: the least mean speed-up.
GROUP_NORM = {"float32 nchw": 1.8, "float32 nhwc": 2.4, "bfloat16 nchw": 2.0, "bfloat16 nhwc": 4.5}
# The most memory that the recipes' models keep with recompute=True, over stock's.
RECIPES = {
    "AutoencoderKL": 0.56,
    "UNet2DModel": 0.58,
    "SegResNet": 0.62,
    "Stable Diffusion's VAE": 0.35,
    "ResNet-50": 0.63,
    "BiT": 0.30,
    "MLP": 0.60,
}
HOST_BOUND = {"converted": 0.95, "fused": 1.05, "recomputed": 0.80, "fused, in eval": 1.15}
ISSUING = {"fused": 1.08, "recomputed": 0.90}  # real networks on the mock card
ONE_LAYER = {
    "both operators over two eager forwards": 2,
    "a masked layer over an unmasked one": 1.2,
}


def target(what: str, value: float, sign: str, limit: float) -> Row:
    met = value >= limit if sign == ">=" else value <= limit
    return {"what": what, "measured": round(value, 3), "target": f"{sign} {limit:.3g}", "met": met}


def report(targets: list[Row]) -> None:
    for row in targets:
        verdict = "met" if row["met"] else "MISSED"
        print(f"{row['what']:50} {row['measured']:8.2f} {row['target']:8} {verdict}")


def means(rows: list[Row], of: str = "speed_up") -> dict[str, dict[str, float]]:
    """Geometric means, for each type and layout and then for each job."""
    groups: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        for key in (f"{row['dtype']} {row['layout']}", "all"):
            groups.setdefault(key, {}).setdefault(row["job"], []).append(row[of])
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
    targets = []
    batch = 1 + 2 * cache_bytes(device) // (64 * 56 * 56 * 4)
    for layout in ("nchw", "nhwc"):
        cases = {f"{n}": Case((n * batch, 64, 56, 56), "float32", layout, device) for n in (1, 10)}
        steps = {n: steps_for(case, "both", False, False)["auto"] for n, case in cases.items()}
        settle_heap(steps.values())
        times = race(steps, device, seconds)
        growth = _extra_bytes(cases["10"]) - _extra_bytes(cases["1"])
        targets += [
            target(
                f"10× the elements, {layout}: time",
                speed_up(times["10"], times["1"])[1],
                "<=",
                12,
            ),
            target(f"10× the elements, {layout}: more extra bytes", growth, "<=", 0),
        ]
    return targets


def _cpu_targets(rows: list[Row], cache: int) -> Iterator[Row]:
    def of(*jobs: str) -> list[Row]:
        return [row for row in rows if row["job"] in jobs]

    def mean(chosen: Iterable[Row]) -> float:
        return statistics.geometric_mean(row["speed_up"] for row in chosen)

    if plain := of(*PLAIN):
        yield target("any row, least speed-up", min(r["speed_up"] for r in plain), ">=", 0.95)
    if whole := of("both", "eval"):
        yield target(
            "training or eval, least speed-up", min(r["speed_up"] for r in whole), ">=", 0.97
        )
        small = mean(row for row in whole if row["bytes"] < 2**20)
        yield target("training and eval under 1 MB, mean speed-up", small, ">=", 1.25)
    for layout, least in (("nchw", 2.3), ("nhwc", 1.8)):
        layers = [
            row
            for row in of("both")
            if is_resnet50s(row["shape"])
            and row["layout"] == layout
            and row["dtype"] in ("float32", "bfloat16")
        ]
        if layers:
            yield target(f"ResNet-50's layers, {layout}, mean speed-up", mean(layers), ">=", least)
    # The remaining targets were set for the large shapes.
    rows, regrets = [r for r in rows if r["shape"] not in SMALL], [r["regret"] for r in of(*SINGLE)]
    for job, least in {"backward": 2.2, "forward": 1.5}.items():
        if of(job):
            yield target(f"{job}, mean speed-up", mean(of(job)), ">=", least)
    if large := [1 / row["floor_share"] for row in of("backward") if row["bytes"] > cache]:
        yield target("backward past the cache, over the floor", max(large), "<=", 1.5)
    if regrets:
        yield target("mean regret", statistics.mean(regrets), "<=", 1.03)
        yield target("worst regret", max(regrets), "<=", 1.25)
    yield from _of_fused(rows)


def _of_fused(rows: list[Row]) -> Iterator[Row]:
    """On the CPU, for whichever shapes were timed."""
    for job in FUSED:
        if speed_ups := [row["speed_up"] for row in rows if row["job"] == job]:
            yield target(f"{job}, mean speed-up", statistics.geometric_mean(speed_ups), ">=", 2.2)
    for kind, least in FUSED_LAYERS.items():
        if speed_ups := [row["speed_up"] for row in rows if (row["job"], row["dtype"]) == kind]:
            mean = statistics.geometric_mean(speed_ups)
            yield target(f"{' in '.join(kind)}, mean speed-up", mean, ">=", least)
    if gains := [row["us"]["unfused"] / row["us"]["auto"] for row in rows if row["job"] in FUSED]:
        yield target("fused, least speed-up over our unfused", min(gains), ">=", 1)


def of_layers(rows: list[Row], options: Any) -> Iterator[Row]:
    """A target whose job was not run is left out, and so are most for shapes that were named."""
    device, kind = options.device, options.kind
    if device.type != "cpu":
        suite, shares = suite_on_gpu(kind), []
        for row in rows:
            if then := suite.get((row["shape"], row["dtype"], row["layout"], row["job"])):
                shares.append(row | {"speed_up": row["speed_up"] / then})
        for key, jobs in means(shares).items():
            for job, share in jobs.items():
                yield target(f"{job}, {key}: of the H200's speed-up", share, ">=", OF_H200)
    elif kind.name != "batch":
        yield from _of_groups(rows) if kind.name == "group" else _of_other_kinds(rows, kind.name)
    elif options.shapes:
        yield from _of_fused(rows)
    else:
        yield from _cpu_targets(rows, cache_bytes(device))
        yield from _size_targets(device, options.milliseconds / 1000)


def of_models(rows: list[Row], finder_costs: dict[str, float]) -> Iterator[Row]:
    for block, cost in finder_costs.items():
        yield target(f"µs to find the fusions of {block}", cost, "<=", 10)
    inference = [row["speed_up"] for row in rows if row["job"] == "inference"]
    if inference:
        least = min(speed_ups[arm] for speed_ups in inference for arm in ("ours", "fused"))
        yield target("inference, least speed-up", least, ">=", 0.99)
    for row in rows:
        network, job, speed_ups = row["network"], row["job"], row.get("speed_up", {})
        if job in (wanted := FUSED_MODELS.get(network, {})) and row["layout"] == "nhwc":
            yield target(f"{network}, fused {job}", speed_ups["fused"], ">=", wanted[job])
        elif network.startswith("chain") and "recomputed, compiled" in row.get("peak_mb", {}):
            peak = row["peak_mb"]["recomputed, compiled"] / row["peak_mb"]["recomputed"]
            yield target(f"{network}, recomputed: peak if compiled, over eager", peak, "<=", 1.15)
        elif job == "memory" and network in RECOMPUTED_MODELS:
            name, kept = f"{network} {row['layout']}, recomputed", row["kept_mb"]
            most_kept, longest = RECOMPUTED_MODELS[network]
            yield target(f"{name}: kept", kept["recomputed"] / kept["stock"], "<=", most_kept)
            if network in MOST_PEAK:
                peak = row["peak_mb"]["recomputed"] / row["peak_mb"]["stock"]
                yield target(f"{name}: peak", peak, "<=", MOST_PEAK[network])
            if network == "resnet50" and "rebuilt" in row:
                yield target(f"{name}: rebuilt", row["rebuilt"]["recomputed"], "<=", 1)
            if network == "resnet50" and "fused, compiled" in (moved := row.get("traffic_mb", {})):
                share = moved["fused, compiled"] / moved["stock, compiled"]
                yield target(
                    f"{network}, compiled: traffic over compiled stock's", share, "<=", 0.97
                )
            if (compiled := "recomputed, compiled") in kept:
                yield target(
                    f"{name}: kept if compiled, over eager",
                    kept[compiled] / kept["recomputed"],
                    "<=",
                    1.1,
                )
            if compiled in speed_ups and network == "mobilenet_v2":
                gain = speed_ups[compiled] / speed_ups["stock, compiled"]
                yield target(f"{name}: compiled, over compiled stock", gain, ">=", 1)
            if speed_ups and longest:  # the mock card has no times
                yield target(f"{name}: time", 1 / speed_ups["recomputed"], "<=", longest)
        elif job == "host" and network != "tiny resnet50":
            for arm, least in ISSUING.items():
                yield target(f"{network}, host speed, {arm}", speed_ups[arm], ">=", least)
        elif job == "host":
            for arm, least in HOST_BOUND.items():
                yield target(f"host-bound, {arm}", speed_ups[arm], ">=", least)


def of_one_layer(ratios: dict[str, float]) -> list[Row]:
    return [target(f"host time, {name}", ratios[name], "<=", ONE_LAYER[name]) for name in ratios]


def _of_other_kinds(rows: list[Row], kind: str) -> Iterator[Row]:
    rows = [row for row in rows if row["dtype"] == "float32"]
    for layout, least in (("nchw", 3.5), ("nhwc", 6)) if kind == "instance" else ():
        if each := [row["speed_up"] for row in rows if row["layout"] == layout]:
            mean = statistics.geometric_mean(each)
            yield target(f"instance norm, {layout}, mean", mean, ">=", least)
            yield target(f"instance norm, {layout}, least", min(each), ">=", least)
    for row in rows[:1]:  # the others are for the first shape
        if kind == "ghost":
            yield target("ghost batches, speed-up", row["speed_up"], ">=", 6)
        if "by hand" in row["over"]:
            yield target("masked, time over unmasked", 1 / row["over"]["unmasked"], "<=", 1.3)
            yield target("masked, speed-up over gathering", row["over"]["by hand"], ">=", 3.5)


def of_changing_shapes(rows: list[Row]) -> Iterator[Row]:
    *layers, unrolled = rows
    for row in layers:
        yield target(f"a new shape in each step, {row['job']}", row["speed_up"][1], ">=", 1.1)
    growth = unrolled["time_of_ten_times_the_calls"][1]
    yield target("10× the calls under recompute(): time", growth, "<=", 15)


def of_sync(rows: list[Row]) -> Iterator[Row]:
    worst = max(row["ratio"] for row in rows)
    yield target("synchronised, worst time over the peer's", worst, "<=", 1.3)


def _of_groups(rows: list[Row]) -> Iterator[Row]:
    for key, jobs in means(rows).items():
        for job, least in (("silu", GROUP_NORM.get(key, 0)), ("eval_silu", 1.7)):
            if job in jobs and key in GROUP_NORM:
                yield target(f"group norm, {job}, {key}, mean speed-up", jobs[job], ">=", least)
    if plain := [row["speed_up"] for row in rows if row["job"] == "both"]:
        yield target("group norm, no activation, least speed-up", min(plain), ">=", 0.95)


def of_random_groups(rows: list[Row]) -> Iterator[Row]:
    yield target("any group norm, most memory kept", max(row["kept"] for row in rows), "<=", 1.1)
    if large := [row["speed_up"] for row in rows if row["bytes"] > 2**20]:
        yield target("any group norm over 1 MB, least speed-up", min(large), ">=", 0.8)


def of_recipes(rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        if (name := row["model"]) in RECIPES:
            kept = row["kept_mb"]["recomputed"] / row["kept_mb"]["stock"]
            yield target(f"{name}: kept", kept, "<=", RECIPES[name])
