"""Plans for the CPU kernels. The thresholds were fitted on two cores of an AMD EPYC (Zen 3)."""

import math
from dataclasses import dataclass

from .devices import INSTRUCTION_SETS, KB, Cpu
from .plan import (
    AUTO,
    CHANNEL_PARALLEL,
    Plan,
    Problem,
    ceil_div,
    round_up,
    size_in_words,
    variant_of,
)

# Limits of the kernels.
MOST_COLUMNS, MOST_PLANES, PIECE = 2048, 128, 2048
USUAL_PLANES = 64  # the most in a tile, unless a group has more

# All in elements. One thread does any tensor under the first two sizes, since starting others would
# cost more. The columns pattern has the higher limit: it usually takes the spatial reduction, which
# starts the threads twice. Beyond that, each further thread needs WORK_PER_THREAD.
ALONE_IN_PLANES, ALONE_IN_COLUMNS, WORK_PER_THREAD = 16 * KB, 64 * KB, 16 * KB
ALONE_IN_ONE_PASS = 48 * KB
SMOOTH_WORK = 3  # an element with a smooth activation counts as this many
SMALLEST_PLANE = 32  # that the planes pattern takes
# With this many rows the columns pattern repays its setting up, and wins on planes up to here.
MANY_ROWS, MODEST_PLANE = 128, 64
# The same for a smooth activation, and the columns whose values it can keep in the first cache.
MANY_SMOOTH_ROWS, SMOOTH_COLUMNS = 8, 1024
SHORTEST_ROW = 256  # elements; shorter ones are merged
FEWEST_MERGED_ROWS = 16  # so that this many merged rows are left
RUN = 4 * KB  # adjacent bytes that keep the hardware prefetcher busy
MANY_RUNS = 4 * RUN  # a part of a row that is as quick to read as the whole
SMALLEST_TILE = 16 * KB  # bytes, beside which the start of a task is small
FEW_VALUES = 256  # per channel; with so few, finishing it in every split would show
PAST_CACHE = 16 * KB * KB  # an output that the inputs would push out of cache anyway
EVEN = 0.9  # work is even if the threads' mean is this much of their longest


@dataclass(frozen=True)
class CpuPlan(Plan):
    workers: int
    bypass: bool  # write past the cache


def lanes_of(problem: Problem, cpu: Cpu) -> int:
    return (16 << INSTRUCTION_SETS.index(cpu.instruction_set)) // problem.real_size


