"""Times a layer with a padding mask beside the same layer with none, and beside masking by hand.

A time is that of both directions. Ours is checked against float64 first."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

import bnkernels
import targets
from cases import DTYPES, Case, Shape
from common import Parser, device_name, positive, save
from layers import check, step_of
from timing import race, speed_up

Row = dict[str, Any]
# Sequences, the same with their channels adjacent in memory, and short ones.
SHAPES: list[tuple[Shape, str]] = [
    ((32, 256, 400), "nchw"),
    ((32, 256, 1, 400), "nhwc"),
    ((256, 256, 20), "nchw"),
]


def by_gathering(layer: nn.Module, x: Tensor, mask: Tensor) -> Tensor:
    """The usual way, around a stock layer."""
    positions = x.movedim(1, -1)
    y = torch.zeros_like(positions)
    y[mask] = layer(positions[mask])
    return y.movedim(-1, 1)


def _raced(case: Case, seconds: float) -> Row:
    (batch, channels, *plane), device = case.shape, case.device
    longest = math.prod(plane)
    lengths = torch.linspace(longest / 2, longest, batch).round()
    lengths = lengths[torch.randperm(batch, generator=torch.Generator().manual_seed(0))]
    mask = (torch.arange(longest) < lengths[:, None]).view(batch, *plane).to(device)
    ours = getattr(bnkernels, f"BatchNorm{len(plane)}d")(channels, device=device)
    stock = nn.BatchNorm1d(channels, device=device)
    check(ours, case, padded=True)
    steps = {
        "masked": step_of(case, ours, lambda x: ours(x, mask=mask)),
        "unmasked": step_of(case, ours, ours),
        "by hand": step_of(case, stock, lambda x: by_gathering(stock, x, mask)),
    }
    times = race(steps, device, seconds, sets=len(case.sets))
    return {
        **case.labels,
        "us": {name: time.median for name, time in times.items()},
        "over_unmasked": speed_up(times["masked"], times["unmasked"]),
        "speed_up": speed_up(times["by hand"], times["masked"]),
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=positive, default=3, help="for each row")
    options = parser.parse()
    print(f"{device_name(options.device)}: quartiles of each ratio")
    rows = []
    for dtype, (shape, layout) in itertools.product(options.dtypes, SHAPES):
        rows.append(row := _raced(Case(shape, dtype, layout, options.device), options.seconds))
        print(
            f"{shape!s:18} {dtype:8} {layout}  time over unmasked {row['over_unmasked']}  "
            f"speed-up over gathering {row['speed_up']}  {row['us']} µs",
            flush=True,
        )
    targets.report(verdicts := list(targets.of_masks(rows)))
    save(options.out / "masks.json", options.device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
