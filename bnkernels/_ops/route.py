"""Decides who computes a call. docs/differences.md lists every route that leads to PyTorch."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._activations import is_smooth
from .._arguments import Norm, check_tensor
from .._fallback import handoff
from .._runtime.native import Backend, backends, obstacle_on

TRACED = "traced"  # a tracer records the stock operator; the arguments may be its stand-ins
RECORDED = "recorded"  # the same for export, compiled eval, and tensors without data
EMPTY = "empty"  # there is nothing to compute
TRANSFORMED = "transformed"  # torch.func or forward mode, which elementary operations serve
HANDED_OVER = "handed over"  # the kernels cannot serve these tensors
OBSERVED = "observed"  # the kernels can, but a compiler or a dispatch mode must see an operator

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
# With forward mode's level, these are all that can send plain tensors on a detour.
WATCHERS = (_get_tracing_state, _len_torch_dispatch_stack, _are_functorch_transforms_active)
_EAGER = SimpleNamespace(
    is_exporting=torch.compiler.is_exporting,
    obstacle_on=obstacle_on,
    warn=handoff.warn,
    note_recording=handoff.note_recording,
    note_activation=handoff.note_activation,
    note_patch=handoff.note_patch,
)


class Detour(NamedTuple):
    kind: str
    reason: str = ""


def _facts() -> Any:
    if not is_dynamo_compiling():
        return _EAGER
    from . import compiled

    return compiled


def route_of(
    tensors: tuple[Any, ...], even_if_empty: bool = False, in_eval: bool = False
) -> Backend | Detour:
    """The back end, if its kernels can simply be called on these tensors, and otherwise the detour.

    The input comes first. The others may be None, or not yet checked.
    """
    input, compiling = tensors[0], is_dynamo_compiling()
    if not compiling and (_get_tracing_state() or any(isinstance(t, Proxy) for t in tensors)):
        return Detour(TRACED, "tracing")
    check_tensor("input", input)
    if _facts().is_exporting() or (not compiling and _has_no_data(input)):
        return Detour(RECORDED, "export, or a tensor without data,")
    if input.numel() == 0 and not even_if_empty:
        return Detour(EMPTY)
    if is_transformed():
        reason = "the kernels have no rule for torch.func or forward-mode derivatives"
        return Detour(TRANSFORMED, reason)
    if obstacle := _facts().obstacle_on(input.device):
        return Detour(HANDED_OVER, obstacle)
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES and isinstance(tensor, Tensor):
            return Detour(HANDED_OVER, f"{type(tensor).__name__} is a subclass of Tensor")
    if input.layout is not torch.strided:
        return Detour(HANDED_OVER, f"input has layout {input.layout}")
    if compiling and in_eval:  # a compiler can fold the stock operator into its neighbours
        return Detour(RECORDED, "torch.compile, in eval,")
    if compiling or _len_torch_dispatch_stack():
        return Detour(OBSERVED)
    return backends[input.device]  # type: ignore[return-value]


def _has_no_data(input: Tensor) -> bool:
    return input.is_meta or isinstance(input, FakeTensor)


def is_transformed() -> bool:
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def announce(detour: Detour) -> None:
    """Tells the user that PyTorch computes this call, if it does."""
    if detour.kind in (TRANSFORMED, HANDED_OVER):
        _facts().warn(detour.reason)
    elif detour.kind in (TRACED, RECORDED):
        _facts().note_recording(detour.reason)


def announce_handing_over(reason: str) -> None:
    _facts().warn(reason)


def announce_patch(name: str) -> None:
    _facts().note_patch(name)


def announce_activation(name: str) -> None:
    _facts().note_activation(name)


def activates_apart(input: Tensor, residual: Tensor | None, norm: Norm) -> bool:
    """Whether the kernels must leave the activation to PyTorch, and says so: with a residual, their
    backward cannot rebuild what a smooth one was applied to."""
    if residual is None or not is_smooth(norm.activation) or not torch.is_grad_enabled():
        return False
    if not any(getattr(t, "requires_grad", False) for t in (input, residual, *norm[:2])):
        return False
    _facts().note_activation(norm.activation.name)  # type: ignore[union-attr]
    return True


def backend_or_announce(route: Backend | Detour, input: Tensor) -> Backend | None:
    """For the callers that a compiler does not trace. None if PyTorch must do the work."""
    if not isinstance(route, Detour):
        return route
    announce(route)
    return backends[input.device] if route.kind == OBSERVED else None  # type: ignore[return-value]
