"""Times a layer with a padding mask beside the same layer with none, and beside masking by hand.

A time is that of both directions. Ours is checked against float64 first."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bnkernels
import targets
from bnkernels._bounds import BOUNDS
from bnkernels._measuring import cases as checked
from cases import DTYPES, Case, Shape
from common import Parser, device_name, positive, save
from timing import Step, race, speed_up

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


def _check(case: Case) -> None:
    signature = checked.Signature(case.shape, case.dtype, case.layout == "nhwc", padded=True)
    known = checked.Case(signature, case.device)
    leaves = [t.detach().requires_grad_() for t in (known.x, known.weight, known.bias)]
    y = bnkernels.batch_norm(leaves[0], None, None, leaves[1], leaves[2], True, mask=known.mask)
    of_input, *others = torch.autograd.grad(y, leaves, known.grad)
    if not (error := known.error_of([y, of_input, None, *others])) <= BOUNDS[case.dtype]:
        sys.exit(f"wrong results for {signature}: an error of {error:.1e}")


def _raced(case: Case, seconds: float) -> Row:
    _check(case)
    (batch, channels, *plane), device = case.shape, case.device
    longest = math.prod(plane)
    lengths = torch.linspace(longest / 2, longest, batch).round()
    lengths = lengths[torch.randperm(batch, generator=torch.Generator().manual_seed(0))]
    mask = (torch.arange(longest) < lengths[:, None]).view(batch, *plane).to(device)
    ours = getattr(bnkernels, f"BatchNorm{len(plane)}d")(channels, device=device)
    stock = nn.BatchNorm1d(channels, device=device)

    def step_of(layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Step:
        def step(i: int) -> None:
            x, _, grad = case.sets[i]
            torch.autograd.grad(forward(x), [x, *layer.parameters()], grad)

        return step

    steps = {
        "masked": step_of(ours, lambda x: ours(x, mask=mask)),
        "unmasked": step_of(ours, ours),
        "by hand": step_of(stock, lambda x: by_gathering(stock, x, mask)),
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
