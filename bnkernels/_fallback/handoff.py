"""The ways in which PyTorch computes a call. docs/differences.md lists them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .. import _torch
from .._arguments import layout_of, real_dtype
from .._call import PER_CHANNEL, Call, tensors_of, with_momentum_on_host
from .._kinds import Kind
from .._masks import mask_of_residual, real
from .._patches import place
from . import forward, running
from .forward import epilogue
from .segments import averaged_over_segments, spread

_ORIGINALS = {name: place(F, name)[2] for name in ("batch_norm", "instance_norm", "group_norm")}


def _by_function(name: str, x: Tensor, call: Any) -> Tensor:
    """By torch's own, even after `F.group_norm = bnkernels.group_norm`, which would never end."""
    function = _ORIGINALS[name] or getattr(F, name)
    if name == "group_norm":
        # A GPU's takes a mix of types only under autocast.
        is_refused = isinstance(x, Tensor) and x.is_cuda and not torch.is_autocast_enabled("cuda")
        if is_refused and x.itemsize == 2 and mixes_types(call, x):
            return _by_function(name, x.float(), call).to(x.dtype)
        return function(x, call.num_groups, call.weight, call.bias, call.eps)
    tensors = call.running_mean, call.running_var, call.weight, call.bias
    return function(x, *tensors, call.training, call.momentum, call.eps)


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


def has_stock_function(call: Call, kind: Kind) -> bool:
    """Stock takes no mask, and makes no ghost batches."""
    return call.mask is None and (kind.per_sample or call.segment_size is None)


def to_stock(call: Call, input: Tensor, residual: Tensor | None, kind: Kind) -> Tensor:
    if call.by_segment:  # stock takes no weight or bias for each sample
        plain = call._replace(weight=None, bias=None, activation=None, by_segment=False)
        y = to_stock(plain, input.to(real_dtype(input.dtype)), None, kind)
        y = forward.affine(y, call.weight, call.bias)
        return epilogue_of(call, y.to(input.dtype), residual)
    weight, bias, mean, var = _as_stock_takes_them(tensors_of(call, PER_CHANNEL), input)
    cast = with_momentum_on_host(call)._replace(
        weight=weight, bias=bias, running_mean=mean, running_var=var
    )
    if has_stock_function(call, kind):
        y = _by_function(kind.function, input, cast)
    else:
        settings = call.training, cast.momentum, call.eps, call.segment_size, call.mask
        y = as_one_node(forward.as_stock, input, mean, var, weight, bias, *settings)
    for buffer, moved in ((call.running_mean, mean), (call.running_var, var)):
        if call.training and buffer is not None and moved is not buffer:
            buffer.copy_(moved)
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return epilogue_of(call, y, residual)


def mixes_types(call: Call, input: Tensor) -> bool:
    return any(isinstance(t, Tensor) and t.dtype != input.dtype for t in (call.weight, call.bias))


def to_stock_in_our_place(call: Call, input: Tensor, residual: Tensor | None, kind: Kind) -> Tensor:
    """`to_stock`, with the type and the layout that the kernels would have given."""
    if mixes_types(call, input):  # which stock takes only on a CPU, and with a weight
        x = input if input.is_cpu and call.weight is not None else input.to(real_dtype(input.dtype))
        y = to_stock(call._replace(activation=None), x, None, kind)
    else:
        y = _by_function(kind.function, input, call)
    y = epilogue(y.to(input.dtype).contiguous(memory_format=layout_of(input)), residual)
    # These two need only their result, so working in place keeps less.
    if call.activation == "leaky_relu" and call.negative_slope >= 0:
        return F.leaky_relu_(y, call.negative_slope)
    return y.relu_() if call.activation == "relu" else epilogue_of(call, y, None)


def to_guarded_stock(call: Call, input: Tensor, residual: Tensor | None, kind: Kind) -> Tensor:
    """`to_stock`, but an overflow does not reach the running statistics."""
    if not call.training or call.running_mean is None or call.running_var is None:
        return to_stock(call, input, residual, kind)
    buffers, call = (call.running_mean, call.running_var), with_momentum_on_host(call)
    # Stock moves copies, in a type that holds any finite statistics.
    mean, var = (buffer.to(real_dtype(input.dtype), copy=True) for buffer in buffers)
    y = to_stock(call._replace(running_mean=mean, running_var=var), input, residual, kind)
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
    mean, var = running.guarded(call, (mean, var), mean.isfinite() & var.isfinite())
    call.running_mean.copy_(mean)
    call.running_var.copy_(var)


def to_operations(call: Call, input: Tensor, residual: Tensor | None, kind: Kind) -> Tensor:
    """Elementary operations, whose derivatives are right in every mode and to any order."""
    size, mask, affine = call.segment_size, call.mask, (call.weight, call.bias, call.eps)
    if not call.training:
        assert call.running_mean is not None and call.running_var is not None
        x = input.to(real_dtype(input.dtype))
        deviations = real(x - spread(call.running_mean, x), mask)
        y = real(forward.scaled(deviations, call.running_var.to(x.dtype), *affine, None), mask)
        return epilogue_of(call, y.to(input.dtype), residual)
    y, mean, variance = forward.by_own_statistics(input, *affine, size, mask, call.num_groups)
    if not _torch.is_in_transform():
        statistics = mean, forward.unbiased(variance, input, size, mask)
        running.update(call, *(averaged_over_segments(t, input, size) for t in statistics))
    elif call.running_mean is not None:
        # torch.func lets only the stock operator update buffers that the function captured.
        plain = call._replace(weight=None, bias=None, activation=None)
        to_guarded_stock(plain, input.detach().to(call.running_mean.dtype), None, kind)
    return epilogue_of(call, y.to(input.dtype), residual)


def of_empty(call: Call, input: Tensor, residual: Tensor | None, _: Kind) -> Tensor:
    """An empty output, through which every parameter gets a zero gradient."""
    y = input.clone() if residual is None else input + residual.to(input.dtype)
    for parameter in (call.weight, call.bias):
        if parameter is not None:
            y = y + parameter.sum().to(y.dtype)
    if call.num_batches_tracked is not None:
        call.num_batches_tracked.add_(1)
    return y
