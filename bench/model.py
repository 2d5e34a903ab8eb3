"""Times whole models, whose contenders take turns. A speed-up is the median of those rounds.

The training job races stock layers, ours, ours fused, and those with recompute(). It gives each
step's memory, and on a GPU its kernels' time. The inference job races the first three at batch 1.
The memory job races stock, fused, recompute() and torch.utils.checkpoint, and draws a plot.
The host job times a network of its own, whose tensors are too small to count.
Under `tools/on_mock_card --no-values` the last two jobs run. The memory job is then not timed, but
counts each step's launches, its traffic outside convolutions, and the share of outputs that it
rebuilds. The host job times the other networks too."""

import contextlib
import copy
import functools
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import optimization
from torch.nn.modules.batchnorm import _BatchNorm

import bnkernels
import host
import memory
import networks
import plots
import targets
from cases import LAYOUTS
from common import Parser, device_name, mock_mode, positive, pyplot, save
from networks import Bottleneck
from steps import TrainingStep, autocast, logits, model_and_images
from timing import Step, race, speed_up

Row = dict[str, Any]
ARMS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "stock": lambda model: model,
    "ours": bnkernels.convert,
    "fused": lambda model: bnkernels.convert(model, fuse=True),
}


def _timed(steps: Mapping[str, Step], options: Any) -> Row:
    times = race(steps, options.device, options.seconds)
    quartiles = {arm: speed_up(times["stock"], times[arm]) for arm in steps if arm != "stock"}
    return {
        "ms": {arm: round(time.median / 1000, 1) for arm, time in times.items()},
        "speed_up": {arm: median for arm, (_, median, _) in quartiles.items()},
        "quartiles": {arm: [low, high] for arm, (low, _, high) in quartiles.items()},
        "rounds": len(times["stock"].samples),
    }


def _take_first_steps(steps: dict[str, TrainingStep], options: Any) -> None:
    losses = {}
    for arm, step in steps.items():
        torch.manual_seed(0)  # for dropout
        losses[arm] = float(step())
    tolerance = 5e-2 if options.autocast else 1e-3
    if not all(abs(loss / losses["stock"] - 1) <= tolerance for loss in losses.values()):
        sys.exit(f"the first losses differ: {losses}")


def _training(
    arms: tuple[str, ...], compiled: tuple[str, ...], model: nn.Module, images: Tensor, options: Any
) -> Row:
    steps = {
        arm: memory.step_of(arm, copy.deepcopy(model), images, options)
        for arm in arms + compiled * options.compile
    }
    row: Row = {"batch": len(images)}
    if mock_mode(options.device):
        for arm, step in steps.items():
            for name, count in memory.mock_counts(step).items():
                row.setdefault(name, {})[arm] = count
    else:
        _take_first_steps(steps, options)
        memory.check_bits(steps)
        row |= _timed(steps, options)
        if images.is_cuda:
            row["kernel_ms"] = {arm: step.kernel_milliseconds() for arm, step in steps.items()}
    return row | {
        "kept_mb": {arm: step.kept_megabytes() for arm, step in steps.items()},
        "peak_mb": {arm: step.peak_megabytes() for arm, step in steps.items()},
    }


def _keep_values_in_range(model: nn.Module, images: Tensor) -> None:
    """With their first running statistics, a random network's values shrink from layer to layer
    until float16 holds only zeros. So each layer divides by its input's root mean square.
    Subtracting the means too would make it amplify rounding."""

    def fit(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        layer.running_var.fill_(inputs[0].square().mean())

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(fit))
        model.eval()(images)


def _inference(model: nn.Module, images: Tensor, options: Any) -> Row:
    _keep_values_in_range(model, images[:1])

    def step_of(change: Callable[[nn.Module], nn.Module]) -> Step:
        # The arms share their tensors, since where weights lie in memory changes the time too.
        shared = {id(t): t for t in (*model.parameters(), *model.buffers())}
        own, image = change(copy.deepcopy(model, shared)).eval(), images[:1]
        return lambda _: own(image)

    arms = ARMS | ({"folded": optimization.fuse} if options.fold else {})
    steps = {arm: step_of(change) for arm, change in arms.items()}
    with torch.no_grad(), autocast(options):
        want = logits(copy.deepcopy(model).double()(images[:1].double()))
        errors = {
            arm: float((logits(step(0)) - want).abs().max() / want.abs().max())
            for arm, step in steps.items()
        }
        # Stock's own error shows what autocast or TF32 costs. Outputs that are all zero have 1.
        if not all(error <= 2 * errors["stock"] + 1e-5 < 0.5 for error in errors.values()):
            sys.exit(f"the outputs in eval are this far from float64's: {errors}")
        return _timed(steps, options) | {"batch": 1}


JOBS: dict[str, Callable[[nn.Module, Tensor, Any], Row]] = {
    "training": functools.partial(
        _training, (*ARMS, "recomputed"), ("stock, compiled", "fused, compiled")
    ),
    "inference": _inference,
    "memory": functools.partial(_training, memory.ARMS, memory.COMPILED_ARMS),
    "host": host.of_network,
}


def measure(network: str, layout: str, job: str, options: Any) -> Row:
    row = {"network": network, "from": networks.source_of(network), "layout": layout, "job": job}
    row |= JOBS[job](*model_and_images(network, layout, options), options)
    if job == "memory" and options.process_peak:
        return row | {"process_mb": memory.process_megabytes(network, layout, options)}
    return row


