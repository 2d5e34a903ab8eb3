"""Times `BatchNorm1d(64)` on a new number of rows in every step, as graphs and point clouds have.

A time is that of both directions. No count comes twice, so no plan was kept for it. The last row is
for an unrolled network under `recompute()`, whose outputs all stay in a list."""

import functools
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bnkernels
import targets
from bnkernels._measuring.racing import ratios, seconds_of
from common import Parser, device_name, positive, save
from contenders import by_gathering
from timing import quartiles

Row = dict[str, Any]
CHANNELS, FEWEST, MOST, STEPS_IN_A_ROUND = 64, 200, 4000, 50
Forward = Callable[[Tensor, Tensor], Tensor]  # of an input and its mask


def _changing(ours: Forward, stock: Forward, device: torch.device, rounds: int) -> Row:
    x, grad = torch.randn(2, MOST, CHANNELS, device=device)
    mask = torch.rand(MOST, device=device) < 0.75

    def steps(forward: Forward, counts: list[int]) -> None:
        for rows in counts:
            forward(x[:rows].requires_grad_(), mask[:rows]).backward(grad[:rows])

    counts = random.Random(0).sample(range(FEWEST, MOST), rounds * STEPS_IN_A_ROUND)
    times: dict[Forward, list[float]] = {ours: [], stock: []}
    for forward in times:
        steps(forward, [MOST] * STEPS_IN_A_ROUND)
    for number in range(rounds):
        for forward in (ours, stock)[:: 1 if number % 2 else -1]:
            step = functools.partial(steps, forward, counts[number::rounds])
            times[forward].append(seconds_of(step, device) / STEPS_IN_A_ROUND)
    medians = (round(1e6 * statistics.median(each), 1) for each in times.values())
    return {
        "us": dict(zip(("ours", "stock"), medians)),
        "speed_up": quartiles(ratios(times[stock], times[ours])),
    }


def _unrolled(device: torch.device, calls: int) -> None:
    layer, linear = bnkernels.BatchNorm1d(8, device=device), nn.Linear(8, 8, device=device)
    outputs = [torch.randn(4, 8, device=device)]
    with bnkernels.recompute():
        for _ in range(calls):
            outputs.append(layer(linear(outputs[-1])))
    outputs[-1].sum().backward()


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--rounds", type=positive, default=60, help="at most 76")
    parser.add_argument("--calls", type=positive, default=400, help="of the unrolled network")
    options = parser.parse()
    device, calls = options.device, int(options.calls)
    rounds = min(max(2, int(options.rounds)), (MOST - FEWEST) // STEPS_IN_A_ROUND)
    ours, stock = (package.BatchNorm1d(CHANNELS, device=device) for package in (bnkernels, nn))
    pairs: dict[str, tuple[Forward, Forward]] = {
        "plain": (lambda x, _: ours(x), lambda x, _: stock(x)),
        "masked": (lambda x, mask: ours(x, mask=mask), functools.partial(by_gathering, stock)),
    }
    rows = [{"job": job, **_changing(*pair, device, rounds)} for job, pair in pairs.items()]
    few, many = (functools.partial(_unrolled, device, n * calls) for n in (1, 10))
    few()
    growth = quartiles([seconds_of(many, device) / seconds_of(few, device) for _ in range(5)])
    rows.append({"job": "unrolled", "time_of_ten_times_the_calls": growth})
    print(f"{device_name(device)}: quartiles of each ratio", *rows, sep="\n")
    targets.report(verdicts := list(targets.of_changing_shapes(rows)))
    save(options.out / "changing-shapes.json", device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
