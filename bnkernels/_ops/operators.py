"""The kernels as registered operators, for torch.compile and for dispatch modes.

They change nothing in place: ordinary operations update the running statistics after them, and the
first half of an `Exchange` returns its filled record as its first result.

`statistics` and `write` are the two passes of `forward`, for a compiler that is to repeat only the
second.

They take any strides, so that a compiler need not copy for them. But an activation's bits follow
the forward's layout, and the backward may be handed another. It learns the forward's in one of
three ways: `channels_last` is given; or the last byte of the bits says; or there are no bits, and
the output is saved in their place.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._activations import PIECEWISE_LINEAR
from .._arguments import check_saved, is_channels_last, layout_for, layout_of, real_dtype
from .._call import (
    BUFFERS,
    MEAN,
    ROWS,
    SCALE,
    SHIFT,
    VARIANCE,
    Call,
    Exchange,
    Gradients,
    Result,
    Saved,
    State,
    segments_of,
)
from .._fallback import records, running, segments
from .._masks import dense_copy
from .._runtime import launch, native

_TYPES = {
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
}
_SHARED = {"channels_last": "bool?", "records": "Tensor?", "process": "int?"}
_SHARED |= {name: _TYPES[kind] for name, kind in Call.__annotations__.items()}
ARGUMENTS = {
    "forward": {"input": "Tensor", "residual": "Tensor?", "bytes_of_bits": "SymInt", **_SHARED},
    "statistics": {"input": "Tensor", **_SHARED},
    "write": {"input": "Tensor", "residual": "Tensor?", "bytes_of_bits": "SymInt"}
    | {"statistics": "Tensor", **_SHARED},
    "backward": {"grad_output": "Tensor", "input": "Tensor", "statistics": "Tensor"}
    | {"bits": "Tensor?", "needed": "bool[]", **_SHARED},
}


def _as_promised(output: Tensor, input: Tensor) -> Tensor:
    """Gives the output the strides that the fake operator promised, also along axes of size 1."""
    output = output.contiguous(memory_format=(layout := layout_of(input)))
    if 1 not in input.shape:
        return output
    like = torch.empty(input.shape, device="meta", memory_format=layout)
    return output.as_strided_(input.shape, like.stride())


def _exchange_of(records: Tensor | None, process: int | None) -> Exchange | None:
    if records is None:
        return None
    return Exchange(records.clone() if process is None else records, process)


def _forward(
    input: Tensor, residual: Any, size: int, last: Any, records: Any, process: Any, *fields: Any
) -> tuple[Tensor, ...]:
    x = input if last is None else input.contiguous(memory_format=layout_for(input.ndim, last))
    # Zeroed, because the kernel may leave their end unwritten and an operator's result must repeat.
    bits, exchange = x.new_zeros(size, dtype=torch.uint8), _exchange_of(records, process)
    y, _, state = launch.forward(
        native.launcher_for(x.device),
        Call(*fields),
        x,
        residual,
        True,
        exchange,
        bits if size else None,
    )
    if exchange and process is None:
        return exchange.records, state.statistics.zero_(), bits
    if size and last is None:
        bits[-1].fill_(state.channels_last)
    return _as_promised(y, input), state.statistics, bits


def _fake_forward(
    input: Tensor, _: Any, size: int, __: Any, records: Any, process: Any, *fields: Any
) -> tuple[Tensor, ...]:
    first = input if records is None or process is not None else records
    length = segments_of(Call(*fields), input) * input.shape[1]
    statistics = input.new_empty((len(ROWS), length), dtype=real_dtype(input.dtype))
    bits = input.new_empty(size, dtype=torch.uint8)
    return torch.empty_like(first, memory_format=layout_of(first)), statistics, bits


def _statistics(input: Tensor, _: Any, __: Any, ___: Any, *fields: Any) -> Tensor:
    launcher = native.launcher_for(input.device)
    return launch.forward(launcher, Call(*fields), input, None, True, writes=False)[2].statistics


def _fake_statistics(input: Tensor, *shared: Any) -> Tensor:
    return _fake_forward(input, None, 0, *shared)[1]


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


def _write(input: Tensor, residual: Any, size: int, statistics: Tensor, *shared: Any) -> Any:
    """The residual has a first axis of size 1: see `compiled.py`."""
    residual = None if residual is None else residual[0]
    call = _with_statistics(Call(*shared[3:]), input, statistics)
    return _forward(input, residual, size, *shared[:3], *call)[::2]


def _fake_write(input: Tensor, residual: Any, size: int, _: Tensor, *shared: Any) -> Any:
    return _fake_forward(input, residual, size, *shared)[::2]


def _backward(grad: Tensor, input: Tensor, statistics: Tensor, bits: Any, *others: Any) -> Any:
    needed, last, records, process, *fields = others
    if last is None:
        last = is_channels_last(input) if bits is None else bool(bits[-1])
    state = State(call := Call(*fields), native.launcher_for(input.device), statistics, last)
    exchange = _exchange_of(records, process)
    grads = launch.backward(state, grad, (input, call.weight, bits), needed, exchange)
    results = [
        input.new_empty(0) if g is None else _as_promised(g, input) if index < 2 else g
        for index, g in enumerate(grads)
    ]
    return exchange.records if exchange and process is None else results[0], *results[1:]


def _fake_backward(_: Tensor, input: Tensor, statistics: Tensor, __: Any, *others: Any) -> Any:
    """A gradient that is not needed comes back empty."""
    needed, _, records, process, *fields = others
    call = Call(*fields)
    row = statistics.new_empty(input.shape[:2] if call.by_segment else input.shape[1])
    likes = input, input, row if call.weight is None else call.weight, row
    results = [
        torch.empty_like(like, memory_format=layout_of(like)) if is_needed else input.new_empty(0)
        for like, is_needed in zip(likes, needed)
    ]
    if records is not None and process is None:
        results[0] = torch.empty_like(records)
    return tuple(results)


library = torch.library.Library("bnkernels", "DEF")
for _name, _real, _fake, _results in (
    ("forward", _forward, _fake_forward, 3),
    ("statistics", _statistics, _fake_statistics, 1),
    ("write", _write, _fake_write, 2),
    ("backward", _backward, _fake_backward, 4),
):
    _schema = ", ".join(f"{kind} {name}" for name, kind in ARGUMENTS[_name].items())
    _tags = torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag
    library.define(f"{_name}({_schema}) -> ({', '.join(['Tensor'] * _results)})", tags=_tags)
    library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bnkernels::{_name}", _fake, lib=library)

# A compiler would drop a plain copy and save a view of the user's mask, whose changes go unseen.
library.define("copy_of(Tensor mask) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
library.impl("copy_of", dense_copy, "CompositeExplicitAutograd")
torch.library.register_fake("bnkernels::copy_of", dense_copy, lib=library)


def without_buffers(call: Call, names: Sequence[str]) -> Call:
    nothing: dict[str, Any] = dict.fromkeys(names)
    return call._replace(momentum=0.0, cumulative=False, **nothing)


def update_running(call: Call, x: Tensor, statistics: Tensor, *conditions: Tensor) -> None:
    samples = None if call.running_mean is None else call.segment_size
    rows = (
        segments.averaged_over_segments(statistics[row], x, samples) for row in (MEAN, VARIANCE)
    )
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
    y, statistics, bits = torch.ops.bnkernels.forward(
        *(x, None if residual is None else residual.to(x.dtype), size, last),
        *(exchange or (None, None)),
        *without_buffers(call, BUFFERS if call.training else ()),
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
    return run_forward(
        _with_statistics(state.call, x, state.statistics), x, residual, 0, state.channels_last
    )[0]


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
    grads = torch.ops.bnkernels.backward(
        *(grad, grad if x is None else x, state.statistics, bits, needed, state.channels_last),
        *(exchange or (None, None)),
        *without_buffers(state.call._replace(weight=weight), ("bias", *BUFFERS)),
    )
    if exchange is not None and exchange.process is None:
        exchange.records.copy_(grads[0])
    return tuple(g if is_needed else None for g, is_needed in zip(grads, needed))


def or_launch() -> Any:
    """This module if a dispatch mode must see the kernels, and otherwise `launch`."""
    return sys.modules[__name__] if _torch.dispatch_modes() else launch
