"""The third choice: the blocks on a multiprocessor, their threads, and each thread's pipeline."""

from fractions import Fraction
from typing import NamedTuple

from ..devices import Gpu
from ..plan import ceil_div, power_of_two_within, round_up
from .splitting import SMALL_BLOCK, Splitting
from .tiling import Tiling

# The most threads in a block, as the kernels are compiled. The registers allow two such blocks.
MOST_THREADS, MOST_THREADS_OF_PLANES = 256, 512
MOST_BLOCKS, MOST_BLOCKS_OF_PLANES = 4, 8  # on a multiprocessor; more gain nothing
OVERFLOW = Fraction(8, 7)  # a tile that is so much larger than its room still counts as on chip
VECTORS_IN_FLIGHT = 8  # of each thread, which is enough to keep memory busy
MOST_WARPS = 16  # of a block of planes, each of which leaves its sums in shared memory


class Blocks(NamedTuple):
    """GpuPlan explains these."""

    threads: int
    stages: int
    prefetch_depth: int
    cooperative: bool
    blocks_per_multiprocessor: int


def choose_blocks(tiling: Tiling, splitting: Splitting, gpu: Gpu) -> Blocks:
    problem, (_, splits, concurrent_tiles, clustered) = tiling.problem, splitting
    launched = problem.segments * concurrent_tiles * splits
    shares_sums = not problem.only_writes and (splits > 1 or tiling.crosses_groups)
    waits = shares_sums and not clustered  # for blocks anywhere on the card

    blocks = _wanted_blocks(tiling, splits, launched, waits, gpu)
    threads = _threads(tiling, splits, blocks, gpu)
    while blocks > 1 and stages_that_fit(tiling, threads, blocks, gpu) < 1:
        blocks -= 1
    blocks = min(blocks, 2 * _most_threads(tiling) // threads)
    cooperative = waits and gpu.cooperative and launched <= blocks * gpu.multiprocessors

    streams = gpu.async_copies and not tiling.narrow  # otherwise a thread waits for every step
    depth = max(2, VECTORS_IN_FLIGHT // problem.inputs // tiling.unroll) if streams else 1
    steps = _steps(tiling, threads, splits, gpu) * ceil_div(tiling.own_tiles, concurrent_tiles)
    stages = min(steps, stages_that_fit(tiling, threads, blocks, gpu))
    if problem.only_writes:  # nothing is read twice, so nothing need stay
        stages = min(stages, depth)
    elif waits and not cooperative:
        # Nothing stays between two launches. Leave room for the second to start beside the first.
        beside = max(1, stages_that_fit(tiling, threads, 2 * blocks, gpu))
        stages = min(stages, 2 * depth, beside)
    return Blocks(threads, stages, min(stages, depth), cooperative, blocks)


def _wanted_blocks(tiling: Tiling, splits: int, launched: int, waits: bool, gpu: Gpu) -> int:
    """On one multiprocessor: all of its part of the launch, if they wait for each other. Otherwise
    as many as keep their tiles on chip, but two if there is much arithmetic."""
    blocks = ceil_div(launched, gpu.multiprocessors)
    if not waits and not tiling.problem.only_writes and gpu.async_copies:
        blocks *= 2 if splits > 2 else 1  # large clusters do not pack evenly, so leave them room
        on_chip = gpu.shared_per_multiprocessor * splits * OVERFLOW // tiling.nbytes
        blocks = min(blocks, max(2 if tiling.problem.is_smooth else 1, on_chip))
    has_planes = tiling.pattern == "planes" and not tiling.narrow
    return min(blocks, MOST_BLOCKS_OF_PLANES if has_planes else MOST_BLOCKS)


def _most_threads(tiling: Tiling) -> int:
    return MOST_THREADS if tiling.has_columns or tiling.narrow else MOST_THREADS_OF_PLANES


def _threads(tiling: Tiling, splits: int, blocks: int, gpu: Gpu) -> int:
    """As many as the registers allow that many blocks, and no more than have something to read."""
    most = _most_threads(tiling) if gpu.async_copies else MOST_THREADS
    busy = max(SMALL_BLOCK, ceil_div(tiling.slots, splits * tiling.unroll))
    threads = min(most, 2 * _most_threads(tiling) // blocks, busy)
    if tiling.has_columns:  # at least one for each column, and for each channel
        needed = max(tiling.width, tiling.tile_channels)
        threads = max(power_of_two_within(threads), power_of_two_within(2 * needed - 1))
    else:  # the same number for each channel
        each = max(2, power_of_two_within(threads // tiling.tile_channels))
        threads = tiling.tile_channels * each
    return round_up(threads, gpu.lanes)


def _steps(tiling: Tiling, threads: int, splits: int, gpu: Gpu) -> int:
    """Of one block, in each pass over its tile."""
    if tiling.has_columns:
        return ceil_div(tiling.rows, threads // tiling.width * tiling.unroll * splits)
    each = threads // tiling.tile_channels  # a channel gets whole warps, or a part of one
    each = each // gpu.lanes * gpu.lanes or power_of_two_within(each)
    return ceil_div(tiling.rows * tiling.width, each * tiling.unroll * splits)


def stages_that_fit(tiling: Tiling, threads: int, blocks: int, gpu: Gpu) -> int:
    """Steps of each thread, beside a block's other uses of its share of shared memory. `derive` in
    csrc/gpu/params.cu lays that memory out."""
    problem = tiling.problem
    reserved = gpu.shared_per_multiprocessor - gpu.shared_per_block  # by the driver, for each block
    allotted = gpu.shared_per_multiprocessor // blocks // gpu.shared_granule * gpu.shared_granule
    # A channel has its centre and its scaling, and its sums for a group and for a cluster.
    of_channel = 5 + problem.sums * ((problem.group_channels > 1) + (gpu.largest_cluster > 1))
    if problem.backward and tiling.epilogue in ("any", "masked"):
        of_channel += 3  # from which a smooth activation's input is worked out again
    to_add_up = tiling.vector * (threads + 1) if tiling.has_columns else MOST_WARPS
    other = (of_channel * tiling.tile_channels + problem.sums * to_add_up) * problem.real_size
    words = (problem.backward and problem.piecewise_linear) + problem.padded  # of bits, and of mask
    slot = problem.inputs * tiling.vector * problem.itemsize + 4 * words
    return (allotted - reserved - other) // (threads * tiling.unroll * slot)
