"""What the public layers share: their options, and the way from `forward` to the kernels.

A layer has two ways in. Users call `forward`, and fusion calls `_normalise`. Each first tries
`directly`, by which native code does all that `_normalise` goes on to do.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._activations import DEFAULT_SLOPE, Activation
from .._arguments import (
    check_activation,
    check_number,
    check_residual_and_mask,
    check_slope,
    check_tensor,
    check_variant,
)
from .._call import Call, taking
from .._fallback.forward import gathered
from .._fallback.handoff import epilogue_of
from .._integrations import fx, opacus
from .._kinds import has_torchs_forward
from .._masks import check_no_ghosts, refuse_mask
from .._ops import fast_path
from .._ops.normalise import normalise
from .._patches import is_original
from .._runtime.verdicts import natively, remembered
from .base import Norm, by_patch, call_of, is_patched, is_read_plainly, original_of
from .signature import forward_of_class, residual_and_mask, showing_one_input


@remembered
def _is_direct(layer: Any, rank: int, has_mask: bool) -> bool | None:
    """None unless nothing but `call_of` stands between an input of this rank and `_compute`.
    Otherwise, whether that only normalises."""
    if not isinstance(layer, Layer) or is_patched(layer):
        return None
    if has_mask:
        layer._check_takes_mask()
    if not (is_read_plainly(layer, "weight") and is_read_plainly(layer, "bias")):
        return None  # a parametrization must run only once
    check: Any = getattr(layer._check_input_dim, "__func__", None)
    if check is not takes_any_rank and not is_original(check, "_check_input_dim"):
        return None
    try:
        check(layer, SimpleNamespace(dim=lambda: rank))  # which is all that torch's checks look at
    except ValueError:
        return None
    return layer._only_normalises()


def takes_any_rank(_layer: Any, _input: Any) -> None:
    """The `_check_input_dim` of a group norm."""


# Takes (layer, input, residual, activation, mask, input bias). It runs such a layer, with no Python
# frame if the call is ordinary, and returns None for any other layer.
directly = partial(fast_path.run_layer, natively(_is_direct), natively(call_of))
# Takes (layer, input), and says whether that is sure not to raise.
will_run_directly = partial(fast_path.fits, natively(_is_direct), natively(call_of))


def _note_further_arguments(layer: Any) -> None:
    """`revert` must then keep the residual and the mask."""
    if not torch.compiler.is_compiling():
        layer.__dict__["_took_residual"] = True


class Layer(Norm):
    """Its state is exactly stock's. A subclass says what to compute, in `_call`.

    Args:
        activation: Applied to the result: None, or a name that `batch_norm` takes.
        negative_slope: Of "leaky_relu". Any finite number.
        variant: "auto", "channel_parallel" or "spatial_reduction". It changes only the speed.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            check_activation(value)
        elif name == "negative_slope":
            value = check_slope(value)
        elif name == "variant":
            check_variant(value)
        super().__setattr__(name, value)

    _stays_in_eval = True  # once it is frozen, it needs no hook for that
    # For a layer that shares its state with a reverted one, and so lacks these attributes.
    activation, variant, negative_slope = cast("str | None", None), "auto", DEFAULT_SLOPE
    named_modules = opacus.named_modules
    _reads = (*Norm._reads, "weight", "bias", "eps", "activation", "negative_slope", "variant")

    @showing_one_input
    def forward(self, input: Tensor, *others: Any, **options: Any) -> Tensor:
        residual = mask = None
        if others or options:
            residual, mask = residual_and_mask(*others, **options)
            if residual is not None or mask is not None:
                _note_further_arguments(self)
        y = None if is_dynamo_compiling() else directly(self, input, residual, None, mask, None)
        if y is not None:
            return y
        if not isinstance(self, Layer):  # a wrapper has kept this method past `revert`
            return forward_of_class(self, input, residual, mask)
        # torch.fx records a call of a layer, which finds a patch by itself.
        if is_patched(self) and not (
            isinstance(input, Proxy)
            and (mask is not None or original_of(self) is self._stock_class())
        ):
            return self._by_patch(input, residual, mask)
        return self._normalise(input, residual, None, mask)

    def _normalise(
        self,
        input: Tensor,
        residual: Any,
        found: Activation | None,
        mask: Any = None,
        bias: Any = None,
    ) -> Tensor:
        if mask is not None:
            _note_further_arguments(self)
        y = None if is_dynamo_compiling() else directly(self, input, residual, found, mask, bias)
        if y is not None:
            return y
        if type(input) is not Tensor:
            if isinstance(input, Proxy):
                return fx.record(self, input, residual, found or self._own_activation(), mask)
            check_tensor("input", input)
        self._check_input_dim(input)  # type: ignore[operator]
        call = self._with_mask(call_of(self, found), mask)
        return self._compute(taking(call, bias), input, residual)

    def _compute(self, call: Call, input: Tensor, residual: Tensor | None) -> Tensor:
        """A kind that reshapes its input, or has other processes to ask, does so here."""
        return normalise(call, input, residual, self._norm_kind)

    def _only_normalises(self) -> bool:
        """Whether `_compute` does no more than it does here."""
        return type(self)._compute is Layer._compute

    def _own_activation(self) -> Activation | None:
        check_activation(name := self.activation)
        return None if name is None else Activation(name, check_slope(self.negative_slope))

    def _by_patch(self, input: Tensor, residual: Tensor | None, mask: Tensor | None) -> Tensor:
        check_residual_and_mask(input, residual, mask)
        call = Call(activation=self.activation, negative_slope=self.negative_slope)
        call, patch = self._with_mask(call, mask), partial(by_patch, self)
        y = patch(input) if mask is None else gathered(patch, input, mask)
        return epilogue_of(call, y, residual)

    def _with_mask(self, call: Call, mask: Tensor | None) -> Call:
        if mask is None:
            return call
        self._check_takes_mask()
        return call._replace(mask=mask)

    def _check_takes_mask(self: Any) -> None:
        if "mask" not in self._norm_kind.options:
            refuse_mask()
        check_no_ghosts(self.ghost_size)

    def _call_with(self: Any, activation: Activation | None, **fields: Any) -> Call:
        """For `_call`: adds the fields that every kind reads in the same way."""
        name, slope = activation or self._own_activation() or (None, DEFAULT_SLOPE)
        eps = check_number("eps", self.eps)
        return Call(
            self.weight,
            self.bias,
            eps=eps,
            activation=name,
            negative_slope=slope,
            variant=self.variant,
            masks_residual=activation is None,
            **fields,
        )

    def _stock_class(self) -> type:
        """The class that computes the same with no activation: one of torch's, if there is any."""
        bases = (base for base in type(self).__mro__ if issubclass(base, self._norm_kind.base))
        return next(
            base for base in bases if not issubclass(base, Layer) and has_torchs_forward(base)
        )

    def _own_class(self) -> type:
        """For what none of torch's can do: the nearest whose forward is ours, and adds nothing."""
        return next(cls for cls in type(self).__mro__ if cls.forward is Layer.forward)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return "bnkernels." + super().__repr__()

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if self.activation else ""
        if self.activation == "leaky_relu":
            activation += f", negative_slope={self.negative_slope}"
        variant = f", variant={self.variant!r}" if self.variant != "auto" else ""
        return super().extra_repr() + activation + variant
