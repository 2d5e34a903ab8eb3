"""Races converted group norms of random shapes against stock's, in memory kept and in speed.

They have from no plane to 64×64, and from one group to one for each channel."""

import copy
import math
import random
from typing import Any

import torch
from torch import nn

import bnkernels
import targets
from cases import LAYOUTS, Case, layouts_of
from common import Parser, positive, save
from timing import Step, race, speed_up

MOST_ELEMENTS = 2**22


def measure(generator: random.Random, device: torch.device) -> dict[str, Any]:
    side = generator.choice([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 23, 32, 64])
    channels = generator.choice([8, 24, 32, 96, 128, 320, 512, 2048, 10240])
    batch = max(2, MOST_ELEMENTS // channels // max(side, 1) ** 2 >> generator.randrange(6))
    shape = (batch, channels, *[side] * 2 * bool(side))
    groups = generator.choice([1, channels, *(math.gcd(channels, n) for n in (2, 8, 32, 64))])
    layout = generator.choice(layouts_of(shape, list(LAYOUTS)))
    case = Case(shape, generator.choice(["float32", "bfloat16"]), layout, device)
    after = generator.choice([nn.Identity(), nn.Identity(), nn.SiLU(), nn.ReLU(inplace=True)])
    stock = nn.Sequential(nn.GroupNorm(groups, channels), after).to(device, case.dtype)
    models = {"stock": stock, "ours": bnkernels.convert(copy.deepcopy(stock), fuse=True)}

    def step_of(model: nn.Module) -> Step:
        sets, own = case.sets, [*model.parameters()]
        return lambda i: torch.autograd.grad(model(sets[i].x), [sets[i].x, *own], sets[i].grad)

    def kept(model: nn.Module) -> int:
        """The storages that its backward needs, with the statistics that our node holds itself."""
        saved: dict[int, int] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = model(case.sets[0].x)
        if state := getattr(y.grad_fn, "state", None):
            note(state.statistics)
        if type(after) is nn.ReLU:  # stock's saves its output, and so would the layer after ours
            note(y)
        return sum(saved.values())

    times = race(
        {arm: step_of(model) for arm, model in models.items()}, device, 0.1, sets=len(case.sets)
    )
    return case.labels | {
        "groups": groups,
        "after": type(after).__name__,
        "bytes": case.nbytes,
        "served_by": bnkernels.summary(models["ours"], case.sets[0].x).to_dict()["layers"]["0"][
            "served_by"
        ],
        "kept": round(kept(models["ours"]) / kept(stock), 3),
        "speed_up": speed_up(times["stock"], times["ours"])[1],
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--count", type=positive, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse(), []
    generator = random.Random(options.seed)
    for _ in range(options.count):
        rows.append(measure(generator, options.device))
        print(*rows[-1].values(), flush=True)
    targets.report(verdicts := list(targets.of_random_groups(rows)))
    save(options.out / "random-groups.json", options.device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