def _merged_rows(problem: Problem, lanes: int) -> int:
    row = problem.channels * problem.plane
    if row >= SHORTEST_ROW:
        return 1
    whole = round_up(ceil_div(SHORTEST_ROW, row), lanes // math.gcd(lanes, row))
    return max(1, min(whole, MOST_COLUMNS // row, problem.outer // FEWEST_MERGED_ROWS))


def merges_more_with_more_rows(problem: Problem, cpu: Cpu, outer: int) -> bool:
    few, many = (problem._replace(values=rows * problem.plane) for rows in (outer, 2**20))
    return _merged_rows(few, lanes_of(problem, cpu)) < _merged_rows(many, lanes_of(problem, cpu))


def _even_tile_channels(channels: int, most: int, unit: int, workers: int) -> int:
    """Channels per tile, in multiples of `unit`, such that the workers get equally many tiles."""
    tiles = round_up(ceil_div(channels, max(unit, most // unit * unit)), workers)
    return min(channels, round_up(ceil_div(channels, tiles), unit))


def _evenness(channels: int, tile_channels: int, workers: int) -> float:
    longest = min(channels, ceil_div(ceil_div(channels, tile_channels), workers) * tile_channels)
    return channels / workers / longest


def _workers(problem: Problem, least: int, cpu: Cpu) -> int:
    elements = problem.elements * (SMOOTH_WORK if problem.is_smooth else 1)
    if elements < least:
        return 1
    return min(cpu.threads, max(2, elements // WORK_PER_THREAD))


def _workers_per_segment(problem: Problem, workers: int) -> int:
    """The fewest threads for each segment that keep all threads evenly busy."""
    if problem.segments == 1:
        return workers
    longest = 1 + problem.extra_rows / problem.outer  # the last segment, over any other
    for sharing in range(1, workers):
        tasks = ceil_div(problem.segments * sharing, workers)
        last = tasks - 1 + longest
        if (problem.segments - 1 + longest) * sharing >= EVEN * workers * last:
            return sharing
    return workers


def plan_cpu(problem: Problem, cpu: Cpu, variant: str) -> CpuPlan:
    """The pattern and the merged rows decide how an activation's bits are laid out. Both directions
    must agree on that, so with such an activation the two depend on the shape alone."""
    channels, plane, lanes = problem.channels, problem.plane, lanes_of(problem, cpu)
    many_rows = MANY_SMOOTH_ROWS if problem.is_smooth else MANY_ROWS
    columns = plane < SMALLEST_PLANE or (plane <= MODEST_PLANE and problem.outer >= many_rows)
    has_no_tails = plane >= SMALLEST_PLANE and plane % lanes == 0 and not problem.piecewise_linear
    if problem.only_writes and variant == AUTO and (has_no_tails or not columns):
        return _plan_one_pass(problem, cpu)
    least = ALONE_IN_COLUMNS if columns else ALONE_IN_PLANES
    threads = _workers(problem, least, cpu)
    workers = _workers_per_segment(problem, threads)
    if columns:
        merged_rows = _merged_rows(problem, lanes)
        rows = problem.outer // merged_rows
        unit = channels if merged_rows > 1 else 16 // math.gcd(16, plane)  # whole cache lines
        most = (SMOOTH_COLUMNS if problem.is_smooth and plane > 1 else MOST_COLUMNS) // plane
    else:
        merged_rows, rows, unit = 1, problem.outer * ceil_div(plane, PIECE), 1
        for_a_run = ceil_div(RUN, plane * problem.itemsize)
        most = min(
            USUAL_PLANES, max(for_a_run, SMALLEST_TILE // (problem.values * problem.itemsize))
        )
    # A tile of whole groups is written while it is still in cache. Any other needs two phases.
    whole_groups = min(channels, math.lcm(unit, problem.group_channels))
    fits = whole_groups <= (MOST_COLUMNS // plane if columns else MOST_PLANES)
    if problem.group_channels > 1 and fits and (rows > 1 or channels >= workers * whole_groups):
        unit = whole_groups

    tile_channels = _even_tile_channels(channels, most, unit, workers)
    run = tile_channels * plane * problem.itemsize
    tile = f"N·H·W makes a tile {size_in_words(problem.values * tile_channels * problem.itemsize)}"
    part = channels * plane * problem.itemsize // workers  # bytes of a row
    evenness = _evenness(channels, tile_channels, workers)
    # How long the other threads would wait for the busiest, in elements. The spatial reduction is
    # worth its second start of the threads only if that is long.
    waiting = (1 / evenness - 1) * problem.values * channels / workers
    if threads == 1:
        alone, reason = True, f"{tile}, and one thread does all the work"
    elif workers == 1:
        alone, reason = True, f"{tile}, and each of {threads} threads gets whole segments"
    elif evenness < EVEN and rows > 1 and waiting > WORK_PER_THREAD // 2:
        alone, reason = False, f"{tile}, and {workers} threads cannot share the tiles evenly"
    elif columns and part < (MANY_RUNS if problem.outer >= MANY_ROWS else RUN):
        # Each core's prefetcher would run on into the lines that the next core writes.
        alone, reason = rows < workers, f"{tile}, and each thread would get {part} bytes of a row"
    elif not columns and run < RUN // 2 and problem.values > FEW_VALUES:
        alone, reason = False, f"{tile}, which one thread would read only {run} bytes at a time"
    else:
        alone, reason = True, f"{tile}, and each of {workers} threads gets whole tiles"
    if variant != AUTO:
        alone, reason = variant == CHANNEL_PARALLEL, "it was asked for"

    sums_squares = problem.backward and problem.is_smooth and problem.itemsize == 2
    splits, partial_bytes = 1, channels * (problem.sums + sums_squares) * 8
    if not alone:
        # Each split adds up the partial sums of all, which must stay small beside its own work.
        largest = max(2, min(rows, math.isqrt(problem.values), problem.most_splits(partial_bytes)))
        tile_channels, splits = _share_out(channels, most, unit, workers, rows, largest)
    tiles = ceil_div(channels, tile_channels)
    adjacent = plane * math.gcd(tile_channels, channels) if columns else plane
    return CpuPlan(
        variant=variant_of(splits),
        reason=reason,
        pattern="columns" if columns else "planes",
        tile_channels=tile_channels,
        merged_rows=merged_rows,
        tiles=tiles,
        splits=splits,
        workers=min(threads, problem.segments * tiles * splits),
        bypass=_bypasses(problem, adjacent),
    )


def _bypasses(problem: Problem, run: int) -> bool:
    return (
        problem.itemsize < 8 and problem.nbytes >= PAST_CACHE and run * problem.itemsize % 64 == 0
    )


def _plan_one_pass(problem: Problem, cpu: Cpu) -> CpuPlan:
    """With nothing to sum, no task need own a channel, and each takes one stretch of memory."""
    channels = problem.channels
    threads = _workers(problem, ALONE_IN_ONE_PASS, cpu)
    workers = _workers_per_segment(problem, threads)
    tile_channels, splits = _even_tile_channels(channels, MOST_COLUMNS, 1, workers), 1
    if problem.values > FEW_VALUES or _evenness(channels, tile_channels, workers) < EVEN:
        tile_channels, splits = _even_tile_channels(channels, MOST_COLUMNS, 1, 1), workers
    return CpuPlan(
        variant=variant_of(splits),
        reason="there is nothing to sum",
        pattern="planes",
        tile_channels=tile_channels,
        merged_rows=1,
        tiles=ceil_div(channels, tile_channels),
        splits=splits,
        workers=threads,
        bypass=_bypasses(problem, problem.plane),
    )


def _share_out(
    channels: int, most: int, unit: int, workers: int, rows: int, largest: int
) -> tuple[int, int]:
    """The channels in a tile, and its splits. If there are too few rows to give every thread a
    split, the tiles get fewer channels."""
    if workers <= largest and rows / workers >= EVEN * ceil_div(rows, workers):
        return _even_tile_channels(channels, most, unit, 1), max(2, workers)

    def option(splits: int) -> tuple[int, int, int]:
        tile_channels = _even_tile_channels(channels, most, unit, max(1, workers // splits))
        longest = (
            ceil_div(ceil_div(channels, tile_channels) * splits, workers)
            * tile_channels
            * ceil_div(rows, splits)
        )
        return longest, -tile_channels, splits

    _, negated_channels, splits = min(map(option, range(2, max(2, min(largest, workers)) + 1)))
    return -negated_channels, splits
