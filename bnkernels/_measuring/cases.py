"""One call with drawn data, and its right results in float64.

Those are worked out on the data's device, a piece at a time: whole, they would take many times the
layer's memory.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._activations import Activation, activate
from .._arguments import layout_for, real_dtype
from .._fallback.segments import axes_of, over_groups, spread
from .._masks import real

EPS = 1e-5
PIECES, SMALLEST_PIECE = 64, 2**15  # of a tensor, and in elements
_KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "hardswish": (-3, 3)}


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    training: bool = True
    activation: Activation | None = None
    residual: bool = False
    segment_size: int | None = None  # in training
    padded: bool = False
    num_groups: int | None = None

    def __str__(self) -> str:
        words = ["×".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")]
        words += ["channels-last"] * self.channels_last + ["eval"] * (not self.training)
        words += ["add"] * self.residual + ([self.activation.name] if self.activation else [])
        words += ["with a mask"] * self.padded
        if self.num_groups:
            words.append(f"in {self.num_groups} groups")
        elif self.segment_size:
            words.append(f"in segments of {self.segment_size}")
        return " ".join(words)


Piece = tuple[slice, ...]


def _pieces_of(shape: Sequence[int]) -> Iterator[Piece]:
    """Cuts a tensor into small pieces, each of which has all the channels."""
    elements = math.prod(shape)
    wanted, cuts = min(PIECES, math.ceil(elements / SMALLEST_PIECE)), []
    for axis, size in enumerate(shape):
        step = size if axis == 1 else math.ceil(size / wanted)
        cuts.append([slice(start, start + step) for start in range(0, size, step)])
        wanted = math.ceil(wanted / len(cuts[-1]))
    return itertools.product(*cuts)


class Case:
    def __init__(self, signature: Signature, device: torch.device) -> None:
        generator, channels = torch.Generator(device).manual_seed(0), signature.shape[1]
        self.signature, self._pieces = signature, list(_pieces_of(signature.shape))

        def small() -> Tensor:
            dtype = real_dtype(signature.dtype)
            return torch.randn(channels, generator=generator, device=device, dtype=dtype)

        def large() -> Tensor:
            layout = layout_for(len(signature.shape), signature.channels_last)
            tensor = torch.empty(
                signature.shape, dtype=signature.dtype, device=device, memory_format=layout
            )
            return tensor.normal_(generator=generator)

        # Channels differ in mean and the gradient has one, or indexing faults would stay hidden.
        self.x, self.grad = large(), large().add_(0.5)
        self.x += spread(small(), self.x)
        self.residual = large() if signature.residual else None
        self.weight, self.bias, self.mean, self.var = 2 * small(), small(), small(), small()
        self.var.abs_().add_(0.5)

        # The statistics are [segments, channels].
        batch = signature.shape[0]
        self._size = min(signature.segment_size or batch, batch)
        self._count = torch.full([batch // self._size, 1], self._size, device=device)
        self._count[-1:] += batch % self._size
        self._count *= math.prod(signature.shape[2:])
        self.mask = self._draw_mask(generator) if signature.padded else None
        if self.mask is not None:
            self._count = self.mask.sum().view(1, 1)
            for tensor in (t for t in (self.x, self.grad, self.residual) if t is not None):
                tensor.masked_fill_(~self.mask, torch.nan)
        self._mean, variance = self.mean.double()[None], self.var.double()[None]
        if signature.training:
            self._mean = self._averaged(lambda piece: self._real(self.x[piece].double(), piece))
            variance = self._averaged(lambda piece: self._centred(piece) ** 2)
        self._invstd = (variance + EPS).rsqrt()
        if signature.activation and signature.activation.name in _KINKS:
            self._send_no_gradient_to(_KINKS[signature.activation.name])

    def _draw_mask(self, generator: torch.Generator) -> Tensor:
        shape = len(self.x), 1, *self.x.shape[2:]
        mask = torch.rand(shape, generator=generator, device=self.x.device) < 0.75
        mask.view(-1)[:8].fill_(True)  # fewer values would have gradients that only cancel
        return mask

    def _real(self, values: Tensor, piece: Piece) -> Tensor:
        return real(values, None if self.mask is None else self.mask[piece])

    def _segments_in(self, piece: Piece) -> Tensor:
        samples = torch.arange(*piece[0].indices(len(self.x)), device=self.x.device)
        return (samples // self._size).clamp(max=len(self._count) - 1)

    def _spread(self, values: Tensor, piece: Piece) -> Tensor:
        rows = values if len(values) == 1 else values[self._segments_in(piece)]
        return rows.view(*rows.shape, *[1] * (self.x.ndim - 2))

    def _summed(self, values: Tensor, piece: Piece) -> Tensor:
        """The piece's part of the sums."""
        values = values.unsqueeze(-1)  # so that there is an axis to sum
        sums = values.new_zeros(len(self._count), self.x.shape[1])
        return sums.index_add_(0, self._segments_in(piece), values.sum(axes_of(values)[1:]))

    def _averaged(self, values_of: Callable[[Piece], Tensor]) -> Tensor:
        return self._average_of(
            sum(self._summed(values_of(piece), piece) for piece in self._pieces)
        )

    def _average_of(self, sums: Any) -> Tensor:
        return over_groups(sums / self._count, self.x, self.signature.num_groups).view_as(sums)

    def _centred(self, piece: Piece) -> Tensor:
        return self._real(self.x[piece].double() - self._spread(self._mean, piece), piece)

    def _before_activation(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """The normalised input, and the value that the activation is applied to."""
        normalised = self._centred(piece)
        normalised *= self._spread(self._invstd, piece)
        z = normalised * spread(self.weight, normalised) + spread(self.bias, normalised)
        return normalised, self._real(
            z if self.residual is None else z + self.residual[piece], piece
        )

    def _send_no_gradient_to(self, kinks: Sequence[int]) -> None:
        """Zeroes the gradient near the kinks, where rounding decides which slope applies."""
        for piece in self._pieces:
            z = self._before_activation(piece)[1]
            for kink in kinks:
                margin = 1e-5 * (1 + z.abs().max()) + abs(kink) * torch.finfo(self.x.dtype).eps
                self.grad[piece].masked_fill_((z - kink).abs() < margin, 0)

    def _solved(self, piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
        """The normalised input, the output, and the gradient before the activation."""
        normalised, z = self._before_activation(piece)
        grad = self._real(self.grad[piece].double(), piece)
        if not self.signature.activation:
            return normalised, z, grad
        with torch.enable_grad():
            y = activate(z.requires_grad_(), *self.signature.activation)
        return normalised, y.detach(), torch.autograd.grad(y, z, grad)[0]

    @functools.cached_property
    def _of_parameters(self) -> Tensor:
        """Each segment's part of the gradients of the weight and the bias."""
        sums = self._mean.new_zeros(2, len(self._count), self.x.shape[1])
        for piece in self._pieces:
            normalised, _, grad = self._solved(piece)
            sums += torch.stack([self._summed(grad * normalised, piece), self._summed(grad, piece)])
        return sums

    def _of_input(self, piece: Piece, normalised: Tensor, grad: Tensor) -> Tensor:
        grad = grad * spread(self.weight, grad)
        if self.signature.training:
            averages = (self._average_of(t * self.weight) for t in self._of_parameters)
            of_weight, of_bias = (self._spread(t, piece) for t in averages)
            grad = grad - of_bias - normalised * of_weight
        return self._real(grad * self._spread(self._invstd, piece), piece)

    @torch.no_grad()
    def error_of(self, results: Sequence[Tensor | None]) -> float:
        """Takes the output, and the gradients of the input, residual, weight and bias. Returns the
        worst error of those given, each over its largest right value. NaN counts as infinite."""
        gaps, scales = self._mean.new_zeros(2, 5)

        def note(index: int, piece: Piece, want: Tensor) -> None:
            if index < len(results) and (got := results[index]) is not None:
                gaps[index] = gaps[index].maximum((got[piece] - want).abs().max())
                scales[index] = scales[index].maximum(want.abs().max())

        has_gradients = any(result is not None for result in results[1:])
        for piece in self._pieces:
            normalised, y, grad = self._solved(piece)
            note(0, piece, y)
            if has_gradients:
                note(1, piece, self._of_input(piece, normalised, grad))
                note(2, piece, grad)
        for index, want in enumerate(self._of_parameters if has_gradients else (), 3):
            note(index, (), want.sum(0))
        return float((gaps / scales.clamp(min=1e-30)).nan_to_num(torch.inf).max())
