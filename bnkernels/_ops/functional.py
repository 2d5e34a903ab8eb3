"""`batch_norm`, and the way of an unsynchronised call along its route."""

from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad
from torch.compiler import is_dynamo_compiling

from .._activations import DEFAULT_SLOPE
from .._arguments import Norm, activation_named, check_all, check_number, with_vectors
from .._fallback import handoff, primitives
from .._runtime import launch, native
from . import checkpoints, eager, operators
from .route import (
    EMPTY,
    HANDED_OVER,
    OBSERVED,
    TRACED,
    TRANSFORMED,
    WATCHERS,
    Detour,
    activates_apart,
    announce,
    route_of,
)

# `normalise` in native code, for ordinary calls. Both return None for any other.
shortcut = native.Shortcut(native.backends, Norm, eager.apply, WATCHERS, checkpoints.runs)
shortcut_of_function, shortcut_of_layer = shortcut.of_function, shortcut.of_layer


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    variant: str = "auto",
) -> Tensor:
    """`activation(torch.nn.functional.batch_norm(input, ...) + residual)`, in one kernel.

    Args:
        input: Of shape (N, C, ...), with any strides.
        running_mean: Updated in training, where it may be None, and used otherwise.
        running_var: The same, of the unbiased variance.
        weight: One factor for each channel, or None.
        bias: One term for each channel, or None.
        training: Whether to normalise by the batch's own statistics.
        momentum: The batch's share in the updated running statistics.
        eps: Added to the variance.
        activation: None, "relu", "relu6", "leaky_relu", "hardswish", "silu", "gelu", "gelu_tanh" or
            "mish".
        negative_slope: Of "leaky_relu". Any finite number.
        residual: A tensor of the input's shape, which is added before the activation.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
    """
    if type(momentum) is not float:
        momentum = check_number("momentum", momentum)
    fused = None
    if activation is not None or negative_slope is not DEFAULT_SLOPE:
        fused = activation_named(activation, negative_slope)
    tensors = weight, bias, running_mean, running_var, None
    norm = *tensors, training, momentum, eps, fused, variant, False
    output = None if is_dynamo_compiling() else shortcut_of_function(input, residual, norm)
    return normalise(input, residual, Norm(*norm)) if output is None else output


def normalise(input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    if type(norm.eps) is not float:
        norm = norm._replace(eps=check_number("eps", norm.eps))
    route = route_of((input, residual, *norm[:5]), in_eval=not norm.training)
    is_ours = not isinstance(route, Detour) or route.kind == OBSERVED
    if is_ours and activates_apart(input, residual, norm):
        z = normalise(input, residual, norm._replace(activation=None))
        return handoff.epilogue(z, None, *norm.activation or ())
    if isinstance(route, Detour) and route.kind == TRACED:
        return _take(route, input, residual, norm)
    norm = with_vectors(norm, input)
    runs = checkpoints.runs() if norm.training and not is_dynamo_compiling() else None
    if runs or isinstance(route, Detour):
        check_all(input, residual, norm)
    if runs:
        return checkpoints.moving_once(lambda own: _take(route, input, residual, own), norm, runs)
    return _take(route, input, residual, norm)


def _take(
    route: native.Backend | Detour, input: Tensor, residual: Tensor | None, norm: Norm
) -> Tensor:
    if isinstance(route, Detour):
        return _take_detour(route, input, residual, norm)
    if is_grad_enabled():
        if _any_requires_grad(norm.running_mean, norm.running_var):
            check_all(input, residual, norm)
        if _any_requires_grad(input, residual, norm.weight, norm.bias):
            return eager.apply(input, residual, norm.weight, norm.bias, (route, norm))
    return launch.forward(route, input, residual, norm)


def _take_detour(detour: Detour, input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    announce(detour)
    if detour.kind == OBSERVED:
        if not is_dynamo_compiling():
            call = operators.backend_for(input.device), norm
            return eager.apply(input, residual, norm.weight, norm.bias, call)
        from . import compiled

        return compiled.batch_norm(input, residual, norm)
    if detour.kind == EMPTY:
        return primitives.of_empty(input, residual, norm)
    if detour.kind == TRANSFORMED:
        return handoff.to_primitives(input, residual, norm)
    if detour.kind == HANDED_OVER:
        return handoff.to_guarded_stock(input, residual, norm)
    return handoff.to_stock(input, residual, norm)
