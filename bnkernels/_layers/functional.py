"""`batch_norm`, `instance_norm` and `group_norm`."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch
from .._activations import DEFAULT_SLOPE
from .._arguments import check_ghost_size, check_num_groups, check_number, check_slope, real_dtype
from .._call import Call
from .._dispatch import small_planes
from .._fallback import handoff, notices
from .._kinds import BATCH, GROUP, INSTANCE
from .._masks import check_no_ghosts
from .._ops import fast_path
from .._ops.normalise import by_route, normalise
from .._ops.route import is_exporting, is_stock_better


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
    ghost_size: int | None = None,
    mask: Tensor | None = None,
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
        ghost_size: In training, each run of this many samples is normalised by its own statistics.
        mask: Bool, of the input's shape without the channels, and true where a position is real.
            Padding is left out of the statistics, and its output is zero.
    """
    size = ghost_size if ghost_size is None else check_ghost_size(ghost_size)
    if mask is not None:
        check_no_ghosts(size)
    slope = negative_slope if negative_slope is DEFAULT_SLOPE else check_slope(negative_slope)
    call = Call(
        *(weight, bias, running_mean, running_var),
        mask=mask,
        training=bool(training),
        momentum=check_number("momentum", momentum),
        eps=check_number("eps", eps),
        activation=activation,
        negative_slope=slope,
        variant=variant,
        segment_size=size if training else None,
    )
    return normalise(call, input, residual, BATCH)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    variant: str = "auto",
) -> Tensor:
    """`activation(torch.nn.functional.instance_norm(input, ...) + residual)`, in one kernel.

    Args:
        input: Of shape (N, C, ...), with any strides.
        running_mean: Updated with `use_input_stats`, where it may be None, and used otherwise.
        running_var: The same, of the unbiased variance.
        weight: One factor for each channel, or None. As (N, C), it has a row for each sample.
        bias: The same, of terms.
        use_input_stats: Whether to normalise each sample by its own statistics.
        momentum: The batch's share in the updated running statistics.
        eps: Added to the variance.
        activation: As in `batch_norm`.
        negative_slope: The same.
        residual: The same.
        variant: The same.
    """
    call = Call(
        *(weight, bias, running_mean, running_var),
        training=bool(use_input_stats),
        momentum=check_number("momentum", momentum),
        eps=check_number("eps", eps),
        activation=activation,
        negative_slope=check_slope(negative_slope),
        variant=variant,
        segment_size=1 if use_input_stats else None,
    )
    return by_instance(_with_rows_for_samples(call, input), input, residual)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    residual: Tensor | None = None,
    variant: str = "auto",
) -> Tensor:
    """`activation(torch.nn.functional.group_norm(input, ...) + residual)`, in one kernel.

    Args:
        input: Of shape (N, C, ...), with any strides.
        num_groups: It must divide C. In each sample, a group's adjacent channels share statistics.
        weight: One factor for each channel, or None. As (N, C), it has a row for each sample.
        bias: The same, of terms.
        eps: Added to the variance.
        activation: As in `batch_norm`.
        negative_slope: The same.
        residual: The same.
        variant: The same.
    """
    call = Call(
        *(weight, bias),
        eps=check_number("eps", eps),
        activation=activation,
        negative_slope=check_slope(negative_slope),
        variant=variant,
        segment_size=1,
        num_groups=check_num_groups(num_groups),
    )
    return by_group(_with_rows_for_samples(call, input), input, residual)


def _with_rows_for_samples(call: Call, input: Tensor) -> Call:
    """If the weight or the bias has a row for each sample, this expands the other to match."""
    given = [t for t in (call.weight, call.bias) if isinstance(t, Tensor) and not t.is_nested]
    matrices = [t for t in given if len(t.shape) == 2] if isinstance(input, Tensor) else []
    if not any(t.shape == input.shape[:2] for t in matrices):
        return call

    def with_rows(t: Any) -> Any:
        is_shared = isinstance(t, Tensor) and len(t.shape) == 1 and t.shape[0] == input.shape[1]
        return t.expand(input.shape[:2]) if is_shared else t

    weight, bias = with_rows(call.weight), with_rows(call.bias)
    return call._replace(weight=weight, bias=bias, segment_size=1, by_segment=True)


def _with_nonzero_eps(call: Call, input: Tensor) -> Call:
    """Unlike its batch norm, torch's other norms take an eps of 0."""
    if call.eps == 0 and call.training and isinstance(input, Tensor):
        return call._replace(eps=torch.finfo(real_dtype(input.dtype)).tiny)
    return call


def by_instance(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    call = _with_nonzero_eps(call, input)
    # Stock saves a copy of the weight, so users may change theirs before the backward. A recorded
    # graph must not gain that operation.
    weight: Any = call.weight
    is_eager = isinstance(input, Tensor) and not _torch.is_recording()
    if is_eager and type(weight) in (Tensor, nn.Parameter) and torch.is_grad_enabled():
        call = call._replace(weight=weight.clone())
    return normalise(call, input, residual, INSTANCE)


def _needs_no_checks(call: Call, input: Tensor, residual: Tensor | None) -> bool:
    """Whether stock's own will do, since the call has nothing that stock's function lacks."""
    is_plain = type(input) is Tensor and input.ndim != 3 and not _torch.is_transformed()
    return is_plain and residual is call.input_bias is None and not handoff.mixes_types(call, input)


def by_group(call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
    call = _with_nonzero_eps(call, input)
    if not isinstance(input, Tensor) or input.is_nested or input.layout is not torch.strided:
        return by_route(call, input, residual, GROUP)
    if not _torch.is_recording():
        if not is_stock_better(call, input, residual):
            if (output := fast_path.run(call, input, residual)) is not None:
                return output
        elif _needs_no_checks(call, input, residual):  # which would take as long as stock's call
            notices.note_choice(small_planes.REASON)
            return handoff.to_stock_in_our_place(call, input, None, GROUP)
    # Attention passes a transposed (N, L, C) tensor, which one more axis makes channels-last.
    is_transposed = input.ndim == 3 and input.stride(1) == 1 and not input.is_contiguous()
    fits = residual is None or (isinstance(residual, Tensor) and residual.shape == input.shape)
    if is_transposed and fits and not is_exporting():
        residual = None if residual is None else residual.unsqueeze(2)
        return by_group(call, input.unsqueeze(2), residual).squeeze(2)
    if input.is_cuda and torch.is_autocast_enabled("cuda"):  # where stock takes any mix of types
        weight, bias = (
            t.float() if isinstance(t, Tensor) and t.dtype != input.dtype else t
            for t in (call.weight, call.bias)
        )
        call = call._replace(weight=weight, bias=bias)
    return by_route(call, input, residual, GROUP)
