"""What the benchmark of layers times. Ours are checked against float64 before they are timed."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn

import bnkernels
from bnkernels._activations import DEFINITIONS, Activation, module_for
from bnkernels._bounds import BOUNDS
from bnkernels._measuring import cases as checked
from cases import Case, Inputs, Kind
from networks import GhostLoop
from timing import Step

VARIANTS = ("channel_parallel", "spatial_reduction")
SINGLE, USUAL_FUSED = ("forward", "backward"), ("relu", "add_relu")
FUSED = (*DEFINITIONS, "add_relu")
PLAIN = (*SINGLE, "both", "eval")
INFERENCE = ("eval", "eval_relu", "eval_silu")
JOBS = (*PLAIN, *FUSED, *INFERENCE[1:])
TENSORS_MOVED = dict.fromkeys(JOBS, 5) | dict.fromkeys(INFERENCE, 2)
TENSORS_MOVED |= {"forward": 2, "backward": 3, "add_relu": 7}


class Contender(NamedTuple):
    forward: Callable[[Inputs], Tensor]
    parameters: list[Tensor]


def by_gathering(layer: nn.Module, x: Tensor, mask: Any) -> Tensor:
    """The usual way to leave out padding, around a stock layer."""
    positions = x.movedim(1, -1)
    y = torch.zeros_like(positions)
    y[mask] = layer(positions[mask])
    return y.movedim(-1, 1)


def _activation_of(job: str) -> str | None:
    return None if job in PLAIN else job.removeprefix("add_").removeprefix("eval_")


def _layer(case: Case, kind: Kind, job: str, functions: bool, **ours: Any) -> Any:
    """A layer with the case's parameters, or the function. It is stock's if given no options."""
    if functions:
        function: Any = functools.partial(bnkernels.batch_norm, **ours) if ours else F.batch_norm
        arguments = (*case.running, case.weight, case.bias, job not in INFERENCE)
        return lambda x, **residual: function(x, *arguments, **residual)
    package, channels, rank = bnkernels if ours else nn, case.shape[1], max(1, len(case.shape) - 2)
    if kind.name == "group":
        layer = package.GroupNorm(kind.size, channels, **ours)
    elif kind.name == "instance":
        layer = getattr(package, f"InstanceNorm{rank}d")(channels, affine=True, **ours)
    else:
        size = {"ghost_size": kind.size} if kind.name == "ghost" and ours else {}
        layer = getattr(package, f"BatchNorm{rank}d")(channels, **ours, **size)
        layer.running_mean, layer.running_var = case.running
    layer.to(case.device, case.weight.dtype).train(job not in INFERENCE)
    if kind.name == "group" and case.device.type == "cuda" and not ours:
        return layer.to(case.dtype)  # there it takes no float32 weight beside another type
    layer.weight, layer.bias = case.weight, case.bias
    return (
        GhostLoop(layer, kind.size).train(layer.training)
        if kind.name == "ghost" and not ours
        else layer
    )


def _contenders(
    case: Case, kind: Kind, job: str, compiled: bool, functions: bool
) -> dict[str, Contender]:
    name, adds, masks = _activation_of(job), job == "add_relu", kind.name == "masked"
    act: Any = name and module_for(Activation(name))
    if name:  # in place, unless it would then copy its input first
        vars(act)["inplace"] = DEFINITIONS[name].passes is not None

    def contender(masked: bool = False, **ours: Any) -> Contender:
        layer = _layer(case, kind, job, functions, **ours)
        is_fused = "activation" in ours

        def forward(data: Inputs) -> Tensor:
            others = {"mask": data.mask} if masked else {}
            if is_fused:
                return layer(data.x, residual=data.residual if adds else None, **others)
            y = layer(data.x, **others)
            y = y.add_(data.residual) if adds else y
            return act.forward(y) if act else y

        return Contender(forward, [case.weight, case.bias] if functions else [*layer.parameters()])

    fused: dict[str, Any] = {"activation": name} if name else {}
    found = {"stock": contender(), "auto": contender(masks, variant="auto", **fused)}
    if job in FUSED and kind.name == "batch":
        found["unfused"] = contender(variant="auto")
    if job in SINGLE:
        found |= {variant: contender(masks, variant=variant) for variant in VARIANTS}
    if masks:
        found["unmasked"] = contender(variant="auto", **fused)
    if masks and job == "both" and case.device.type == "cpu":  # a graph cannot wait for the count
        stock = nn.BatchNorm1d(case.shape[1], dtype=case.weight.dtype)
        found["by hand"] = Contender(
            lambda d: by_gathering(stock, d.x, d.mask), [*stock.parameters()]
        )
    if compiled:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # the backward is run many times
        forward, parameters = contender()
        found["compiled"] = Contender(torch.compile(forward, dynamic=False), parameters)
    return found


def _check(case: Case, kind: Kind, job: str, contenders: dict[str, Contender]) -> None:
    """The right results are worked out on the device, from data of the check's own."""
    name, has_samples = _activation_of(job), kind.name in ("instance", "group")
    signature = checked.Signature(
        *(case.shape, case.dtype, case.layout == "nhwc"),
        training=has_samples or job not in INFERENCE,
        activation=Activation(name) if name else None,
        residual=job == "add_relu",
        segment_size=1 if has_samples else kind.size if kind.name == "ghost" else None,
        padded=kind.name == "masked",
        num_groups=kind.size if kind.name == "group" else None,
    )
    known = checked.Case(signature, case.device)
    own = case.weight, case.bias, *case.running
    for tensor, values in zip(own, (known.weight, known.bias, known.mean, known.var)):
        tensor.detach().copy_(values)
    residual = known.x if known.residual is None else known.residual
    x, residual = (t.detach().requires_grad_() for t in (known.x, residual))
    for arm in {"auto", *VARIANTS} & contenders.keys():
        y = contenders[arm].forward(Inputs(x, residual, known.grad, known.mask))
        leaves = x, residual, case.weight, case.bias
        error = known.error_of([y, *torch.autograd.grad(y, leaves, known.grad, allow_unused=True)])
        if not error <= BOUNDS[case.dtype]:
            sys.exit(f"{arm} has wrong results for {signature}: an error of {error:.1e}")


def steps_for(
    case: Case,
    job: str,
    compiled: bool,
    check: bool,
    functions: bool = False,
    kind: Kind = Kind(),  # noqa: B008
) -> dict[str, Step]:
    """Run those of an INFERENCE job without gradients."""
    sets, only_forward = case.sets, job in ("forward", *INFERENCE)

    def step_of(forward: Callable[[Inputs], Tensor], parameters: list[Tensor]) -> Step:
        if only_forward:
            return lambda i: forward(sets[i])
        leaves = [[data.x, *parameters, *[data.residual] * (job == "add_relu")] for data in sets]
        if job != "backward":
            return lambda i: torch.autograd.grad(forward(sets[i]), leaves[i], sets[i].grad)
        outputs = [forward(data) for data in sets]
        return lambda i: torch.autograd.grad(outputs[i], leaves[i], sets[i].grad, retain_graph=True)

    contenders = _contenders(case, kind, job, compiled, functions)
    if check:
        _check(case, kind, job, contenders)
    plain = [data.x.detach() for data in sets]

    def floor(i: int) -> object:
        """It moves a plain layer's bytes once."""
        y = job == "backward" or torch.neg(plain[i])
        return y, only_forward or torch.add(plain[i], sets[i].grad)

    return {name: step_of(*each) for name, each in contenders.items()} | {"floor": floor}
