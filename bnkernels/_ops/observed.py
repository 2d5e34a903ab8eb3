"""Runs the kernels through their operators, so that a compiler or a dispatch mode sees them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack

from .._activations import Activation, has_bits
from .._arguments import Norm, check_all, check_saved, memory_format_for, memory_format_of
from .._fallback import primitives, records
from .._runtime import launch, native
from .._runtime.launch import Exchange


def spelled(activation: Activation | None) -> tuple[str | None, float]:
    return (None, 0.0) if activation is None else (activation.name, activation.slope)


def call(
    input: Tensor,
    residual: Tensor | None,
    norm: Norm,
    channels_last: bool | None,
    mask_bytes: int,
    exchange: Exchange | None = None,
) -> tuple[Tensor, ...]:
    """The forward operator, and the update of the running statistics."""
    buffers = (None, None) if norm.training else (norm.running_mean, norm.running_var)
    residual = None if residual is None else residual.to(input.dtype)
    y, statistics, mask, line = torch.ops.bnkernels.forward(
        *(input, residual, norm.weight, norm.bias, *buffers),
        *(norm.training, norm.eps, *spelled(norm.activation), norm.variant),
        *(channels_last, mask_bytes, *(exchange or ())),
    )
    if exchange is None:
        if norm.training:
            primitives.update_running(norm, statistics[0], statistics[-1])
    elif exchange.process is None:
        exchange.records.copy_(y)
    else:
        in_step = records.are_in_step(exchange.records)
        has_data = exchange.records[:, records.COUNT].sum() > 0
        primitives.update_running(norm, statistics[0], statistics[-1], in_step, in_step & has_data)
    return y, statistics, mask, line


class Observable:
    """Stands in for a back end, so that a dispatch mode sees operators while a node saves what it
    always does. A mode may be on in only one direction, or in only one run of a checkpoint."""

    @staticmethod
    def forward(
        x: Tensor, residual: Tensor | None, norm: Norm, rows: Any, _: Any, exchange: Any, line: Any
    ) -> Any:
        check_all(x, residual, norm, alone=exchange is None)
        last, masks = memory_format_of(x) != torch.contiguous_format, has_bits(norm.activation)
        backend: Any = native.backends[x.device]
        mask_bytes = launch.mask_bytes(backend, x.shape, x.dtype, last) if masks else 0
        y, statistics, mask, own_line = call(x, residual, norm, last, mask_bytes, exchange)
        if line is not None:
            line.copy_(own_line)
        return y if rows is None else (y, statistics[:-1], mask if masks else None, last)

    @staticmethod
    def rebuild(x: Tensor, line: Tensor, last: bool, activation: Any, variant: str) -> Tensor:
        """Eval, with a variance that divides by exactly 1."""
        centre, slope, offset = line
        buffers = centre, torch.ones_like(centre), None
        norm = Norm(slope, offset, *buffers, False, 0.0, 0.0, activation, variant)
        layout = memory_format_for(x, last)
        return call(x.detach().contiguous(memory_format=layout), None, norm, last, 0)[0]

    @staticmethod
    def backward(grad_output: Tensor, saved: Sequence[Any], *options: Any) -> tuple[Any, ...]:
        last, training, variant, wanted, exchange, activation = options
        check_saved(grad_output, saved, activation)
        needed = [bool(each) for each in wanted[:4]]
        grads = torch.ops.bnkernels.backward(
            *(grad_output, *saved, training, needed, wanted[3], *spelled(activation), variant),
            *(last, *(exchange or ())),
        )
        if exchange and exchange.process is None:
            exchange.records.copy_(grads[0])
        return tuple(g if is_needed else None for g, is_needed in zip(grads, needed))


def as_seen_now(backend: native.Backend) -> Any:
    return Observable if _len_torch_dispatch_stack() else backend
