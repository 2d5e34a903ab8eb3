"""The kernels as registered operators, for torch.compile and for dispatch modes.

`forward` changes nothing in place: ordinary operations update the running statistics after it, and
the first half of an `Exchange` returns its filled record as its first result. `forward_` moves the
running statistics itself, which spares a compiled layer two launches.

Each argument costs the host time in every step. So all that is no tensor goes as one constant, the
`settings`, which is parsed only once.

`statistics` and `write` are the two passes of `forward`, for a compiler that is to repeat only the
second. The first has such a twin too.

They take any strides, so that a compiler need not copy for them. But an activation's bits follow
the forward's layout, and the backward may be handed another. So for a call with bits, the settings
of both directions name one layout, in which the kernels then work.
"""

import functools
import inspect
import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._activations import PIECEWISE_LINEAR
from .._arguments import check_saved, is_channels_last, layout_for, layout_of, real_dtype
from .._call import (
    BUFFERS,
    MEAN,
    ROWS,
    SCALE,
    SHIFT,
    TENSORS,
    VARIANCE,
    Call,
    Exchange,
    Gradients,
    Result,
    Saved,
    State,
    segments_of,
    taking,
)
from .._fallback import records, running, segments
from .._masks import dense_copy
from .._runtime import launch, native

_FIELDS = [name for name in Call._fields if name not in TENSORS]


class Settings(NamedTuple):
    call: Call  # with no tensors
    channels_last: bool | None = None
    process: int | None = None  # of an `Exchange`
    needed: Sequence[bool] = ()  # in a backward, the gradients

    def with_tensors(self, weight: Any, bias: Any, mask: Any, buffers: Any = (None,) * 3) -> Call:
        return Call._make((weight, bias, *buffers, mask, None, *self.call[len(TENSORS) :]))


def as_text(call: Call, *others: Any, moves: bool = False) -> str:
    """`others` are the further fields of `Settings`. The momentum counts only if it `moves`."""
    call = call if moves else call._replace(momentum=0.0, cumulative=False)
    values = [getattr(call, name) for name in _FIELDS]
    if is_dynamo_compiling():  # where a number may be a symbol
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # which is slow to import

        values = [guard_scalar(v) if type(v) in (int, float) else v for v in values]
    return _dumped(tuple(values), others)


@_torch.constant
def _dumped(values: Sequence[Any], others: Sequence[Any]) -> str:
    own = {name: v for name, v in zip(_FIELDS, values) if v != getattr(Call(), name)}
    return json.dumps([own, *others])


@functools.lru_cache(1024)
def parsed(text: str) -> Settings:
    fields, *others = json.loads(text)
    return Settings(Call(**fields), *others)


def in_channels_last(text: str) -> str:
    fields, _, *others = json.loads(text)
    return json.dumps([fields, True, *others])


def _as_promised(output: Tensor, input: Tensor) -> Tensor:
    """Gives the output the strides that the fake operator promised, also along axes of size 1."""
    if 1 not in input.shape and output.stride() == input.stride():
        return output
    like = torch.empty(input.shape, device="meta", memory_format=(layout := layout_of(input)))
    return output.contiguous(memory_format=layout).as_strided_(input.shape, like.stride())


def _exchange_of(records: Tensor | None, process: int | None) -> Exchange | None:
    if records is None:
        return None
    return Exchange(records.clone() if process is None else records, process)


def _launch(
    call: Call, input: Tensor, residual: Any, size: int, last: Any, exchange: Exchange | None
) -> tuple[Tensor, Tensor, Tensor]:
    x = input if last is None else input.contiguous(memory_format=layout_for(input.ndim, last))
    bits, launcher = x.new_empty(size, dtype=torch.uint8), native.launcher_for(x.device)
    given_bits = bits if size else None
    y, _, state = launch.forward(launcher, call, x, residual, True, exchange, given_bits)
    if exchange and exchange.process is None:
        return exchange.records, state.statistics.zero_(), bits
    return _as_promised(y, input), state.statistics, bits


