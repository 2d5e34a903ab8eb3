"""The first choice: the access pattern, and the channels that make a tile."""

import math
from typing import NamedTuple

from ..devices import KB, Gpu
from ..plan import Problem, ceil_div, round_up

VECTOR_BYTES = 16
MOST_VECTORS = 2**31 - 2**24  # that 16-byte kernels can index
LONGEST_RAGGED_PLANE = 2**30
LONG_PLANE = 128  # elements; from here on, few of a ragged plane's vectors are partly wasted
MOST_COLUMNS = 256  # vectors or channels in a tile: one thread takes each
LARGEST_GROUP_OF_PLANES = 128  # channels, that one tile can have with two threads for each
NARROW_COLUMNS = 32  # single elements in a row of a tile, which one warp reads together
SMALL_TILE = 24 * KB  # a block that reads less spends most of its time starting and finishing
MOST_JOINED = 64  # channels in a tile of small planes; twice as many for columns or a large group
FILLED_SHARE = 0.7  # of the multiprocessors, which is enough to keep memory busy
# A tile of columns is 2 vectors wide, and doubles as the tensor passes each of these multiples of
# the card's shared memory. A call with two inputs takes the last step at twice the size.
WIDER_FROM, WIDEST_FROM = (0.15, 0.4), 2.5
VECTORS_IN_A_LINE = 4  # that memory serves together
LONGEST_WHOLE_ROW = 32  # vectors, of an uneven row that one tile takes whole


class Tiling(NamedTuple):
    problem: Problem
    pattern: str
    vector: int  # elements
    tile_channels: int
    merged_rows: int
    width: int  # within one row, in vectors: of a tile of columns, or of one channel's plane

    @property
    def has_columns(self) -> bool:
        return self.pattern == "columns"

    @property
    def narrow(self) -> bool:
        return self.vector == 1

    @property
    def own_tiles(self) -> int:
        """Of one segment."""
        return ceil_div(self.problem.channels, self.tile_channels)

    @property
    def tiles(self) -> int:
        return self.problem.segments * self.own_tiles

    @property
    def rows(self) -> int:
        return (self.problem.outer + self.problem.extra_rows) // self.merged_rows

    @property
    def slots(self) -> int:
        """The vectors of one tile."""
        return self.rows * self.width * (1 if self.has_columns else self.tile_channels)

    @property
    def nbytes(self) -> int:
        """Of one tile's inputs."""
        return self.slots * self.vector * self.problem.itemsize * self.problem.inputs

    @property
    def crosses_groups(self) -> bool:
        return self.tile_channels % self.problem.group_channels > 0

    @property
    def epilogue(self) -> str:
        problem = self.problem
        if problem.padded:
            return "masked"
        # To keep the build short, the rarer calls share the most general kernel.
        is_rare = self.narrow or problem.itemsize == 8 or problem.group_channels > 1
        if problem.other_activation or is_rare:
            return "any"
        return "relu" if problem.piecewise_linear or problem.residual else "plain"

    @property
    def unroll(self) -> int:
        """Vectors that a thread takes per step, as the kernels are compiled."""
        return 8 if self.narrow else 4 if self.has_columns and self.epilogue == "plain" else 2


def fills(blocks: int, gpu: Gpu) -> bool:
    return blocks >= FILLED_SHARE * gpu.multiprocessors


def choose_tiling(problem: Problem, gpu: Gpu, width: int | None = None) -> Tiling:
    """Both directions get the same pattern and vector, since they share the activation's bits.
    `tune` tries other widths for a tile of columns."""
    wide = _in_vectors(problem, width or _best_width(problem, gpu))
    if wide and problem.aligned and _can_index(wide):
        return _joined(wide, gpu)
    columns = problem.plane < NARROW_COLUMNS and _columns(problem, 1, NARROW_COLUMNS)
    return columns or _joined(_planes(problem, 1), gpu)


