"""A call that several processes share: sum, one collective, write."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _any_requires_grad

from .._arguments import Norm, check_all, check_number, check_saved, with_vectors
from .._fallback import handoff, records, sync_primitives
from .._runtime import launch
from .._runtime.launch import Exchange, Gradients
from .._runtime.native import Backend
from . import checkpoints, eager
from .eager import HIGHER, masking, only_needed, through_activation, wanted_of
from .observed import as_seen_now
from .recomputing import active_packer
from .route import TRANSFORMED, Detour, activates_apart, backend_or_announce, route_of


def _exchanged(record: Tensor, group: Any) -> Exchange:
    return Exchange(records.exchange(record, group), dist.get_rank(group))


def _forward(
    backend: Backend, input: Tensor, residual: Any, norm: Norm, group: Any, saves: bool
) -> Any:
    record = records.new(records.FORWARD, input.shape[1], input.device)
    if input.numel():
        launch.forward(backend, input, None, norm, exchange=Exchange(record))
        # No state has changed yet, so a collective that fails leaves none half updated.
        merging, packer = _exchanged(record, group), active_packer()
        line = packer.line_for(input, residual, saves) if packer else None
        results = launch.forward(backend, input, residual, norm, 2, None, merging, line)
        if packer and line is not None:
            packer.offer(input, norm, line, results[3], results[0])
        return results
    # A process with no data merges like the others, on a stand-in whose output is dropped.
    stand_in, merging = input.new_zeros(1, input.shape[1]), _exchanged(record, group)
    statistics = launch.forward(backend, stand_in, None, norm, 2, exchange=merging)[1]
    return torch.empty_like(input), statistics, None, False


class _Synchronised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        call: tuple[Backend | None, Norm, Any, bool],
    ) -> Tensor:
        backend, norm, group, saves = call
        if backend is None:
            y, statistics, mask, last = *sync_primitives.forward(input, residual, norm, group), None
        else:
            y, statistics, mask, last = _forward(
                as_seen_now(backend), input, residual, norm, group, saves
            )
        ctx.save_for_backward(input, weight, statistics, mask)
        if backend is not None and mask is not None:
            eager.keep_from_hooks(ctx, mask)
        ctx.facts = backend, last, norm.variant, group, bias, norm.activation
        return y

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backend, last, variant, group, bias, activation = ctx.facts
        saved, needed = eager.with_own_mask(ctx, ctx.saved_tensors), ctx.needs_input_grad
        if eager.is_batched(grad_output):
            raise NotImplementedError(
                "SyncBatchNorm has no rule for batched gradients or torch.func"
            )
        is_plain = type(grad_output) is Tensor and grad_output.numel()
        if backend is None or torch.is_grad_enabled() or not is_plain:
            return *_differentiable(ctx.facts, grad_output, saved, needed), None
        record = records.new(records.BACKWARD, grad_output.shape[1], grad_output.device)
        call = as_seen_now(backend), grad_output, saved, last, True, variant, activation
        launch.backward(*call, wanted_of((False,) * 4, None, None), Exchange(record))
        wanted = wanted_of(needed, saved[1], bias.dtype if needed[3] else None)
        return *launch.backward(*call, wanted, _exchanged(record, group)), None


def _differentiable(facts: Any, grad_output: Tensor, saved: Any, needed: Any) -> Gradients:
    backend, last, _, group, bias, activation = facts
    check_saved(grad_output, saved, activation)
    x, weight, statistics, mask = saved
    if backend is not None and grad_output.numel():
        handoff.warn(HIGHER)

    def averaged(sums: Tensor, count: int) -> Tensor:
        return sync_primitives.AsIfAveraged.apply(sums, count, group)

    masked = masking(backend, saved, last) if backend else lambda _: mask
    grad_output = through_activation(grad_output, saved, bias, activation, masked, averaged)
    grads = sync_primitives.gradients(grad_output, x, weight, statistics, group)
    return only_needed(grad_output, grads, needed)


def normalise(input: Tensor, residual: Tensor | None, norm: Norm, group: Any) -> Tensor:
    norm = with_vectors(norm._replace(eps=check_number("eps", norm.eps)), input)
    check_all(input, residual, norm, alone=False)
    route = route_of((input, residual, *norm[:5]), even_if_empty=True)
    if isinstance(route, Detour) and route.kind == TRANSFORMED:
        raise NotImplementedError("SyncBatchNorm has no rule for torch.func or forward-mode AD")
    if activates_apart(input, residual, norm):
        z = normalise(input, residual, norm._replace(activation=None), group)
        return handoff.epilogue(z, None, *norm.activation or ())
    backend = backend_or_announce(route, input)
    saves = torch.is_grad_enabled() and _any_requires_grad(input, norm.weight, norm.bias)
    residual = None if residual is None else residual.to(input.dtype)

    def apply(norm: Norm) -> Tensor:
        call = backend, norm, group, saves
        return _Synchronised.apply(input, residual, norm.weight, norm.bias, call)

    runs = checkpoints.runs()
    return checkpoints.moving_once(apply, norm, runs) if runs else apply(norm)