def _forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    records: Tensor | None,
    bytes_of_bits: int,
    settings: str,
) -> tuple[Tensor, Tensor, Tensor]:
    how = parsed(settings)
    call = how.with_tensors(weight, bias, mask, (running_mean, running_var, num_batches_tracked))
    exchange = _exchange_of(records, how.process)
    return _launch(call, input, residual, bytes_of_bits, how.channels_last, exchange)


def _fake_forward(
    input: Tensor, settings: str, bytes_of_bits: int, records: Any = None, **_: Any
) -> Any:
    first = input if records is None or parsed(settings).process is not None else records
    y, bits = _like(first), input.new_empty(bytes_of_bits, dtype=torch.uint8)
    return y, _fake_statistics(input, settings), bits


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=layout_of(tensor))


def _statistics(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    num_batches_tracked: Tensor | None,
    settings: str,
) -> Tensor:
    launcher = native.launcher_for(input.device)
    buffers = running_mean, running_var, num_batches_tracked
    call = parsed(settings).with_tensors(weight, bias, mask, buffers)
    return launch.forward(launcher, call, input, None, True, writes=False)[2].statistics


def _fake_statistics(input: Tensor, settings: str, **_: Any) -> Tensor:
    length = segments_of(parsed(settings).call, input) * input.shape[1]
    return input.new_empty((len(ROWS), length), dtype=real_dtype(input.dtype))


def _with_statistics(call: Call, x: Tensor, statistics: Tensor) -> Call:
    """An eval call that applies a forward's scale and shift again. Its variance is exactly 1."""
    mean, scale, shift = (statistics[row].view(-1, x.shape[1]) for row in (MEAN, SCALE, SHIFT))
    return call._replace(
        weight=scale,
        bias=shift,
        running_mean=mean,
        running_var=torch.ones_like(mean),
        num_batches_tracked=None,
        training=False,
        eps=0.0,
        by_segment=True,
        num_groups=None,
    )


def _write(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    bytes_of_bits: int,
    settings: str,
) -> tuple[Tensor, Tensor]:
    """The residual has a first axis of size 1: see `compiled.py`."""
    how = parsed(settings)
    call = _with_statistics(how.with_tensors(weight, bias, mask), input, statistics)
    residual = None if residual is None else residual[0]
    y, _, bits = _launch(call, input, residual, bytes_of_bits, how.channels_last, None)
    return y, bits


def _fake_write(input: Tensor, bytes_of_bits: int, **_: Any) -> Any:
    return _like(input), input.new_empty(bytes_of_bits, dtype=torch.uint8)


def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    statistics: Tensor,
    bits: Tensor | None,
    records: Tensor | None,
    input_bias: Tensor | None,
    settings: str,
) -> list[Tensor]:
    """It returns only the gradients that are needed."""
    how = parsed(settings)
    last = is_channels_last(input) if how.channels_last is None else how.channels_last
    call = taking(how.with_tensors(weight, None, mask), input_bias)
    exchange = _exchange_of(records, how.process)
    state = State(call, native.launcher_for(input.device), statistics, last)
    grads = launch.backward(state, grad_output, (input, weight, bits), how.needed, exchange)
    if exchange and exchange.process is None:
        return [exchange.records]
    return [_as_promised(g, input) if i < 2 else g for i, g in enumerate(grads) if g is not None]


def _fake_backward(
    input: Tensor, weight: Any, statistics: Tensor, records: Any, settings: str, **_: Any
) -> list[Tensor]:
    how = parsed(settings)
    if records is not None and how.process is None:
        return [torch.empty_like(records)]
    row = statistics.new_empty(input.shape[:2] if how.call.by_segment else input.shape[1])
    rows = row if how.call.segment_size is None else statistics[MEAN].view(-1, input.shape[1])
    likes = input, input, row if weight is None else weight, row, rows
    return [_like(like) for like, is_needed in zip(likes, how.needed) if is_needed]


library = torch.library.Library("bnkernels", "DEF")
ARGUMENTS: dict[str, list[str]] = {}  # their names, for each operator
SCHEMAS: dict[str, str] = {}