def _in_vectors(problem: Problem, width: int) -> Tiling | None:
    plane, vector = problem.plane, VECTOR_BYTES // problem.itemsize
    if plane < vector:
        return _columns(problem, vector, width)
    is_even = plane % vector == 0 and plane >= 2 * vector
    if is_even or plane >= LONG_PLANE or problem.outer == 1:  # one row has no column to run down
        return _planes(problem, vector)
    return _columns(problem, vector, width) or _planes(problem, vector)


def _can_index(tiling: Tiling) -> bool:
    problem = tiling.problem
    if tiling.pattern != "ragged":
        return problem.elements // tiling.vector <= MOST_VECTORS
    slots = problem.elements // problem.plane * tiling.width
    return slots <= MOST_VECTORS and problem.plane <= LONGEST_RAGGED_PLANE


def _planes(problem: Problem, vector: int) -> Tiling:
    """A tile is one channel, or one group if a block has threads enough for that."""
    channels = problem.group_channels if problem.group_channels <= LARGEST_GROUP_OF_PLANES else 1
    if problem.plane % vector == 0:
        return Tiling(problem, "planes", vector, channels, 1, problem.plane // vector)
    touched = (problem.plane + 2 * vector - 2) // vector  # at most, wherever the plane starts
    return Tiling(problem, "ragged", vector, channels, 1, touched)


def _columns(problem: Problem, vector: int, wanted: int) -> Tiling | None:
    """A tile about `wanted` vectors wide, of whole groups if they fit a block."""
    plane, channels = problem.plane, problem.channels
    merged_rows = vector // math.gcd(vector, channels * plane)
    tile_channels = channels
    if merged_rows == 1:
        fewest = vector // math.gcd(vector, plane)  # channels that make whole vectors
        in_groups = math.lcm(fewest, problem.group_channels)
        # The sums of float64 take twice the shared memory.
        if max(in_groups, in_groups * plane // vector) <= MOST_COLUMNS * 4 // problem.real_size:
            fewest = in_groups
        tile_channels = min(channels, round_up(ceil_div(wanted * vector, plane), fewest))
    width = tile_channels * plane * merged_rows // vector
    leaves_rows = problem.outer % merged_rows or problem.extra_rows % merged_rows
    if leaves_rows or max(width, tile_channels) > MOST_COLUMNS:
        return None
    return Tiling(problem, "columns", vector, tile_channels, merged_rows, width)


def _best_width(problem: Problem, gpu: Gpu) -> int:
    """Of a tile of columns, in vectors. Memory serves long runs faster, and narrow tiles leave
    fewer partial sums to gather. So the larger the tensor, the wider its tiles."""
    size = problem.nbytes / (gpu.multiprocessors * gpu.shared_per_multiprocessor)
    width = 2 << sum(size >= limit for limit in (*WIDER_FROM, WIDEST_FROM * problem.inputs))
    # A run that does not start and end with a line wastes the rest of that line. Whole rows avoid
    # that, and the larger the tensor, the longer a row is worth taking whole.
    row = problem.channels * problem.plane * problem.itemsize // VECTOR_BYTES
    is_uneven = row % VECTORS_IN_A_LINE or (row % width and row < 2 * width)
    return row if is_uneven and row <= min(LONGEST_WHOLE_ROW, width * width // 2) else width


def _joined(tiling: Tiling, gpu: Gpu) -> Tiling:
    """Joins small tiles in pairs, while enough remain to fill the card twice."""
    problem = tiling.problem
    has_large_groups = problem.group_channels > LARGEST_GROUP_OF_PLANES
    most = MOST_JOINED * (2 if tiling.has_columns or has_large_groups else 1)
    while 2 * tiling.nbytes <= SMALL_TILE * problem.inputs and fills(tiling.tiles // 4, gpu):
        channels = 2 * tiling.tile_channels
        width = 2 * tiling.width if tiling.has_columns else tiling.width
        if problem.channels % channels or channels > most or (tiling.has_columns and width > most):
            break
        tiling = tiling._replace(tile_channels=channels, width=width)
    return tiling
