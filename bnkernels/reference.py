"""Batch normalisation in float64 NumPy, short enough to audit. Channels are axis 1."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["backward", "forward"]

_Array = NDArray[np.float64]


def _per_channel(values: ArrayLike, x: _Array) -> _Array:
    return np.asarray(values, np.float64).reshape(-1, *[1] * (x.ndim - 2))


def _sum(x: _Array) -> _Array:
    # NumPy adds pairwise only along a contiguous axis.
    return np.ascontiguousarray(np.moveaxis(x, 1, 0)).reshape(x.shape[1], -1).sum(axis=1)


def _split(x: _Array, size: int) -> list[_Array]:
    """Into segments of this many samples. The remainder joins the last."""
    return np.split(x, range(size, len(x) - size + 1, size))


def _real(mask: ArrayLike, x: _Array, ghost_size: int | None) -> NDArray[np.bool_]:
    """An index into the positions of x, once its channels come last."""
    real, shape = np.asarray(mask), (len(x), 1, *x.shape[2:])
    if ghost_size is not None:
        raise ValueError("a mask cannot be used with ghost_size")
    full = np.expand_dims(real, 1) if real.ndim == x.ndim - 1 > 0 else real
    fits = full.ndim == x.ndim and all(a in (1, b) for a, b in zip(full.shape, shape))
    if real.dtype != bool or not fits:
        raise ValueError(
            f"mask is {real.dtype} of shape {real.shape}, but must be bool of shape "
            f"{shape[:1] + shape[2:]} or {shape}, and True means real"
        )
    return np.broadcast_to(full, shape)[:, 0]


def _gathered(x: _Array, real: NDArray[np.bool_]) -> _Array:
    return np.moveaxis(x, 1, -1)[real]


def _scattered(rows: _Array, x: _Array, real: NDArray[np.bool_]) -> _Array:
    result = np.zeros_like(x)
    np.moveaxis(result, 1, -1)[real] = rows
    return result


def forward(
    input: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    ghost_size: int | None = None,
    mask: ArrayLike | None = None,
) -> tuple[_Array, _Array, _Array]:
    """Returns (output, mean, invstd).

    Args:
        input: Of shape (N, C, ...).
        weight: One factor for each channel, or None.
        bias: One term for each channel, or None.
        eps: Added to the variance.
        mean: For eval. By default the batch's.
        var: The same.
        ghost_size: In training, the samples in each segment; 1 gives instance norm. The mean and
            invstd then have a row for each segment.
        mask: As in `batch_norm`: true where a position is real.
    """
    x = np.asarray(input, np.float64)
    if mask is not None:
        real = _real(mask, x, ghost_size)
        rows, *statistics = forward(_gathered(x, real), weight, bias, eps, mean=mean, var=var)
        return _scattered(rows, x, real), statistics[0], statistics[1]
    if ghost_size is not None and mean is None:
        outputs, means, invstds = zip(
            *(forward(s, weight, bias, eps) for s in _split(x, ghost_size))
        )
        return np.concatenate(outputs), np.stack(means), np.stack(invstds)
    count = max(1, x.size // x.shape[1])
    mean = _sum(x) / count if mean is None else np.array(mean, np.float64)
    centred = x - _per_channel(mean, x)
    var = _sum(centred**2) / count if var is None else np.asarray(var, np.float64)
    invstd = 1 / np.sqrt(var + eps)
    output = centred * _per_channel(invstd, x)
    if weight is not None:
        output = output * _per_channel(weight, x)
    if bias is not None:
        output = output + _per_channel(bias, x)
    return output, mean, invstd


def backward(
    grad_output: ArrayLike,
    input: ArrayLike,
    weight: ArrayLike | None,
    mean: ArrayLike,
    invstd: ArrayLike,
    *,
    training: bool = True,
    ghost_size: int | None = None,
    mask: ArrayLike | None = None,
) -> tuple[_Array, _Array, _Array]:
    """Returns (grad_input, grad_weight, grad_bias).

    Args:
        grad_output: The gradient of the forward's output.
        input: The forward's.
        weight: The forward's, or None.
        mean: As the forward returned it.
        invstd: The same.
        training: Whether the statistics are the batch's, and so depend on the input.
        ghost_size: The forward's.
        mask: The same.
    """
    x, g = np.asarray(input, np.float64), np.asarray(grad_output, np.float64)
    if mask is not None:
        real = _real(mask, x, ghost_size)
        rows, of_weight, of_bias = backward(
            _gathered(g, real), _gathered(x, real), weight, mean, invstd, training=training
        )
        return _scattered(rows, x, real), of_weight, of_bias
    if ghost_size is not None and training:
        parts = zip(
            _split(g, ghost_size), _split(x, ghost_size), np.asarray(mean), np.asarray(invstd)
        )
        inputs, weights, biases = zip(*(backward(a, b, weight, m, i) for a, b, m, i in parts))
        return np.concatenate(inputs), np.sum(weights, axis=0), np.sum(biases, axis=0)
    count = max(1, x.size // x.shape[1])
    normalised = (x - _per_channel(mean, x)) * _per_channel(invstd, x)
    grad_weight, grad_bias = _sum(g * normalised), _sum(g)
    if training:  # the statistics depend on the input too
        g = g - (_per_channel(grad_bias, x) + normalised * _per_channel(grad_weight, x)) / count
    grad_input = g * _per_channel(invstd, x)
    if weight is not None:
        grad_input = grad_input * _per_channel(weight, x)
    return grad_input, grad_weight, grad_bias
