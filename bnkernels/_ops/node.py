"""The autograd node of every call that our kernels serve: eager, compiled or synchronised.

In eager mode the kernels run first, and the node is attached to their result afterwards. No
registered operator comes in between, since calling one costs more than a small kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._activations import DEFINITIONS, PIECEWISE_LINEAR, SMOOTH, through_bits
from .._arguments import check_saved
from .._call import BUFFERS, LEAVES, Call, Exchange, Gradients, Result, Saved, State, tensors_of
from .._fallback import backward, notices, records, sync
from .._fallback.segments import axes_of, spread_parameter
from .._kinds import kind_name_of
from .._masks import mask_of_residual, real
from . import operators
from .recompute.packer import active_packer, users_hooks
from .recompute.saved import CHECKPOINTS
from .subclasses import unwrapped

HIGHER = "the kernels give only plain first derivatives, and these are others"
_LOSSLESS = (CHECKPOINTS, "torch.autograd.graph")  # modules that define hooks


def saves_input(call: Call) -> bool:
    """Whether any gradient depends on the input's values."""
    trains_weight = getattr(call.weight, "requires_grad", False)
    return call.training or call.activation in SMOOTH or trains_weight


def run(launcher: Any, call: Call, x: Tensor, residual: Tensor | None, peers: Any = None) -> Tensor:
    """With `peers`, the launcher may be None: PyTorch then does the work."""
    leaves, packer = (x, residual, call.weight, call.bias, call.input_bias), active_packer()
    saves = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in leaves)
    if packer:
        packer.free_unused()
    hooks = users_hooks() if saves else None
    hooks_module = getattr(hooks[0], "__module__", "") if hooks else ""
    # Hooks run after the kernel, and may raise. A checkpoint's do so only to end its repeat.
    earlier = []
    if hooks and hooks_module != CHECKPOINTS and call.training:
        with _torch.past_modes():
            earlier = [(t, t.detach().clone()) for t in tensors_of(call, BUFFERS) if t is not None]
    with torch.no_grad():
        if peers is None:
            y, bits, state = operators.or_launch().forward(launcher, call, x, residual, saves)
        elif launcher is None:
            y, bits, state = sync.forward(call, x, residual, peers)
        else:
            y, bits, state = _synchronised(launcher, call, x, residual, peers)
    if not saves:
        return y
    # A user's hook may round whatever is saved, which would scramble the bits unseen.
    is_lossy = hooks and hooks_module not in _LOSSLESS
    state = state._replace(call=call, peers=peers, bits=bits if is_lossy else None)
    saves_x = saves_input(call)
    if packer and launcher and saves_x and y.numel():
        packer.offer(x, residual, y, state, passes_hooks=True)
    try:
        return apply(*leaves, (y, state, (x if saves_x else None, call.weight, bits)))
    except BaseException:
        with _torch.past_modes(), torch.inference_mode():
            for buffer, before in earlier:
                _torch.memory_of(buffer).copy_(before)
        raise


def _exchanged(record: Tensor, peers: Any) -> Exchange:
    return Exchange(records.exchange(record, peers), dist.get_rank(peers))


def _synchronised(launcher: Any, call: Call, x: Tensor, residual: Any, peers: Any) -> Result:
    """Sum, one collective, write. Nothing changes before the collective has succeeded."""
    forward = operators.or_launch().forward
    record = records.new(records.FORWARD, x.shape[1], x.device)
    if x.numel():
        forward(launcher, call, x, None, False, Exchange(record))
        return forward(launcher, call, x, residual, True, _exchanged(record, peers))
    # A process with no data merges like the others, on a stand-in whose output is dropped.
    stand_in, unmasked = x.new_zeros(1, x.shape[1]), call._replace(mask=None)
    state = forward(launcher, unmasked, stand_in, None, True, _exchanged(record, peers))[2]
    return torch.empty_like(x), None, state


