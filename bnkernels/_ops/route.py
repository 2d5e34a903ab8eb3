"""Decides who computes a call. docs/differences.md lists every route that leads to PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .. import _torch
from .._arguments import check_tensor
from .._call import Call
from .._fallback import notices
from .._patches import first_patched, place
from .._runtime import native
from .modes import users_mode
from .subclasses import PLAIN_TYPES, carries_only_metadata, why_handed_over

KERNELS = "kernels"  # ours, directly or as operators
TRACED = "traced"  # a tracer records the stock operator; the arguments may be its stand-ins
RECORDED = "recorded"  # the same for export, compiled eval, and tensors without data
EMPTY = "empty"  # there is nothing to compute
AS_STOCK = "as stock"  # the stock function, with its own checks and its own rule for overflows
TRANSFORMED = "transformed"  # torch.func or forward mode, which elementary operations serve
HANDED_OVER = "handed over"  # the kernels cannot serve these tensors
WRAPPED = "wrapped"  # the kernels serve plain aliases of these tensors
_SIZE_CHECKS = [place(torch.nn.functional, name) for name in _torch.SIZE_CHECKS]


class Route(NamedTuple):
    name: str
    reason: str = ""


@_torch.constant
def is_exporting() -> bool:
    """Asked outside the trace, where torch 2.10 and 2.11 would always say yes."""
    return torch.compiler.is_exporting()


def route_of(tensors: Sequence[Any], even_if_empty: bool = False, in_eval: bool = False) -> Route:
    """The input comes first. The others may be None, or not yet checked."""
    input, compiling = tensors[0], is_dynamo_compiling()
    if not compiling and (_torch.is_tracing() or any(isinstance(t, Proxy) for t in tensors)):
        return Route(TRACED, "tracing")
    check_tensor("input", input)
    if is_exporting() or (not compiling and _has_no_data(input)):
        return Route(RECORDED, "export, or a tensor without data,")
    if input.numel() == 0 and not even_if_empty:
        return Route(EMPTY)
    if _torch.KERNELS in _torch.lacks:
        return Route(AS_STOCK, _torch.lacks[_torch.KERNELS])
    if _torch.is_transformed():
        return Route(
            TRANSFORMED, "the kernels have no rule for torch.func or forward-mode derivatives"
        )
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
        return Route(RECORDED, "torch.compile, in eval,")
    return Route(WRAPPED if is_wrapped else KERNELS)


def reason_for_stock(call: Call, input: Tensor, is_instance: bool) -> str:
    """Why the stock function must get this call as it is, or nothing."""
    if call.mask is not None or not (is_instance or call.segment_size is None):
        return ""  # it has no such arguments
    if mode := users_mode():
        return f"the {mode} that is active may change what torch's functions return"
    for parameter in (call.weight, call.bias) if is_instance else ():
        if isinstance(parameter, _torch.ExpandedWeight):  # which refuses nearly all else
            return "it is asked for each sample's gradients"
    check = _SIZE_CHECKS[1 if is_instance else 0]
    if call.training and first_patched([check]) and _has_one_value(input, is_instance):
        return f"it has one value to normalise, and torch's {check[1]} is patched"
    return ""


def _has_one_value(input: Tensor, is_instance: bool) -> bool:
    return math.prod(input.shape[2:]) == 1 and (is_instance or input.shape[:1] == (1,))


def _has_no_data(input: Tensor) -> bool:
    return input.is_meta or isinstance(input, _torch.FakeTensor)


def announce(route: Route) -> None:
    """Tells the user that PyTorch computes this call, if it does."""
    if route.name in (TRACED, RECORDED):
        notices.note_recording(route.reason)
    elif route.reason:
        notices.warn(route.reason)
