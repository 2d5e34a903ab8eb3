"""Decides who computes a call. docs/differences.md lists every route that leads to PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _torch
from .._activations import DEFINITIONS, SMOOTH
from .._arguments import check_tensor
from .._call import Call, tensors_of
from .._dispatch import small_planes
from .._dispatch.plan import AUTO
from .._fallback import notices
from .._fallback.handoff import has_stock_function, mixes_types
from .._kinds import KINDS, Kind
from .._patches import first_patched, place
from .._runtime import native
from .modes import users_mode
from .subclasses import PLAIN_TYPES, carries_only_metadata, why_handed_over

KERNELS = "kernels"  # ours, directly or as operators
STOCK = "stock"  # the stock function, with its own rule for overflows
EMPTY = "empty"  # there is nothing to compute
TRANSFORMED = "transformed"  # torch.func or forward mode, which elementary operations serve
HANDED_OVER = "handed over"  # the kernels cannot serve these tensors
BETTER = "better"  # stock takes less memory or time
WRAPPED = "wrapped"  # the kernels serve plain aliases of these tensors
_SIZE_CHECKS = {kind.size_check: place(torch.nn.functional, kind.size_check) for kind in KINDS}


class Route(NamedTuple):
    name: str
    reason: str = ""
    is_choice: bool = False  # the user loses nothing by it, and so gets no warning
    # Of our checks: "all", or only those of the "options" that stock lacks, or "none", since the
    # arguments may be a tracer's stand-ins.
    checks: str = "all"


def _recorded(by: str, checks: str = "all") -> Route:
    return Route(STOCK, f"{by} records PyTorch's own", True, checks)


@_torch.constant
def is_exporting() -> bool:
    """Asked outside the trace, where torch 2.10 and 2.11 would always say yes."""
    return torch.compiler.is_exporting()


def route_of(tensors: Sequence[Any], even_if_empty: bool = False, in_eval: bool = False) -> Route:
    """The input comes first. The others may be None, or not yet checked."""
    input, compiling = tensors[0], is_dynamo_compiling()
    if not compiling and (
        _torch.is_tracing_quickly() or any(isinstance(t, Proxy) for t in tensors)
    ):
        return _recorded("tracing", checks="none")
    check_tensor("input", input)
    if is_exporting() or (not compiling and _has_no_data(input)):
        return _recorded("export, or a tensor without data,")
    if compiling and _has_unknown_size(input):
        return _recorded("torch.compile, for a size that depends on values,")
    if input.numel() == 0 and not even_if_empty:
        return Route(EMPTY)
    if _torch.KERNELS in _torch.lacks:
        return Route(STOCK, _torch.lacks[_torch.KERNELS])
    if _torch.is_transformed():
        reason = "the kernels have no rule for torch.func or forward-mode derivatives"
        return Route(TRANSFORMED, reason)
    if obstacle := native.obstacle_on(input.device):
        return Route(HANDED_OVER, obstacle)
    is_wrapped = False
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES and isinstance(tensor, Tensor):
            if not carries_only_metadata(tensor):
                return Route(HANDED_OVER, why_handed_over(tensor))
            is_wrapped = True
    if input.layout is not torch.strided:
        return Route(HANDED_OVER, f"input has layout {input.layout}")
    if compiling and in_eval:  # a compiler can fold the stock operator into its neighbours
        return _recorded("torch.compile, in eval,")
    return Route(WRAPPED if is_wrapped else KERNELS)


def route_of_call(
    call: Call, input: Tensor, residual: Tensor | None, kind: Kind, synchronises: bool
) -> Route:
    route = route_of((input, residual, *tensors_of(call)), synchronises, not call.training)
    if route.checks == "none" or synchronises or not has_stock_function(call, kind):
        return route
    if reason := _reason_for_stock(call, input, kind):
        return Route(STOCK, reason, checks="options")
    is_better = route.name == KERNELS and is_stock_better(call, input, residual)
    return Route(BETTER, small_planes.REASON, True) if is_better else route


def is_stock_better(call: Call, input: Tensor, residual: Tensor | None) -> bool:
    """A variant that was asked for is always run."""
    if call.num_groups is None or (plane := math.prod(input.shape[2:])) >= small_planes.SMALL_PLANE:
        return False
    is_ruled = call.variant == AUTO and not call.by_segment
    if not is_ruled or call.activation not in (None, *DEFINITIONS):  # which the checks refuse
        return False
    # Stock also keeps a smooth activation's input, and on a GPU any copy that it makes in float32.
    spares = call.activation in SMOOTH and residual is None
    if input.is_cuda and input.itemsize == 2:
        spares = spares or torch.is_autocast_enabled("cuda") or mixes_types(call, input)
    last, fused = input.ndim > 2 and input.stride(1) == 1, call.activation is not None
    return small_planes.is_left_to_pytorch(plane, input.itemsize, input.is_cpu, last, fused, spares)


def _has_unknown_size(input: Tensor) -> bool:
    """As `x[keep]` has, which may even be empty."""
    from torch.fx.experimental import symbolic_shapes  # which is slow to import

    is_empty = input.numel() == 0
    return symbolic_shapes.guard_or_true(is_empty) != symbolic_shapes.guard_or_false(is_empty)


def _reason_for_stock(call: Call, input: Tensor, kind: Kind) -> str:
    """Why the stock function must get this call as it is, or nothing."""
    if mode := users_mode():
        return f"the {mode} that is active may change what torch's functions return"
    for parameter in (call.weight, call.bias) if kind.per_sample else ():
        if isinstance(parameter, _torch.ExpandedWeight):  # which refuses nearly all else
            return "it is asked for each sample's gradients"
    is_unchecked = call.training and first_patched([_SIZE_CHECKS[kind.size_check]])
    if (
        is_unchecked
        and math.prod(input.shape[2:]) == 1
        and (input.shape[:1] == (1,) or (kind.per_sample and call.num_groups is None))
        and (call.num_groups is None or input.shape[1:2] == (call.num_groups,))
    ):
        return f"it has one value to normalise, and torch's {kind.size_check} is patched"
    return ""


def _has_no_data(input: Tensor) -> bool:
    return input.is_meta or isinstance(input, _torch.FakeTensor)


def announce(route: Route, kind: Kind) -> None:
    """Tells the user that PyTorch computes this call, if it does."""
    if route.is_choice:
        notices.note_choice(route.reason + f" {kind.name}" * (route.name == STOCK))
    elif route.reason:
        notices.hand_over(route.reason, kind.name)
