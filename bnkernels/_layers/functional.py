"""`batch_norm`."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._activations import DEFAULT_SLOPE
from .._arguments import check_number, check_slope
from .._call import Call
from .._ops.normalise import normalise
from . import shortcut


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
    slope = negative_slope if negative_slope is DEFAULT_SLOPE else check_slope(negative_slope)
    call = Call(
        *(weight, bias, running_mean, running_var),
        training=bool(training),
        momentum=check_number("momentum", momentum),
        eps=check_number("eps", eps),
        activation=activation,
        negative_slope=slope,
        variant=variant,
    )
    output = None if is_dynamo_compiling() else shortcut.of_call(call, input, residual)
    return normalise(call, input, residual) if output is None else output
