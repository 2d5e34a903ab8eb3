"""The host job of bench/model.py: the time that it takes to issue a step, as on a fast card.

On the mock card that is all the time there is, for any network. Elsewhere it takes a network on
tensors too small to count. One layer in a loop hides much of it, since its code stays in cache.
"""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import bnkernels
import memory
from bnkernels._call import Call
from bnkernels._ops import operators
from common import mock_mode
from networks import Bottleneck
from steps import autocast
from timing import Step, Time, race, speed_up

Row = dict[str, Any]


def _network() -> nn.Module:
    """ResNet-50's 16 blocks and 4 projections, with at most 8 channels."""
    blocks = [Bottleneck(8, 2, 1, projects=number % 4 == 0) for number in range(16)]
    return nn.Sequential(*blocks)


def _training(model: nn.Module, x: torch.Tensor, around: Callable[[], Any]) -> Step:
    def step(_: int) -> torch.Tensor:
        with around():
            loss = model(x).sum()
        loss.backward()
        return loss.detach()

    return step


def measure(device: torch.device, seconds: float) -> Row:
    torch.manual_seed(0)
    stock, x = _network().to(device), torch.randn(2, 8, 2, 2, device=device)
    converted, fused = (bnkernels.convert(copy.deepcopy(stock), fuse=f) for f in (False, True))
    models = {"stock": stock, "converted": converted, "fused": fused, "recomputed": fused}
    steps = {
        arm: _training(
            model, x, bnkernels.recompute if arm == "recomputed" else contextlib.nullcontext
        )
        for arm, model in models.items()
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    want, *others = (copy.deepcopy(model).double()(x.double()) for model in models.values())
    if not mock_mode(device) and not all(torch.allclose(got, want) for got in others):
        sys.exit("the outputs of the host-bound network differ")
    times = race(steps, device, seconds, 61, repeats=2)
    stock.eval(), fused.eval()
    with torch.no_grad():
        in_eval = race(
            {"stock": lambda _: stock(x), "fused": lambda _: fused(x)}, device, seconds / 4, 61
        )
    torch.set_num_threads(threads)
    row = {"network": "tiny resnet50", "from": "built in", "layout": "nchw", "job": "host"}
    return row | _figures(times, in_eval)


def _figures(times: dict[str, Time], in_eval: dict[str, Time]) -> Row:
    quartiles = {arm: speed_up(times["stock"], times[arm]) for arm in times if arm != "stock"}
    quartiles["fused, in eval"] = speed_up(in_eval["stock"], in_eval["fused"])
    return {
        "ms": {arm: round(time.median / 1000, 1) for arm, time in times.items()},
        "speed_up": {arm: median for arm, (_, median, _) in quartiles.items()},
        "quartiles": {arm: [low, high] for arm, (low, _, high) in quartiles.items()},
    }


def of_network(model: nn.Module, images: torch.Tensor, options: Any) -> Row:
    """For the mock card. Eval has a batch of one."""
    arms = "stock", "fused", "recomputed"
    steps = {arm: memory.step_of(arm, copy.deepcopy(model), images, options) for arm in arms}
    times, image = race(steps, options.device, options.seconds, 21), images[:1]
    stock, fused = (steps[arm].model.eval() for arm in arms[:2])
    with torch.no_grad(), autocast(options):
        served = {"stock": lambda _: stock(image), "fused": lambda _: fused(image)}
        return _figures(times, race(served, options.device, options.seconds / 4, 21))


def of_one_layer(device: torch.device) -> dict[str, float]:
    """The host's time for the operators of compiled code, and for a mask, each over its peer's."""
    layer, ours = bnkernels.BatchNorm1d(8).to(device), torch.ops.bnkernels
    x, grad = (
        torch.randn(4, 8, 16, device=device).requires_grad_(),
        torch.randn(4, 8, 16).to(device),
    )
    mask, weight, bias = (
        torch.ones(4, 16, dtype=torch.bool, device=device),
        layer.weight,
        layer.bias,
    )
    forward = operators.as_text(Call())
    backward = operators.as_text(Call(), None, None, (True, False, True, True, False))

    @torch.no_grad()
    def compiled(_: int) -> None:
        statistics = ours.forward.default(x, None, weight, bias, *[None] * 5, 0, forward)[1]
        ours.backward.default(grad, x, weight, None, statistics, None, None, None, backward)

    pairs: dict[str, tuple[Step, Step]] = {
        "both operators over two eager forwards": (compiled, lambda _: (layer(x), layer(x))),
        "a masked layer over an unmasked one": (
            lambda _: torch.autograd.grad(layer(x, mask=mask), (x, weight, bias), grad),
            lambda _: torch.autograd.grad(layer(x), (x, weight, bias), grad),
        ),
    }
    times = {name: race(dict(zip("ab", pair)), device, 2) for name, pair in pairs.items()}
    return {name: speed_up(time["a"], time["b"])[1] for name, time in times.items()}
