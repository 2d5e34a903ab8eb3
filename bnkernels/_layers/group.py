"""The group norm layer: an instance norm in which adjacent channels share their statistics."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import normalization

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import check_num_groups, check_number
from .._call import Call, taking
from .._kinds import GROUP
from .base import Norm, call_of, standing_in_for
from .functional import by_group
from .layer import Layer, takes_any_rank


class GroupNorm(Layer, normalization.GroupNorm):
    """`torch.nn.GroupNorm`, computing `activation(group_norm(input) + residual)`.

    It takes the arguments of torch's layer, and the options of a `Layer`.
    """

    _stands_in_for = standing_in_for(normalization.GroupNorm)
    _norm_kind, _reads = GROUP, (*Layer._reads, "num_groups")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        variant: str = "auto",
    ) -> None:
        newer = {} if bias else {"bias": False}  # older versions of torch lack this argument
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **newer)
        self.activation, self.variant = activation, variant
        self.negative_slope = negative_slope

    def _call(self, activation: Activation | None) -> Call:
        groups = check_num_groups(self.num_groups)
        return self._call_with(activation, segment_size=1, num_groups=groups)

    _check_input_dim = takes_any_rank

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        return by_group(call, input, residual)


class ForeignGroupNorm(Norm):
    """What `convert` adds to a group norm whose class has a `forward` of its own. It has none of
    our options, since such a class may use their names."""

    _norm_kind, _reads = GROUP, ("weight", "bias", "eps", "num_groups")
    _check_input_dim = takes_any_rank

    def _call(self: Any, activation: Activation | None) -> Call:
        name, slope = activation or (None, DEFAULT_SLOPE)
        eps, groups = check_number("eps", self.eps), check_num_groups(self.num_groups)
        settings = {"activation": name, "negative_slope": slope, "num_groups": groups}
        return Call(self.weight, self.bias, eps=eps, segment_size=1, **settings)  # type: ignore[arg-type]

    def _normalise(
        self, x: Any, residual: Any, found: Any, mask: None = None, bias: Any = None
    ) -> Tensor:
        y = by_group(taking(call_of(self, found), bias), x, residual)
        return y if y.dtype is x.dtype else y.to(x.dtype)  # PyTorch's result may be float32
