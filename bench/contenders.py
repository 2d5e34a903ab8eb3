"""What the kernel benchmark times, each checked before it is timed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

import bnkernels
from bnkernels._activations import DEFINITIONS, Activation, module_for
from bnkernels._bounds import BOUNDS
from cases import Case, Inputs
from timing import Step

VARIANTS = ("channel_parallel", "spatial_reduction")
SINGLE, USUAL_FUSED = ("forward", "backward"), ("relu", "add_relu")
FUSED = (*DEFINITIONS, "add_relu")
PLAIN = (*SINGLE, "both", "eval")
TENSORS_MOVED = {"forward": 2, "backward": 3, "both": 5, "eval": 2, "add_relu": 7}
TENSORS_MOVED |= dict.fromkeys(DEFINITIONS, 5)
KINKS = (-3, 0, 3, 6)

Forward = Callable[[Inputs], Tensor]


def _norm(case: Case, training: bool, functions: bool, **ours: Any) -> Callable[..., Tensor]:
    """A layer with the case's parameters, or the function. It is stock's if given no options."""
    if functions:
        function: Any = functools.partial(bnkernels.batch_norm, **ours) if ours else F.batch_norm
        arguments = (*case.running, case.weight, case.bias, training)
        return lambda x, **residual: function(x, *arguments, **residual)
    name = f"BatchNorm{max(1, len(case.shape) - 2)}d"
    layer = getattr(bnkernels if ours else torch.nn, name)(case.shape[1], **ours)
    layer.to(case.device, case.weight.dtype).train(training)
    layer.weight, layer.bias = case.weight, case.bias
    layer.running_mean, layer.running_var = case.running
    return layer


def _forwards(case: Case, job: str, compiled: bool, functions: bool) -> dict[str, Forward]:
    norm = functools.partial(_norm, case, job != "eval", functions)

    def sequence(first: Callable[..., Tensor]) -> Forward:
        if job == "add_relu":
            return lambda data: first(data.x).add_(data.residual).relu_()
        if job in DEFINITIONS:
            act = module_for(Activation(job))
            vars(act)["inplace"] = (
                DEFINITIONS[job].passes is not None
            )  # the others would copy first
            return lambda data: act.forward(first(data.x))
        return lambda data: first(data.x)

    forwards = {"stock": sequence(norm()), "auto": sequence(norm(variant="auto"))}
    if job in FUSED:
        fused, forwards["unfused"] = norm(activation=job.removeprefix("add_")), forwards["auto"]
        forwards["auto"] = lambda data: fused(
            data.x, residual=data.residual if job == "add_relu" else None
        )
    if job in SINGLE:
        forwards |= {variant: sequence(norm(variant=variant)) for variant in VARIANTS}
    if compiled:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # the backward is run many times
        forwards["compiled"] = torch.compile(sequence(norm()), dynamic=False)
    return forwards


def _leaves(case: Case, job: str, data: Inputs) -> list[Tensor]:
    return [data.x, case.weight, case.bias, *[data.residual] * (job == "add_relu")]


def _check(case: Case, job: str, name: str, forward: Forward) -> None:
    """Against float64, on the first, a middle and the last channel."""
    data = case.sets[0]
    channels = sorted({0, case.shape[1] // 2, case.shape[1] - 1})

    def sample(tensor: Tensor) -> np.ndarray:
        chosen = tensor.detach()[channels] if tensor.ndim == 1 else tensor.detach()[:, channels]
        return chosen.double().cpu().numpy()

    sent = data.grad
    x, weight, grad = sample(data.x), sample(case.weight), sample(data.grad)
    fixed: Any = dict(zip(("mean", "var"), map(sample, case.running))) if job == "eval" else {}
    y, mean, invstd = bnkernels.reference.forward(x, weight, sample(case.bias), 1e-5, **fixed)
    if job in FUSED:
        z = torch.from_numpy(y + sample(data.residual) * (job == "add_relu")).requires_grad_()
        activated = module_for(Activation(job.removeprefix("add_")))(z)
        # Near a kink rounding decides the slope, so no gradient is sent there.
        margin = 1e-4 + 6 * torch.finfo(case.dtype).eps
        is_far = (z.detach()[..., None] - torch.tensor(KINKS)).abs().amin(-1) > margin
        sent = data.grad.clone()
        sent[:, channels] *= is_far.to(case.device)
        y = activated.detach().numpy()
        grad = torch.autograd.grad(activated, z, torch.from_numpy(sample(sent)))[0].numpy()
    output = forward(data)
    got = [
        sample(t) for t in (output, *torch.autograd.grad(output, _leaves(case, job, data), sent))
    ]
    wanted = [
        y,
        *bnkernels.reference.backward(grad, x, weight, mean, invstd, training=not fixed),
        grad,
    ]
    for what, a, b in zip(
        ("output", "grad_input", "grad_weight", "grad_bias", "grad_residual"), got, wanted
    ):
        error = np.abs(a - b).max() / max(np.abs(b).max(), 1)
        if not error <= BOUNDS[case.dtype]:
            sys.exit(f"{name} has a wrong {what} for {case.labels}: error {error:.1e}")


def steps_for(
    case: Case, job: str, compiled: bool, check: bool, functions: bool = False
) -> dict[str, Step]:
    """Run those of the job "eval" without gradients."""
    sets = case.sets

    def step_of(forward: Forward) -> Step:
        if job in ("forward", "eval"):
            return lambda i: forward(sets[i])
        leaves = [_leaves(case, job, data) for data in sets]
        if job != "backward":
            return lambda i: torch.autograd.grad(forward(sets[i]), leaves[i], sets[i].grad)
        outputs = [forward(data) for data in sets]
        return lambda i: torch.autograd.grad(outputs[i], leaves[i], sets[i].grad, retain_graph=True)

    forwards = _forwards(case, job, compiled, functions)
    for name in ("auto", *VARIANTS):
        if check and name in forwards:
            _check(case, job, name, forwards[name])
    steps = {name: step_of(forward) for name, forward in forwards.items()}
    plain = [data.x.detach() for data in sets]
    floors: dict[str, Step] = {
        "forward": lambda i: torch.neg(plain[i]),
        "eval": lambda i: torch.neg(plain[i]),
        "backward": lambda i: torch.add(plain[i], sets[i].grad),
        "both": lambda i: (torch.neg(plain[i]), torch.add(plain[i], sets[i].grad)),
    }
    return steps | ({"floor": floors[job]} if job in floors else {})
