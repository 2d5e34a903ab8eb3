"""Batch, instance and group norm in float64 NumPy, short enough to audit. Channels are axis 1."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["backward", "forward"]

_Array = NDArray[np.float64]


def _per_channel(values: ArrayLike, x: _Array) -> _Array:
    return np.asarray(values, np.float64).reshape(-1, *[1] * (x.ndim - 2))


def _sum(x: _Array) -> _Array:
    # NumPy adds pairwise only along a contiguous axis.
    return np.ascontiguousarray(np.moveaxis(x, 1, 0)).reshape(x.shape[1], -1).sum(axis=1)


def _average(x: _Array, num_groups: int | None) -> _Array:
    """For each channel: its own average, or its group's."""
    averages = _sum(x) / max(1, x.size // x.shape[1])
    if num_groups is None:
        return averages
    return averages.reshape(num_groups, -1).mean(axis=1).repeat(x.shape[1] // num_groups)


def _segment_size(x: _Array, ghost_size: int | None, num_groups: int | None) -> int | None:
    if num_groups is None:
        return ghost_size
    if ghost_size is not None or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups must divide the {x.shape[1]} channels, with no ghost_size")
    return 1


def _rows(values: ArrayLike | None, count: int) -> list[Any]:
    """A weight or a bias for each segment."""
    return list(np.asarray(values)) if np.ndim(values) == 2 else [values] * count  # type: ignore[arg-type]


def _split(x: _Array, size: int) -> list[_Array]:
    """Into segments of this many samples. The remainder joins the last."""
    return np.split(x, range(size, len(x) - size + 1, size))


def _real(mask: ArrayLike, x: _Array, ghost_size: int | None) -> NDArray[np.bool_]:
    """An index into the positions of x, once its channels come last."""
    real, shape = np.asarray(mask), (len(x), 1, *x.shape[2:])
    if ghost_size is not None:
        raise ValueError("a mask cannot be used with ghost_size or num_groups")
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
    num_groups: int | None = None,
) -> tuple[_Array, _Array, _Array]:
    """Returns (output, mean, invstd).

    Args:
        input: Of shape (N, C, ...).
        weight: One factor for each channel, or None. In instance and group norm it may be (N, C).
        bias: The same, of terms.
        eps: Added to the variance.
        mean: For eval. By default the batch's.
        var: The same.
        ghost_size: In training, the samples in each segment; 1 gives instance norm. The mean and
            invstd then have a row for each segment.
        mask: As in `batch_norm`: true where a position is real.
        num_groups: Gives group norm. The mean and invstd are then (N, C), and repeat in a group.
    """
    x = np.asarray(input, np.float64)
    size = _segment_size(x, ghost_size, num_groups)
    if mask is not None:
        real = _real(mask, x, size)
        rows, *statistics = forward(_gathered(x, real), weight, bias, eps, mean=mean, var=var)
        return _scattered(rows, x, real), statistics[0], statistics[1]
    if size is None or mean is not None:
        return _forward(x, weight, bias, eps, mean, var, None)
    segments = _split(x, size)
    parts = zip(segments, _rows(weight, len(segments)), _rows(bias, len(segments)), strict=True)
    outputs, means, invstds = zip(*(_forward(*part, eps, None, None, num_groups) for part in parts))
    return np.concatenate(outputs), np.stack(means), np.stack(invstds)


def _forward(
    x: _Array, weight: Any, bias: Any, eps: float, mean: Any, var: Any, num_groups: int | None
) -> tuple[_Array, _Array, _Array]:
    """Of one segment."""
    mean = _average(x, num_groups) if mean is None else np.array(mean, np.float64)
    centred = x - _per_channel(mean, x)
    var = _average(centred**2, num_groups) if var is None else np.asarray(var, np.float64)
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
    num_groups: int | None = None,
) -> tuple[_Array, _Array, _Array]:
    """Returns (grad_input, grad_weight, grad_bias).

    Args:
        grad_output: The gradient of the forward's output.
        input: The forward's.
        weight: The forward's, or None. If it is (N, C), so are both parameters' gradients.
        mean: As the forward returned it.
        invstd: The same.
        training: Whether the statistics are the batch's, and so depend on the input.
        ghost_size: The forward's.
        mask: The same.
        num_groups: The same.
    """
    x, g = np.asarray(input, np.float64), np.asarray(grad_output, np.float64)
    size = _segment_size(x, ghost_size, num_groups)
    if mask is not None:
        real = _real(mask, x, size)
        rows, of_weight, of_bias = backward(
            _gathered(g, real), _gathered(x, real), weight, mean, invstd, training=training
        )
        return _scattered(rows, x, real), of_weight, of_bias
    if size is None or not training:
        return _backward(g, x, weight, mean, invstd, training, None)
    segments, statistics = _split(x, size), (np.asarray(mean), np.asarray(invstd))
    parts = zip(_split(g, size), segments, _rows(weight, len(segments)), *statistics, strict=True)
    results = [_backward(a, b, w, m, i, True, num_groups) for a, b, w, m, i in parts]
    inputs, weights, biases = zip(*results)
    if np.ndim(weight) == 2:  # type: ignore[arg-type]
        return np.concatenate(inputs), np.stack(weights), np.stack(biases)
    return np.concatenate(inputs), np.sum(weights, axis=0), np.sum(biases, axis=0)


def _backward(
    g: _Array,
    x: _Array,
    weight: Any,
    mean: Any,
    invstd: Any,
    training: bool,
    num_groups: int | None,
) -> tuple[_Array, _Array, _Array]:
    """Of one segment."""
    normalised = (x - _per_channel(mean, x)) * _per_channel(invstd, x)
    grad_weight, grad_bias = _sum(g * normalised), _sum(g)
    if weight is not None:
        g = g * _per_channel(weight, x)
    if training:  # the statistics depend on the input too
        offset, slope = (_per_channel(_average(t, num_groups), x) for t in (g, g * normalised))
        g = g - offset - normalised * slope
    return g * _per_channel(invstd, x), grad_weight, grad_bias
