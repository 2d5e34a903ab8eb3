"""The checks of `python -m bnkernels`, which cover what a first run on a device could get wrong."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _torch
from .._activations import DEFINITIONS, PIECEWISE_LINEAR, Activation
from .._bounds import BOUNDS
from .._dispatch import VARIANTS
from .._layers.functional import batch_norm, group_norm
from . import racing
from .cases import Case, Signature

Row = dict[str, Any]
Results = list[Tensor | None]
# For each of a GPU's patterns, shapes that take it, and whether each is channels-last. Between them
# they take the CPU's two as well.
PATTERN_SHAPES = {
    "planes": [((40, 3, 32, 32), False), ((8, 58, 12, 12), False)],
    "ragged": [((769, 4, 3, 3), False), ((3, 5, 35, 35), False)],
    "columns": [((1024, 2, 1, 1), False), ((1024, 4, 7, 7), False), ((8, 64, 12, 12), True)],
    "single elements": [((3, 5, 35, 35), True)],
}
# The same patterns, with the samples in a segment. Each ghost batch leaves a remainder.
SEGMENTS: dict[str, list[tuple[tuple[int, ...], bool, int]]] = {
    "instance norm": [
        ((3, 5, 16, 16), False, 1),
        ((3, 5, 13, 13), False, 1),
        ((3, 16, 6, 6), True, 1),
    ],
    "ghost batches": [((70, 24), False, 16), ((11, 3, 13, 13), False, 3), ((7, 5, 3, 3), True, 3)],
}
# And with a number of groups, which cross a GPU's tiles.
GROUPS = [((2, 6, 16, 16), False, 2), ((2, 6, 13, 13), False, 1), ((2, 80, 6, 6), True, 8)]
RACED = [(32, 64, 56, 56), (32, 256, 14, 14), (1024, 256, 3, 3)]
_LARGE = Signature((32, 16, 56, 56), torch.float32, False, activation=Activation("relu"))


def _run(case: Case, variant: str) -> Results:
    signature = case.signature
    x, weight, bias = (t.detach().requires_grad_() for t in (case.x, case.weight, case.bias))
    residual = None if case.residual is None else case.residual.detach().requires_grad_()
    buffers = case.mean.clone(), case.var.clone()
    name = signature.activation.name if signature.activation else None
    options: dict[str, Any] = {"activation": name, "residual": residual, "variant": variant}
    if signature.num_groups:
        y = group_norm(x, signature.num_groups, weight, bias, **options)
    else:
        options |= {"ghost_size": signature.segment_size, "mask": case.mask}
        y = batch_norm(x, *buffers, weight, bias, signature.training, **options)
    leaves = [t for t in (x, residual, weight, bias) if t is not None]
    grads = iter(torch.autograd.grad(y, leaves, case.grad))
    return [y, *(None if t is None else next(grads) for t in (x, residual, weight, bias))]


def _on_a_side_stream(case: Case, variant: str) -> Results:
    x, stream = case.x.clone(), torch.cuda.Stream()
    _run(case, variant)  # loading a kernel may wait for every stream
    case.x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _torch.spin_card(10**8)
        case.x.copy_(x)  # a kernel on any other stream would read the zeros
        results = _run(case, variant)
    stream.synchronize()
    return results


def _in_a_graph(case: Case, variant: str) -> Results:
    x, graph = case.x.clone(), torch.cuda.CUDAGraph()
    _run(case, variant)
    case.x.zero_()  # a kernel that ran at once, and was not captured, would read these
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = _run(case, variant)
    case.x.copy_(x)
    graph.replay()
    torch.cuda.synchronize()
    return results


def _row(
    name: str, signatures: list[Signature], device: torch.device, run: Callable[..., Results]
) -> Row:
    """A row of the report: the worst error of these calls, in both variants."""
    worst: Row = {"check": name, "error_over_bound": 0.0, "call": ""}
    for signature in signatures:
        case = Case(signature, device)
        for variant in VARIANTS[1:]:
            where = {"call": f"{signature}, {variant}"}
            try:
                share = min(case.error_of(run(case, variant)) / BOUNDS[signature.dtype], 1e30)
            except RuntimeError as error:
                return worst | where | {"ok": False, "raised": str(error)}
            if share > worst["error_over_bound"]:
                worst |= where | {"error_over_bound": share}
    return worst | {"ok": worst["error_over_bound"] <= 1}


def checks(device: torch.device) -> Iterator[Row]:
    for pattern, tensors in PATTERN_SHAPES.items():
        signatures = [Signature(shape, dtype, last) for shape, last in tensors for dtype in BOUNDS]
        yield _row(pattern, signatures, device, _run)
    one_of_each = [tensors[-1] for tensors in PATTERN_SHAPES.values()]
    for name, training in (("eval", False), *((name, True) for name in DEFINITIONS)):
        activation = Activation(name if training else "relu")
        signatures = [
            Signature(shape, dtype, last, training, *fused)
            for (shape, last), dtype in itertools.product(
                one_of_each, BOUNDS if name in ("eval", "relu") else [torch.float32, torch.float16]
            )
            for fused in [(activation, activation.name in PIECEWISE_LINEAR)]
            + [(None, False)] * (not training)
        ]
        yield _row(name, signatures, device, _run)
    for name, segmented in SEGMENTS.items():
        signatures = [
            Signature(shape, dtype, last, True, *fused, size)
            for (shape, last, size), dtype in itertools.product(segmented, BOUNDS)
            for fused in [(None, False), (Activation("leaky_relu"), True)]
        ]
        yield _row(name, signatures, device, _run)
    signatures = [
        Signature(shape, dtype, last, True, activation, segment_size=1, num_groups=groups)
        for (shape, last, groups), dtype in itertools.product(GROUPS, BOUNDS)
        for activation in (None, Activation("silu"))
    ]
    yield _row("group norm", signatures, device, _run)
    modes = (True, "leaky_relu"), (True, "silu"), (False, "relu")
    signatures = [
        Signature(
            shape, dtype, last, training, Activation(name), name in PIECEWISE_LINEAR, padded=True
        )
        for (shape, last), dtype, (training, name) in itertools.product(one_of_each, BOUNDS, modes)
        if name == "leaky_relu" or dtype is torch.float16
    ]
    yield _row("padding masks", signatures, device, _run)
    if device.type == "cuda":
        for name, run in (("side stream", _on_a_side_stream), ("graph capture", _in_a_graph)):
            with torch.cuda.device(device):
                row = _row(name, [_LARGE, _LARGE._replace(padded=True)], device, run)
            yield row


def _both_directions(function: Callable[..., Tensor], sets: list[Any], number: int) -> object:
    *leaves, grad = sets[number]
    return torch.autograd.grad(function(leaves[0], None, None, *leaves[1:], True), leaves, grad)


def races(device: torch.device) -> Iterator[Row]:
    """Times a float32 forward and backward beside stock's."""
    functions: dict[str, Any] = {
        variant: functools.partial(batch_norm, variant=variant) for variant in VARIANTS
    }
    for shape, last in itertools.product(RACED, (False, True)):
        case = Case(Signature(shape, torch.float32, last), device)
        parameters = case.weight.requires_grad_(), case.bias.requires_grad_()
        sets = [
            (case.x.clone().requires_grad_(), *parameters, case.grad.clone())
            for _ in range(racing.sets_for(case.x.nbytes, device))
        ]
        steps = {
            name: functools.partial(_both_directions, function, sets)
            for name, function in {"stock": F.batch_norm, **functions}.items()
        }
        times = racing.race(steps, device, 5, sets=len(sets), graphs=True)
        yield {
            "call": str(case.signature),
            "stock_ms": 1000 * racing.median_and_spread(times["stock"])[0],
            "speed_up": {
                name: racing.speed_up(times["stock"], times[name]).median for name in functions
            },
        }
