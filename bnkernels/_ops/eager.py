"""The autograd node of eager mode, which calls native code with no operator in between."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _autograd, _has_storage

from .._activations import RELU, Activation, is_smooth, through_bits
from .._arguments import Norm, check_saved
from .._fallback import handoff, primitives
from .._runtime import launch
from .._runtime.launch import Gradients
from .._runtime.native import Backend
from .observed import as_seen_now
from .recomputing import active_packer, users_hooks
from .route import is_transformed

HIGHER = "the kernels give only plain first derivatives, and these are others"
ONLY_RESIDUAL = (False, True, False, False)
_LOSSLESS = ("torch.utils.checkpoint", "torch.autograd.graph")  # modules that define hooks


def wanted_of(needed: Sequence[bool], weight: Any, bias_dtype: Any) -> tuple[Any, ...]:
    """What `launch.backward` takes, to compute the gradients that are needed and no others."""
    of_weight = weight.dtype if needed[2] else None
    return needed[0], needed[1], of_weight, bias_dtype if needed[3] else None, False


def through_activation(
    grad_output: Tensor,
    saved: Sequence[Any],
    bias: Tensor | None,
    activation: Activation | None,
    masked: Callable[[Tensor], Any],
    averaged: Callable[[Tensor, int], Tensor] | None,
) -> Tensor:
    """Differentiably. `masked` zeroes a tensor wherever the forward's mask is clear."""
    if activation is not None and is_smooth(activation):
        return primitives.through_smooth(grad_output, saved, bias, activation, averaged)
    if activation is None or saved[3] is None:
        return grad_output
    with torch.no_grad(), torch._C._DisableFuncTorch():
        passed = masked(torch.ones_like(saved[0].detach())) != 0
    return through_bits(grad_output, passed, activation)


def only_needed(grad_output: Tensor, grads: Sequence[Tensor], needed: Sequence[bool]) -> Gradients:
    """`grads` are those of the input, weight and bias."""
    return (
        grads[0] if needed[0] else None,
        grad_output.clone() if needed[1] else None,
        grads[1] if needed[2] else None,
        grads[2] if needed[3] else None,
    )


def differentiable_gradients(
    grad_output: Tensor,
    saved: Sequence[Any],
    training: bool,
    needed: Sequence[bool],
    eps: float,
    bias: Tensor | None,
    activation: Activation | None,
    masked: Callable[[Tensor], Any],
) -> Gradients:
    """What `launch.backward` gives, from primitives."""
    handoff.warn(HIGHER)
    check_saved(grad_output, saved, activation)
    x, weight, (mean, invstd, *_), _ = saved
    averaged = primitives.as_if_averaged if training else None
    grad_output = through_activation(grad_output, saved, bias, activation, masked, averaged)
    grads = primitives.gradients(grad_output, x, weight, mean, invstd, training, eps)
    return only_needed(grad_output, grads, needed)


def keep_from_hooks(ctx: Any, mask: Tensor) -> None:
    """A user's hook may round whatever is saved, which would scramble the mask's bits unseen. So
    under any but torch's own, which lose nothing, the node keeps the mask for itself as well."""
    hooks = users_hooks()
    if hooks and getattr(hooks[0], "__module__", None) not in _LOSSLESS:
        ctx.mask = mask


def with_own_mask(ctx: Any, saved: Sequence[Any]) -> Sequence[Any]:
    mask = getattr(ctx, "mask", None)
    if mask is None:
        return saved
    if not _autograd._get_current_graph_task_keep_graph():
        del ctx.mask
    return *saved[:3], mask


def is_batched(grad_output: Tensor) -> bool:
    """Or otherwise wrapped by a transform."""
    return is_transformed() or not _has_storage(grad_output)


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: tuple[Backend, Norm],
    ) -> Tensor:
        backend, norm = call
        activation, training = norm.activation, norm.training
        smooth = activation is not None and is_smooth(activation)
        reads_input = training or smooth or ctx.needs_input_grad[2]
        packer = active_packer()
        line = packer.line_for(x, residual, reads_input) if packer else None
        y, statistics, mask, last = launch.forward(
            as_seen_now(backend), x, residual, norm, 2, None, None, line
        )
        if packer and line is not None:
            packer.offer(x, norm, line, last, y)
        ctx.save_for_backward(x if reads_input else None, weight, statistics, mask)
        if mask is not None:
            keep_from_hooks(ctx, mask)
        bias_dtype = None if bias is None else bias.dtype
        ctx.facts = backend, last, training, norm.variant, norm.eps, bias_dtype, activation
        # Not saved, since stock lets it change. Higher derivatives use only its place in the graph.
        ctx.bias = bias if smooth else None
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backend, last, training, variant, eps, bias_dtype, activation = ctx.facts
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad
        if saved[3] is not None:
            saved = with_own_mask(ctx, saved)
        if type(grad_output) is Tensor and not (is_grad_enabled() or is_batched(grad_output)):
            if saved[0] is None:  # any tensor of its shape will do, since no result depends on it
                saved = grad_output, *saved[1:]
            wanted = wanted_of(needed, saved[1], bias_dtype)
            grads = launch.backward(
                as_seen_now(backend),
                grad_output,
                saved,
                last,
                training,
                variant,
                activation,
                wanted,
            )
        else:
            if saved[0] is None:
                with torch._C._DisableFuncTorch():
                    zero = torch.zeros((), dtype=grad_output.dtype, device=grad_output.device)
                    saved = zero.expand(grad_output.shape), *saved[1:]
            masked = masking(backend, saved, last)
            grads = differentiable_gradients(
                grad_output, saved, training, needed, eps, ctx.bias, activation, masked
            )
        return *grads, None


def masking(backend: Backend, saved: Sequence[Any], channels_last: bool) -> Callable[..., Any]:
    """For `through_activation`: only the kernels can read their mask."""
    options = channels_last, False, "auto", RELU, wanted_of(ONLY_RESIDUAL, None, None)
    return lambda g: launch.backward(as_seen_now(backend), g, saved, *options)[1]


# The engine calls the node's `apply`, whose own work is to look `backward` up on every call.
BatchNorm._backward_cls.apply = BatchNorm.backward  # type: ignore[attr-defined]
# Function.apply is a Python wrapper that serves torch.func, whose calls never get here.
apply = super(torch.autograd.Function, BatchNorm).apply  # type: ignore[misc]
