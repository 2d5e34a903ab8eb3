"""The ways in which PyTorch computes a call. docs/differences.md lists them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .. import _torch
from .._activations import activate
from .._arguments import real_dtype
from .._call import PER_CHANNEL, Call, tensors_of, with_momentum_on_host
from .._masks import mask_of_residual, real
from . import padding, primitives, segments


def epilogue(
    y: Tensor, residual: Tensor | None, activation: str | None = None, slope: float = 0.0
) -> Tensor:
    """What follows the batch norm itself. TorchScript compiles this too."""
    if residual is not None:
        y = (y + residual).to(y.dtype)
    return y if activation is None else activate(y, activation, slope)


def as_one_node(function: Callable[..., Tensor], *arguments: Any) -> Any:
    """Under torch.fx it records the call, since a Proxy has no rank for the function to look at."""
    proxy = next((each for each in arguments if isinstance(each, Proxy)), None)
    if proxy is None:
        return function(*arguments)
    return proxy.tracer.create_proxy("call_function", function, arguments, {})


def epilogue_of(call: Call, y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is not None and mask_of_residual(call) is not None:
        residual = as_one_node(real, residual, call.mask)
    return epilogue(y, residual, call.activation, call.negative_slope)


def _as_stock_takes_them(tensors: Sequence[Any], input: Tensor) -> Sequence[Any]:
    """Stock wants parameters and buffers of one type, and float64 beside a float64 input."""
    if not all(isinstance(t, Tensor) or t is None for t in (input, *tensors)):
        return tensors  # a tracer's stand-ins
    wide = real_dtype(input.dtype)
    if all(t is None or t.dtype == input.dtype for t in tensors):
        return tensors
    return [t if t is None or t.dtype == wide else t.to(wide) for t in tensors]


def to_stock(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    weight, bias, mean, var = _as_stock_takes_them(tensors_of(call, PER_CHANNEL), input)
    momentum: Any = with_momentum_on_host(call).momentum
    tensors, size = (mean, var, weight, bias), call.segment_size
    if call.mask is not None:
        y = as_one_node(
            padding.as_stock, input, call.mask, *tensors, call.training, momentum, call.eps
        )
    elif size is None:
        y = F.batch_norm(input, mean, var, weight, bias, call.training, momentum, call.eps)
    elif size == 1:  # which is one stock operator, for a tracer to record
        y = F.instance_norm(input, *tensors, call.training, momentum, call.eps)
    else:
        y = as_one_node(segments.as_stock, input, size, *tensors, momentum, call.eps)
    for running, cast in ((call.running_mean, mean), (call.running_var, var)):
        if call.training and running is not None and cast is not running:
            running.copy_(cast)
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return epilogue_of(call, y, residual)


def to_guarded_stock(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    """`to_stock`, but an overflow does not reach the running statistics."""
    if not call.training or call.running_mean is None or call.running_var is None:
        return to_stock(call, input, residual)
    buffers, call = (call.running_mean, call.running_var), with_momentum_on_host(call)
    # Stock moves copies, in a type that holds any finite statistics.
    mean, var = (buffer.to(real_dtype(input.dtype), copy=True) for buffer in buffers)
    y = to_stock(call._replace(running_mean=mean, running_var=var), input, residual)
    if torch.compiler.is_dynamo_compiling():
        _keep_guarded(call, mean, var)
        return y
    with _torch.past_transforms():
        own = call._replace(
            running_mean=_torch.memory_of(buffers[0]), running_var=_torch.memory_of(buffers[1])
        )
        _keep_guarded(own, _torch.memory_of(mean), _torch.memory_of(var))
    return y


def _keep_guarded(call: Any, mean: Tensor, var: Tensor) -> None:
    mean, var = primitives.guarded(call, (mean, var), mean.isfinite() & var.isfinite())
    call.running_mean.copy_(mean)
    call.running_var.copy_(var)


def to_primitives(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    y, mean, variance = primitives.normalise(input, call)
    if call.training and not _torch.is_in_transform():
        size = call.segment_size
        statistics = mean, primitives.unbiased(variance, input, size, call.mask)
        primitives.update_running(
            call, *(segments.averaged_over_segments(t, input, size) for t in statistics)
        )
    elif call.training and call.running_mean is not None:
        # torch.func lets only the stock operator update buffers that the function captured.
        plain = call._replace(weight=None, bias=None, activation=None)
        to_guarded_stock(plain, input.detach().to(call.running_mean.dtype), None)
    return epilogue_of(call, y.to(input.dtype), residual)