class BatchNorm(torch.autograd.Function):
    """Ties an output that is already computed into the graph."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        y, ctx.state, saved = arguments[-1]
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return gradients_of(ctx, grad, ctx.saved_tensors)


apply = _torch.lean_apply(BatchNorm)
_torch.mark_nodes(BatchNorm, saves_no_output=True)  # which the hooks of recompute() ask


def gradients_of(ctx: Any, grad: Tensor, saved: Saved) -> Gradients:
    state, needed, grad = ctx.state, ctx.needs_input_grad[:-1], unwrapped(grad)
    if state.bits is not None:
        saved = *saved[:2], state.bits
        if not _torch.keeps_graph():
            ctx.state = state._replace(bits=None)
    is_plain = type(grad) is Tensor and state.launcher is not None
    return *gradients(state, grad, saved, needed, operators.or_launch(), is_plain), None


def gradients(
    state: State, grad: Tensor, saved: Saved, needed: Sequence[bool], kernels: Any, is_plain: bool
) -> Gradients:
    """The backward of every call. `kernels` is `launch` or `operators`, and runs it if
    `is_plain`."""
    is_batched = _torch.is_transformed() or not _torch.has_storage(grad)
    if is_batched and state.peers is not None:
        raise NotImplementedError("SyncBatchNorm has no rule for batched gradients or torch.func")
    if state.launcher is None and saved[2] is not None:  # PyTorch's forward has left bools
        grad, saved = through_bits(grad, saved[2] != 0, state.call), (*saved[:2], None)
        state = state._replace(call=state.call._replace(activation=None))
    has_no_data = state.peers is not None and not grad.numel()
    if not is_plain or is_batched or has_no_data or torch.is_grad_enabled():
        return _differentiable(state, grad, saved, needed, kernels)
    if state.peers is None:
        return kernels.backward(state, grad, saved, needed)
    record = records.new(records.BACKWARD, grad.shape[1], grad.device)
    kernels.backward(state, grad, saved, (False,) * len(LEAVES), Exchange(record))
    return kernels.backward(state, grad, saved, needed, _exchanged(record, state.peers))


def _differentiable(
    state: State, grad: Tensor, saved: Saved, needed: Sequence[bool], kernels: Any
) -> Gradients:
    """The gradients from elementary operations, which autograd can differentiate again."""
    (x, weight, bits), call = saved, state.call
    if state.launcher is not None and grad.numel():
        notices.hand_over(HIGHER, kind_name_of(call))
    check_saved(grad, saved)
    with _torch.past_transforms():
        if x is None:  # no result depends on its values
            x = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
        if bits is not None:  # only the kernels can read them: as a residual's gradient of ones
            fixed = Call(training=False, activation="relu", segment_size=call.segment_size)
            relu = state._replace(call=fixed)
            with torch.no_grad():
                ones = torch.ones_like(x.detach())
                of_residual = [leaf == "residual" for leaf in LEAVES]
                passed = kernels.backward(relu, ones, (x, None, bits), of_residual)[1] != 0
    if bits is not None:
        grad = through_bits(grad, passed, call)
    if (bias := call.input_bias) is not None:  # the saved mean allows for all but its derivative
        x = x + spread_parameter(bias - bias.detach(), x)
    of_input, *of_parameters = backward.gradients(grad, x, weight, state)
    results = (
        of_input,
        real(grad, mask_of_residual(call)).clone() if needed[1] else None,
        *of_parameters,
        of_input.sum(axes_of(x)[1:]) if needed[4] else None,
    )
    return tuple(g if is_needed else None for g, is_needed in zip(results, needed))


# The operators that make an output have the same backward, for graphs that have recorded them.
def _save_for_operator(
    name: str, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]
) -> None:
    given, y, bits = dict(zip(operators.ARGUMENTS[name], inputs)), output[0], output[-1]
    how = operators.parsed(given["settings"])
    call = how.with_tensors(given["weight"], given["bias"], given["mask"])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.state = State(call, "an operator", given.get("statistics", output[1]), how.channels_last)
    ctx.is_shared = given.get("records") is not None
    has_bits, is_piecewise = given["bytes_of_bits"] != 0, call.activation in PIECEWISE_LINEAR
    in_their_place = y if is_piecewise and not has_bits else None
    own_bits = bits if is_piecewise and has_bits else None
    ctx.save_for_backward(given["input"], call.weight, own_bits, in_their_place)


def _differentiate_operator(name: str, ctx: Any, grad: Tensor | None, *_: Any) -> Gradients:
    if ctx.is_shared:
        raise NotImplementedError("a recorded SyncBatchNorm has no derivative: record it as well")
    names = operators.ARGUMENTS[name]
    needed = [leaf in names and ctx.needs_input_grad[names.index(leaf)] for leaf in LEAVES]
    if grad is None:
        return (None,) * len(names)
    state, (*saved, output) = ctx.state, ctx.saved_tensors
    if output is not None:  # which shows the values that passed the activation
        passes: Any = DEFINITIONS[state.call.activation].passes
        grad = through_bits(grad, passes(output), state.call)
        state = state._replace(call=state.call._replace(activation=None))
    # With nothing between the add and the output, the kernel would only copy the gradient.
    is_as_given = needed[1] and not state.call.activation and mask_of_residual(state.call) is None
    needed[1] = needed[1] and not is_as_given
    grads = gradients(state, grad, tuple(saved), needed, operators, True) if any(needed) else ()
    by_name: Any = dict(zip(LEAVES, grads)) | ({"residual": grad} if is_as_given else {})
    if name == "write" and (of_residual := by_name.get("residual")) is not None:
        by_name["residual"] = of_residual.unsqueeze(0)
    return tuple(map(by_name.get, names))


for _name in ("forward", "write"):
    torch.library.register_autograd(
        f"bnkernels::{_name}",
        functools.partial(_differentiate_operator, _name),
        setup_context=functools.partial(_save_for_operator, _name),
        lib=operators.library,
    )


class _Moving(torch.autograd.Function):
    """torch takes no derivative for an operator that changes its arguments. So `train` is one that
    a compiler traces through, to this function."""

    forward = staticmethod(lambda *arguments: torch.ops.bnkernels.forward_(*arguments))
    setup_context = staticmethod(functools.partial(_save_for_operator, "forward_"))
    backward = staticmethod(functools.partial(_differentiate_operator, "forward_"))


operators.library.define("train" + operators.SCHEMAS["forward_"])
operators.library.impl("train", _Moving.apply, "CompositeImplicitAutograd")
