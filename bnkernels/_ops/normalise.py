"""Computes a `Call`. An ordinary one takes the native fast path. Any other is checked, and sent
along its route."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._activations import SMOOTH, activate
from .._arguments import check_all, check_memory, check_options, with_vectors
from .._call import PER_CHANNEL, TENSORS, Call, tensors_of
from .._fallback import handoff, notices
from .._fallback.forward import with_input_bias
from .._kinds import Kind
from .._masks import check_not_a_mask, expanded, with_own_mask
from .._runtime import native
from . import checkpoints, compiled, fast_path, node
from .recompute.packer import users_hooks
from .route import (
    BETTER,
    EMPTY,
    HANDED_OVER,
    KERNELS,
    STOCK,
    TRANSFORMED,
    WRAPPED,
    announce,
    is_exporting,
    route_of_call,
)
from .subclasses import unwrapped, wrapped

_BY_PYTORCH = {
    STOCK: handoff.to_stock,
    BETTER: handoff.to_stock_in_our_place,
    EMPTY: handoff.of_empty,
    TRANSFORMED: handoff.to_operations,
    HANDED_OVER: handoff.to_guarded_stock,
}


def _with_mask_to_keep(call: Any, input: Tensor, route: str) -> Call:
    if not is_dynamo_compiling():
        if route == KERNELS and type(call.mask) is Tensor and call.mask.numel():
            check_memory("mask", call.mask)
    elif route in (KERNELS, STOCK) and torch.is_grad_enabled() and not is_exporting():
        return call._replace(mask=torch.ops.bnkernels.copy_of(expanded(call.mask, input)))
    return with_own_mask(call, input)


def may_take_input_bias() -> bool:
    """The forward operators have none. And a checkpoint pairs its first run's statistics with its
    repeat's input, which would differ by the bias if only one of the runs had taken it."""
    return not (_torch.dispatch_modes() or (_torch.top_hooks(False) and users_hooks()))


def _kernels_take_bias(call: Any, input: Tensor, route: str) -> bool:
    has_rows = call.segment_size == 1 and call.running_mean is None
    bias = call.input_bias
    is_fit = bias.dtype in (torch.float32, input.dtype) and (has_rows or bias.ndim == 1)
    return route in (KERNELS, WRAPPED) and is_fit and may_take_input_bias()


def normalise(call: Call, input: Tensor, residual: Tensor | None, kind: Kind) -> Tensor:
    output = None if is_dynamo_compiling() else fast_path.run(call, input, residual)
    return by_route(call, input, residual, kind) if output is None else output


def by_route(
    call: Call, input: Tensor, residual: Tensor | None, kind: Kind, peers: Any = None
) -> Tensor:
    """`peers` is the process group of a synchronised call."""
    route = route_of_call(call, input, residual, kind, peers is not None)
    if call.input_bias is not None and not _kernels_take_bias(call, input, route.name):
        input, call = with_input_bias(input, call.input_bias), call._replace(input_bias=None)
    if route.checks == "none" and peers is None:
        if isinstance(residual, Tensor):
            check_not_a_mask(residual, input)
        announce(route, kind)
        return handoff.to_stock(call, input, residual, kind)
    if route.name == WRAPPED:
        plain = call._replace(**{name: unwrapped(getattr(call, name)) for name in TENSORS})
        y = by_route(plain, unwrapped(input), unwrapped(residual), kind, peers)
        y = wrapped(input, *tensors_of(call, PER_CHANNEL), result=y)
        return y if residual is None else wrapped(y, residual, result=y)
    if route.checks == "options":
        check_options(input, residual, call)
    else:
        call = with_vectors(call, input)
        check_all(input, residual, call, alone=peers is None)
    if route.name == TRANSFORMED and peers is not None:
        raise NotImplementedError("SyncBatchNorm has no rule for torch.func or forward-mode AD")
    announce(route, kind)
    is_ours = route.name == KERNELS or peers is not None
    # After a residual, our backward cannot work out what a smooth activation was applied to.
    if is_ours and residual is not None and call.activation in SMOOTH and torch.is_grad_enabled():
        leaves = input, residual, call.weight, call.bias, call.input_bias
        if any(tensor is not None and tensor.requires_grad for tensor in leaves):
            notices.note_activation(call.activation)
            z = by_route(call._replace(activation=None), input, residual, kind, peers)
            return activate(z, call.activation, call.negative_slope)

    if call.mask is not None:
        call = _with_mask_to_keep(call, input, route.name)

    def compute(call: Call) -> Tensor:
        if not is_ours:
            return _BY_PYTORCH[route.name](call, input, residual, kind)
        if is_dynamo_compiling():
            return compiled.batch_norm(call, input, residual)
        launcher = native.launcher_for(input.device) if route.name == KERNELS else None
        return node.run(launcher, call, input, residual, peers)

    may_repeat = call.training and not is_dynamo_compiling()
    return checkpoints.moving_once(compute, call) if may_repeat else compute(call)
