"""What the benchmarks of segments, groups and masks do with one layer: check it, and step it."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bnkernels._activations import Activation
from bnkernels._bounds import BOUNDS
from bnkernels._measuring import cases as checked
from cases import Case
from timing import Step


def check(layer: Any, case: Case, size: int | None = None, padded: bool = False) -> None:
    """Exits unless it matches float64, in segments of that size or with a mask."""
    activation = layer.activation and Activation(layer.activation)
    last = case.layout == "nhwc"
    signature = checked.Signature(
        case.shape,
        case.dtype,
        last,
        True,
        activation,
        False,
        size,
        padded,
        getattr(layer, "num_groups", None),
    )
    known = checked.Case(signature, case.device)
    layer.weight.data, layer.bias.data = known.weight.clone(), known.bias.clone()
    y = layer(x := known.x.detach().requires_grad_(), mask=known.mask)
    of_input, *others = torch.autograd.grad(y, [x, layer.weight, layer.bias], known.grad)
    if not (error := known.error_of([y, of_input, None, *others])) <= BOUNDS[case.dtype]:
        sys.exit(f"wrong results for {signature}: an error of {error:.1e}")


def step_of(case: Case, layer: nn.Module, forward: Callable[[Tensor], Tensor]) -> Step:
    """Both directions of `forward`, which calls the layer."""

    def step(i: int) -> None:
        x, _, grad = case.sets[i]
        torch.autograd.grad(forward(x), [x, *layer.parameters()], grad)

    return step
