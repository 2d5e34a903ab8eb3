"""Every way in which a call is handed to PyTorch. Each says so; docs/differences.md lists them."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch

from .._activations import activate
from .._arguments import Norm, real_dtype, with_momentum_on_host
from . import primitives

logger = logging.getLogger("bnkernels")
_warned: set[str] = set()


def warn(reason: str) -> None:
    """Warns, once for each reason, that PyTorch is computing what our kernels would."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"bnkernels: PyTorch computes this batch norm: {reason}", stacklevel=2)


def note_recording(what: str) -> None:
    """Where the stock operator in a graph is the very result that was asked for."""
    logger.info("%s records PyTorch's own batch norm", what)


def note_activation(name: str) -> None:
    """Once for each activation, which is all that PyTorch computes of such a call."""
    if name not in _warned:
        _warned.add(name)
        logger.warning("PyTorch applies the %s of some layers: see docs/differences.md", name)


def note_patch(name: str) -> None:
    if name not in _warned:
        _warned.add(name)
        logger.warning("%s.forward or F.batch_norm was replaced, and runs in our place", name)


def epilogue(
    y: Tensor, residual: Tensor | None, activation: str | None = None, slope: float = 0.0
) -> Tensor:
    """What follows the batch norm itself. TorchScript compiles this too."""
    if residual is not None:
        y = (y + residual).to(y.dtype)
    return y if activation is None else activate(y, activation, slope)


def _as_stock_takes_them(tensors: Sequence[Any], input: Tensor) -> Sequence[Any]:
    """Stock wants parameters and buffers of one type, and float64 beside a float64 input."""
    if not all(isinstance(t, Tensor) or t is None for t in (input, *tensors)):
        return tensors  # a tracer's stand-ins
    real = real_dtype(input.dtype)
    if all(t is None or t.dtype == input.dtype for t in tensors):
        return tensors
    return [t if t is None or t.dtype == real else t.to(real) for t in tensors]


def to_stock(input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    weight, bias, mean, var = _as_stock_takes_them(norm[:4], input)
    momentum: Any = with_momentum_on_host(norm).momentum
    y = F.batch_norm(input, mean, var, weight, bias, norm.training, momentum, norm.eps)
    for running, cast in ((norm.running_mean, mean), (norm.running_var, var)):
        if norm.training and running is not None and cast is not running:
            running.copy_(cast)
    if norm.batches is not None:
        norm.batches.add_(1)
    return epilogue(y, residual, *norm.activation or ())


def memory_of(buffer: Tensor) -> Tensor:
    """An alias, past torch.func's wrappers and past the version counter that autograd checks."""
    while _functorch.is_batchedtensor(buffer) or _functorch.is_gradtrackingtensor(buffer):
        buffer = _functorch.get_unwrapped(buffer)
    return buffer.data


def to_guarded_stock(input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    """`to_stock`, but an overflow does not reach the running statistics."""
    if not norm.training or norm.running_mean is None or norm.running_var is None:
        return to_stock(input, residual, norm)
    buffers, norm = (norm.running_mean, norm.running_var), with_momentum_on_host(norm)
    # Stock moves copies, in a type that holds any finite statistics.
    mean, var = (buffer.to(real_dtype(input.dtype), copy=True) for buffer in buffers)
    y = to_stock(input, residual, norm._replace(running_mean=mean, running_var=var))
    if torch.compiler.is_dynamo_compiling():
        _keep_guarded(norm, mean, var)
        return y
    with torch._C._DisableFuncTorch():
        own = norm._replace(running_mean=memory_of(buffers[0]), running_var=memory_of(buffers[1]))
        _keep_guarded(own, memory_of(mean), memory_of(var))
    return y


def _keep_guarded(norm: Any, mean: Tensor, var: Tensor) -> None:
    mean, var = primitives.guarded(norm, (mean, var), mean.isfinite() & var.isfinite())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(var)


def to_primitives(input: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    y, mean, variance = primitives.normalise(input, norm)
    if norm.training and not torch._C._are_functorch_transforms_active():
        count = input.numel() // input.shape[1]
        primitives.update_running(norm, mean, variance * (count / (count - 1)))
    elif norm.training and norm.running_mean is not None:
        # torch.func lets only the stock operator update buffers that the function captured.
        plain = norm._replace(weight=None, bias=None, activation=None)
        to_guarded_stock(input.detach().to(norm.running_mean.dtype), None, plain)
    return epilogue(y.to(input.dtype), residual, *norm.activation or ())
