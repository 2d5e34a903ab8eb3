"""The dispatcher's question and its answer."""

from dataclasses import dataclass, fields
from typing import NamedTuple

AUTO, CHANNEL_PARALLEL, SPATIAL_REDUCTION = VARIANTS = (
    "auto",
    "channel_parallel",
    "spatial_reduction",
)


class Problem(NamedTuple):
    """The key of a plan: all that it depends on, beside the device. The batch size is not here.

    Problem in csrc/core/backend.h has the same fields.
    """

    values: int  # per channel, in one segment: N·H·W
    plane: int  # how many of them are adjacent in memory: H·W, or 1 in channels-last
    channels: int
    itemsize: int
    backward: bool = True
    aligned: bool = True  # every tensor starts on a 16-byte boundary
    piecewise_linear: bool = False  # such an activation leaves bits for the backward
    other_activation: bool = False  # there is one, and it is not the ReLU
    residual: bool = False
    only_writes: bool = False  # it sums nothing: eval, or the second half of a synchronised call
    segments: int = 1  # parts of the batch, each with statistics of its own
    extra_rows: int = 0  # that the last segment has, beyond `outer`
    padded: bool = False  # it has a mask
    group_channels: int = 1  # adjacent channels that share statistics, in group norm

    @property
    def outer(self) -> int:
        return self.values // self.plane

    @property
    def elements(self) -> int:
        return (self.segments * self.values + self.extra_rows * self.plane) * self.channels

    @property
    def nbytes(self) -> int:
        return self.elements * self.itemsize

    @property
    def real_size(self) -> int:
        """Bytes of the type that the kernels compute in."""
        return max(self.itemsize, 4)

    @property
    def is_smooth(self) -> bool:
        return self.other_activation and not self.piecewise_linear

    @property
    def inputs(self) -> int:
        return 2 if self.backward or self.residual else 1

    @property
    def sums(self) -> int:
        """Per channel."""
        return 3 if self.backward else 2

    def most_splits(self, bytes_per_split: int) -> int:
        """Keeps partial sums within 1 MB, or 1% of the input."""
        return max(1, max(1_000_000, self.nbytes // 100) // (self.segments * bytes_per_split))


@dataclass(frozen=True)
class Plan:
    """Which variant runs, and why. Fields other than `variant` and `reason` may change."""

    variant: str
    reason: str
    pattern: str  # of memory accesses: "planes", "ragged" or "columns"
    tile_channels: int
    merged_rows: int  # short rows merged into one
    tiles: int  # in each segment
    splits: int  # blocks or tasks that share a tile: 1 in channel_parallel, or else more

    def __str__(self) -> str:
        details = (f"{field.name}={getattr(self, field.name)}" for field in fields(self)[2:])
        return f"{self.variant}: {self.reason}\n  {', '.join(details)}"


def variant_of(splits: int) -> str:
    return CHANNEL_PARALLEL if splits == 1 else SPATIAL_REDUCTION


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two_within(limit: int) -> int:
    """The largest, or 1 if there is none."""
    return 1 << max(0, limit.bit_length() - 1)


def size_in_words(nbytes: int) -> str:
    return f"{nbytes / 2**20:.1f} MB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KB"
