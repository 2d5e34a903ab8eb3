"""The kernels as registered operators, for torch.compile and for dispatch modes.

They change nothing in place: the running statistics are updated by ordinary operations after them.

They take any strides, so that a compiler need not copy for them. But an activation's mask follows
the forward's layout, and the backward may be handed another. It learns the forward's in one of
three ways: `channels_last` is given; or the mask's last byte says; or `mask_bytes` is 0, and the
output is saved in the mask's place.

`records` and `process` are those of an `Exchange`. Its first half returns the filled record first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._activations import KINDS, Activation, has_bits, is_smooth, through_bits
from .._arguments import Norm, memory_format_for, memory_format_of, real_dtype
from .._runtime import launch, native
from .._runtime.launch import Exchange
from . import eager
from .observed import spelled

_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
_library = torch.library.Library("bnkernels", "DEF")
_library.define(
    "forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? running_mean, "
    "Tensor? running_var, bool training, float eps, str? activation, float slope, str variant, "
    "bool? channels_last, SymInt mask_bytes, Tensor? records=None, int? process=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
# An output that is not needed comes back empty.
_library.define(
    "backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor statistics, Tensor? mask, "
    "bool training, bool[] needed, ScalarType? bias_dtype, str? activation, float slope, "
    "str variant, bool? channels_last, Tensor? records=None, int? process=None) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)


def backend_for(device: torch.device) -> native.Backend:
    backend = native.backends[device]
    if isinstance(backend, str):
        raise RuntimeError(f"bnkernels cannot run its operator: {backend}")
    return backend


def _named(name: str | None, slope: float) -> Activation | None:
    return None if name is None else Activation(name, slope)


def _is_channels_last(input: Tensor) -> bool:
    return memory_format_of(input) != torch.contiguous_format


def _like_input(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=memory_format_of(input))


def _as_promised(output: Tensor, input: Tensor) -> Tensor:
    """With the strides that the fake gave it, also along axes of size 1."""
    memory_format = memory_format_of(input)
    output = output.contiguous(memory_format=memory_format)
    if 1 not in input.shape:
        return output
    like = torch.empty(input.shape, device="meta", memory_format=memory_format)
    return output.as_strided_(input.shape, like.stride())


def _exchange_of(records: Tensor | None, process: int | None) -> Exchange | None:
    if records is None:
        return None
    return Exchange(records.clone() if process is None else records, process)


def _first_result(usual: Tensor, records: Tensor | None = None, process: Any = None) -> Tensor:
    return usual if records is None or process is not None else torch.empty_like(records)


def _forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    eps: float,
    activation: str | None,
    slope: float,
    variant: str,
    channels_last: bool | None,
    mask_bytes: int,
    records: Tensor | None = None,
    process: int | None = None,
) -> tuple[Tensor, ...]:
    buffers = (None, None) if training else (running_mean, running_var)
    norm = Norm(
        weight, bias, *buffers, None, training, 0.0, eps, _named(activation, slope), variant
    )
    x = input
    if channels_last is not None and channels_last != _is_channels_last(input):
        x = input.contiguous(memory_format=memory_format_for(input, channels_last))
    # Zeroed, because the kernel may leave its end unwritten and an operator's result must repeat.
    mask = torch.zeros(mask_bytes, dtype=torch.uint8, device=input.device)
    line, exchange = launch.new_line(input).zero_(), _exchange_of(records, process)
    y, statistics, _, last = launch.forward(
        backend_for(input.device),
        x,
        residual,
        norm,
        3,
        mask if mask_bytes else None,
        exchange,
        line,
    )
    if exchange and process is None:
        return exchange.records, statistics.zero_(), mask, line
    if mask_bytes and channels_last is None:
        mask[-1] = last
    return _as_promised(y, input), statistics, mask, line


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    rows = 3 + is_smooth(_named(*arguments[7:9]))
    statistics = input.new_empty((rows, input.shape[1]), dtype=real_dtype(input.dtype))
    mask = input.new_empty(arguments[11], dtype=torch.uint8)
    return (
        _first_result(_like_input(input), *arguments[12:]),
        statistics,
        mask,
        launch.new_line(input),
    )


def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    mask: Tensor | None,
    training: bool,
    needed: Sequence[bool],
    bias_dtype: torch.dtype | None,
    activation: str | None,
    slope: float,
    variant: str,
    channels_last: bool | None,
    records: Tensor | None = None,
    process: int | None = None,
) -> tuple[Tensor, ...]:
    backend, saved = backend_for(input.device), (input, weight, statistics, mask)
    if channels_last is None:
        channels_last = _is_channels_last(input) if mask is None else bool(mask[-1])
    wanted = eager.wanted_of(needed, weight, bias_dtype)
    options = channels_last, training, variant, _named(activation, slope), wanted
    grads = launch.backward(
        backend, grad_output, saved, *options, exchange := _exchange_of(records, process)
    )
    if exchange and process is None:
        return exchange.records, *(input.new_empty(0) for _ in range(3))
    return tuple(
        input.new_empty(0) if g is None else _as_promised(g, input) if i < 2 else g
        for i, g in enumerate(grads)
    )


def _fake_backward(_: Tensor, input: Tensor, weight: Any, *others: Any) -> tuple[Tensor, ...]:
    needed, bias_dtype = others[3:5]
    return (
        _first_result(_like_input(input) if needed[0] else input.new_empty(0), *others[9:]),
        _like_input(input) if needed[1] else input.new_empty(0),
        weight.new_empty(input.shape[1]) if needed[2] else input.new_empty(0),
        input.new_empty(input.shape[1], dtype=bias_dtype) if needed[3] else input.new_empty(0),
    )


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    input, _, weight, bias, _, _, training, eps, name, slope, variant, last, mask_bytes = inputs[
        :13
    ]
    ctx.is_shared = inputs[13] is not None
    activation = _named(name, slope)
    y, statistics, mask, line = output
    ctx.mark_non_differentiable(statistics, mask, line)
    ctx.set_materialize_grads(False)
    ctx.saves_output = has_bits(activation) and bool(mask_bytes == 0)
    passed = y if ctx.saves_output else mask if has_bits(activation) else None
    ctx.save_for_backward(input, weight, statistics[:-1], passed)
    ctx.facts = training, eps, variant, last, bias, activation


def _differentiate(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    if ctx.is_shared:
        raise NotImplementedError(
            "a recorded SyncBatchNorm has no derivative: record its backward too"
        )
    training, eps, variant, last, bias, activation = ctx.facts
    saved, needed = ctx.saved_tensors, ctx.needs_input_grad[:4]
    operator = torch.ops.bnkernels.backward
    if ctx.saves_output:
        passed = KINDS[activation.name].passes(saved[3])  # type: ignore[misc]
        grad_output = through_bits(grad_output, passed, activation)
        saved, activation = (*saved[:3], None), None

    def masked(g: Tensor) -> Tensor:
        return operator(g, *saved, False, eager.ONLY_RESIDUAL, None, "relu", 0.0, variant, last)[1]

    if torch.is_grad_enabled():
        grads = eager.differentiable_gradients(
            grad_output, saved, training, needed, eps, bias, activation, masked
        )
    else:
        bias_dtype = None if bias is None else bias.dtype
        grads = operator(
            grad_output, *saved, training, needed, bias_dtype, *spelled(activation), variant, last
        )
    return *(g if wanted else None for g, wanted in zip(grads, needed)), *(None,) * len(
        ctx.needs_input_grad[4:]
    )


_library.impl("forward", _forward, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("bnkernels::forward", _fake_forward, lib=_library)
torch.library.register_fake("bnkernels::backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "bnkernels::forward", _differentiate, setup_context=_setup_context, lib=_library
)