def _define(name: str, real: Any, fake: Any, changes: Sequence[str] = ()) -> None:
    """`fake` gets its arguments by name."""
    ARGUMENTS[name] = names = [*inspect.signature(real).parameters]
    tags = torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag
    SCHEMAS[name] = torch.library.infer_schema(real, mutates_args=changes)
    library.define(name + SCHEMAS[name], tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"bnkernels::{name}", lambda *given: fake(**dict(zip(names, given))), lib=library
    )


_define("forward", _forward, _fake_forward)
_define("forward_", _forward, _fake_forward, BUFFERS)
_define("statistics", _statistics, _fake_statistics)
_define("statistics_", _statistics, _fake_statistics, BUFFERS)
_define("write", _write, _fake_write)
_define("backward", _backward, _fake_backward)

# A compiler would drop a plain copy and save a view of the user's mask, whose changes go unseen.
library.define("copy_of(Tensor mask) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
library.impl("copy_of", dense_copy, "CompositeExplicitAutograd")
torch.library.register_fake("bnkernels::copy_of", dense_copy, lib=library)


def update_running(call: Call, x: Tensor, statistics: Tensor, *conditions: Tensor) -> None:
    samples = None if call.running_mean is None else call.segment_size
    rows = (segments.averaged_over_segments(statistics[i], x, samples) for i in (MEAN, VARIANCE))
    running.update(call, *rows, *conditions)


def run_forward(
    call: Call,
    x: Tensor,
    residual: Any,
    size: int,
    last: bool | None,
    exchange: Exchange | None = None,
) -> tuple[Tensor, ...]:
    """The operator, and the update of the running statistics."""
    residual = None if residual is None else residual.to(x.dtype)
    mean, var = (None, None) if call.training else (call.running_mean, call.running_var)
    shared, process = exchange or (None, None)
    y, statistics, bits = torch.ops.bnkernels.forward(
        *(x, residual, call.weight, call.bias, call.mask, mean, var, None, shared, size),
        as_text(call, last, process),
    )
    if exchange is not None and exchange.process is None:
        exchange.records.copy_(y)
    elif call.training:
        conditions = () if exchange is None else records.counts_and_moves(exchange.records)
        update_running(call, x, statistics, *conditions)
    return y, statistics, bits


# The next three do what `launch`'s do, and a node saves the same tensors with either. So a dispatch
# mode may be on in only one direction, or in only one run of a checkpoint.


def forward(
    launcher: Any, call: Call, x: Tensor, residual: Any, _: bool, exchange: Exchange | None = None
) -> Result:
    last, has_bits = is_channels_last(x), call.activation in PIECEWISE_LINEAR
    size = (
        launch.bytes_of_bits(launcher, x.shape, x.dtype, last, call.segment_size) if has_bits else 0
    )
    y, statistics, bits = run_forward(call, x, residual, size, last, exchange)
    return y, bits if has_bits else None, State(call, launcher, statistics, last)


def rebuild(state: State, x: Tensor, residual: Tensor | None) -> Tensor:
    x = x.detach().contiguous(memory_format=layout_for(x.ndim, state.channels_last))
    residual = None if residual is None else residual.detach()
    call = _with_statistics(state.call, x, state.statistics)
    return run_forward(call, x, residual, 0, state.channels_last)[0]


def backward(
    state: State,
    grad: Tensor,
    saved: Saved,
    needed: Sequence[bool],
    exchange: Exchange | None = None,
) -> Gradients:
    """It is given no bias, which a compiler would save. Its gradient has the statistics' type."""
    check_saved(grad, saved)
    x, weight, bits = saved
    shared, process = exchange or (None, None)
    grads = torch.ops.bnkernels.backward(
        *(grad, grad if x is None else x, weight, state.call.mask, state.statistics, bits, shared),
        state.call.input_bias,
        as_text(state.call, state.channels_last, process, needed),
    )
    if shared is not None and process is None:
        shared.copy_(grads.pop())
    return tuple(grads.pop(0) if is_needed else None for is_needed in needed)


def or_launch() -> Any:
    """This module if a dispatch mode must see the kernels, and otherwise `launch`."""
    return sys.modules[__name__] if _torch.dispatch_modes() else launch
