"""Times a training step and its peak memory with stock layers, ours, and ours fused."""

import copy
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bnkernels
from cases import LAYOUTS
from common import Parser, allocations, device_name, positive, save
from networks import Bottleneck, mobilenet, resnet50
from timing import Step, race

NETWORKS = {"resnet50": resnet50, "mobilenet": mobilenet}
ARMS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "stock": lambda model: model,
    "ours": bnkernels.convert,
    "fused": lambda model: bnkernels.convert(model, fuse=True),
}


def _step_of(model: nn.Module, images: Tensor, labels: Tensor, autocast: bool) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(_: int) -> Tensor:
        with torch.autocast(images.device.type, enabled=autocast):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _peak_megabytes(step: Step, device: torch.device) -> float:
    """Above what the model and the optimizer hold between steps."""
    if device.type == "cpu":
        return round(max(itertools.accumulate(allocations(lambda: step(0)))) / 2**20, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(0)
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)


def measure(network: str, layout: str, options: Any) -> dict[str, Any]:
    device = options.device
    memory_format = torch.contiguous_format if layout == "nchw" else torch.channels_last
    batch = options.batch or (8 if device.type == "cpu" else 128)
    torch.manual_seed(0)
    model = NETWORKS[network]().to(device, memory_format=memory_format)  # type: ignore[call-overload]
    images = torch.randn(batch, 3, options.size, options.size).to(
        device, memory_format=memory_format
    )
    labels = torch.randint(1000, [batch], device=device)
    steps = {
        arm: _step_of(change(copy.deepcopy(model)), images, labels, options.autocast)
        for arm, change in ARMS.items()
    }
    losses = {arm: float(step(0)) for arm, step in steps.items()}  # type: ignore[arg-type]
    tolerance = 5e-2 if options.autocast else 1e-3
    if not all(abs(loss / losses["stock"] - 1) <= tolerance for loss in losses.values()):
        sys.exit(f"the first losses of {network} differ: {losses}")
    times = race(steps, 1, device, options.seconds)
    return {
        "network": network,
        "layout": layout,
        "batch": batch,
        "ms": {arm: round(time.median / 1000, 1) for arm, time in times.items()},
        "spread": {arm: time.spread for arm, time in times.items()},
        "peak_mb": {arm: _peak_megabytes(step, device) for arm, step in steps.items()},
    }


def finder_cost(device: torch.device) -> float:
    """Microseconds that `fuse=True` adds to a call of one residual block. The peer is the block
    fused by hand. Its convolutions are real, but the tensors are tiny."""

    class ByHand(Bottleneck):
        def forward(self, x: Tensor) -> Tensor:
            y = self.mix_norm(self.mix(self.reduce_norm(self.reduce(x))))
            return self.expand_norm(self.expand(y), self.skip(x))

    found, by_hand = (
        bnkernels.convert(Bottleneck(4, 2, 1), fuse=True),
        bnkernels.convert(ByHand(4, 2, 1)),
    )
    for layer in by_hand.children():
        if isinstance(layer, bnkernels.BatchNorm2d):
            layer.activation = "relu"
    x = torch.randn(2, 4, 2, 2, device=device)
    found, by_hand = found.to(device), by_hand.to(device)
    times = race({"found": lambda _: found(x), "by hand": lambda _: by_hand(x)}, 20, device, 2)
    return round(times["found"].median - times["by hand"].median, 1)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--batch", type=positive, help="default: 8 on the CPU, 128 on a GPU")
    parser.add_argument("--size", type=positive, default=224, help="of the square images")
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--seconds", type=positive, default=10, help="to spend on each row")
    options = parser.parse()
    if options.batch == 1 and options.size <= 32:
        parser.error("--batch 1 with --size up to 32 leaves one value per channel")
    print(f"{device_name(options.device)}: median step, and its peak memory")
    rows = []
    for network, layout in itertools.product(options.networks, options.layouts):
        rows.append(row := measure(network, layout, options))
        cells = (f"{arm} {row['ms'][arm]:8.1f} ms {row['peak_mb'][arm]:7.1f} MB" for arm in ARMS)
        print(f"{network:9} {layout}", *cells, sep="   ", flush=True)
    cost = finder_cost(options.device)
    print(f"fuse=True adds {cost} µs to a residual block's call (target: at most 20)")
    save(options.out / "model.json", options.device, {"finder_us_per_block": cost}, rows)


if __name__ == "__main__":
    main()