def _line(row: Row) -> str:
    cells = [f"{row['network']} ({row['from']})".ljust(27), row["layout"], row["job"].ljust(9)]
    if "ms" in row:
        cells.append(f"stock {row['ms']['stock']:7.1f} ms")
    if "launches" in row:
        cells += [f"{n} {' '.join(map(str, row[n].values()))}" for n in ("launches", "rebuilt")]
    for arm, (low, high) in row.get("quartiles", {}).items():
        cells.append(f"{arm} {row['speed_up'][arm]:.3f}× ({low:.2f} to {high:.2f})")
    if "kernel_ms" in row:
        cells.append(f"kernels ms {' '.join(map(str, row['kernel_ms'].values()))}")
    for kind in ("traffic", "kept", "peak", "process"):
        if megabytes := row.get(f"{kind}_mb"):
            cells.append(f"{kind} MB {' '.join(f'{mb:.0f}' for mb in megabytes.values())}")
    return "  ".join(cells)


def finder_cost(device: torch.device, channels: int) -> float:
    """Microseconds that `fuse=True` adds to a call of one residual block. The peer is the block
    fused by hand. Its convolutions are real, but the tensors are tiny. Unless there are 8
    channels, its shortcut has a convolution and a batch norm."""

    class ByHand(Bottleneck):
        def forward(self, x: Tensor) -> Tensor:
            y = self.mix_norm(self.mix(self.reduce_norm(self.reduce(x))))
            return self.expand_norm(self.expand(y), x if self.skip is None else self.skip(x))

    found, by_hand = (
        bnkernels.convert(Bottleneck(channels, 2, 1), fuse=True),
        bnkernels.convert(ByHand(channels, 2, 1)),
    )
    for layer in by_hand.children():
        if isinstance(layer, bnkernels.BatchNorm2d):
            layer.activation = "relu"
    x = torch.randn(2, channels, 2, 2, device=device)
    found, by_hand = found.to(device), by_hand.to(device)
    times = race({"found": lambda _: found(x), "by hand": lambda _: by_hand(x)}, device, 2)
    rounds = zip(times["found"].samples, times["by hand"].samples)
    return round(statistics.median(a - b for a, b in rounds), 1)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "--networks",
        nargs="+",
        help=f"torchvision's or timm's names, timm/NAME, or {', '.join(networks.BUILT_IN)}",
    )
    parser.add_argument("--jobs", nargs="+", choices=JOBS, help="default: all")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument(
        "--batch", type=positive, help="in training; default: 8 on the CPU, 128 on a GPU"
    )
    parser.add_argument(
        "--size", type=positive, help="of the images' sides; default: the network's"
    )
    parser.add_argument(
        "--autocast", nargs="?", const="usual", choices=["float16", "bfloat16", "usual"]
    )
    parser.add_argument("--no-optimizer", action="store_true", help="a step is the two directions")
    parser.add_argument(
        "--fold", action="store_true", help="in inference: also fold into convolutions, by torch.fx"
    )
    parser.add_argument(
        "--process-peak", action="store_true", help="in the memory job: of a fresh process for each"
    )
    parser.add_argument("--compile", action="store_true", help="also train under torch.compile")
    parser.add_argument("--seconds", type=positive, default=10, help="to spend on each row")
    options = parser.parse(times_kernels=False)
    mock = mock_mode(options.device)
    possible = ["memory", "host"] if mock else [*JOBS]
    options.jobs = options.jobs or possible
    if mock == "values" or not {*options.jobs} <= {*possible}:
        parser.error("the mock card runs only the jobs memory and host, and needs --no-values")
    if options.batch == 1 and (options.size or 224) <= 32:
        parser.error("--batch 1 with --size up to 32 leaves one value per channel")
    names = options.networks or networks.usual_names()
    try:
        for name in names:
            networks.source_of(name)
    except LookupError as error:
        parser.error(str(error))
    if not mock:
        pyplot()
    print(f"{device_name(options.device)}: speed-ups over stock, with their quartiles")
    rows, path = [], options.out / "model.json"
    jobs = itertools.product(
        names, options.layouts, [j for j in options.jobs if mock or j != "host"]
    )
    runs = [functools.partial(measure, name, layout, job, options) for name, layout, job in jobs]
    if "host" in options.jobs:
        runs.append(functools.partial(host.measure, options.device, options.seconds))
    for run in runs:
        rows.append(run())
        print(_line(rows[-1]), flush=True)
        save(path, options.device, None, rows)
    blocks = {"an ordinary block": 8, "one with a projection": 4}
    costs = {block: finder_cost(options.device, channels) for block, channels in blocks.items()}
    verdicts = list(targets.of_models(rows, costs))
    if mock and "host" in options.jobs:
        verdicts += targets.of_one_layer(host.of_one_layer(options.device))
    if of_memory := [row for row in rows if row["job"] == "memory" and not mock]:
        plots.memory_and_time(of_memory, device_name(options.device), options.out / "memory.png")
    if of_training := [row for row in rows if row["job"] == "training"]:
        records = plots.records_of(of_training, options.autocast or "float32")
        plots.steps(records, device_name(options.device), options.out / "steps.png")
    targets.report(verdicts)
    save(path, options.device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
