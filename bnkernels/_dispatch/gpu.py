"""Plans for the GPU kernel. The thresholds were fitted to a prototype's timings on an H200, and
scale to other cards by their shared memory and multiprocessors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .devices import KB, Gpu
from .plan import (
    AUTO,
    CHANNEL_PARALLEL,
    SPATIAL_REDUCTION,
    Plan,
    Problem,
    ceil_div,
    round_up,
    size_in_words,
    variant_of,
)

MOST_VECTORS = 2**31 - 2**24  # that 16-byte kernels can index
MOST_CONCURRENT_TILES = 2**20
MOST_COLUMNS = 256  # vectors or channels in a tile: one thread takes each
SMALL_TILE = 56 * KB  # under this, splitting a tile costs more than it saves
BUSY_SHARE = 96 / 132  # of the multiprocessors, for tiles alone to keep memory busy
FILLED_SHARE = 0.7  # of the multiprocessors, which the splits must reach if they can
ROOMY_TILE = 420 / 228  # of shared memory; beyond it, too much of a tile is read twice
GATHER_SHARE = 0.1  # gathering partial sums may add this much to a call's traffic
SMALL_CALL = 4_000_000  # bytes; a smaller call may gather as much as one of this size
GATHER_TRIPS = 5  # round trips to memory that gathering may take, one after another
SUMS_AT_ONCE = 32  # bytes of each sum that a thread loads in one trip, as the kernels are compiled


@dataclass(frozen=True)
class GpuPlan(Plan):
    narrow: bool  # single elements, not 16-byte vectors
    epilogue: str  # "plain"; "relu", with a residual too; "any" activation; or that and "masked"
    threads: int
    concurrent_tiles: int  # for each segment
    stages: int  # steps that each thread's pipeline holds
    prefetch_depth: int  # steps that are fetched before the first is used
    cooperative: bool
    blocks_per_multiprocessor: int


class Tiling(NamedTuple):
    pattern: str
    vector: int  # elements
    tile_channels: int
    merged_rows: int
    width: int  # of a tile within one row, in vectors


def _columns(problem: Problem, vector: int, wanted: int) -> Tiling | None:
    """Tiles of about `wanted` vectors, or whole rows merged until vectors divide them."""
    channels, plane = problem.channels, problem.plane
    merged_rows = vector // math.gcd(vector, channels * plane)
    tile_channels = channels
    if merged_rows == 1:
        fewest = vector // math.gcd(vector, plane)
        tile_channels = min(channels, round_up(ceil_div(wanted * vector, plane), fewest))
    width = tile_channels * plane * merged_rows // vector
    if (
        problem.outer % merged_rows
        or problem.extra_rows % merged_rows
        or max(width, tile_channels) > MOST_COLUMNS
    ):
        return None
    return Tiling("columns", vector, tile_channels, merged_rows, width)


def _slots(problem: Problem, tiling: Tiling) -> int:
    if tiling.pattern == "ragged":
        return problem.elements // problem.plane * tiling.width
    return problem.elements // tiling.vector


def _is_idle(problem: Problem, tiling: Tiling) -> bool:
    """Whether a short segment's tile leaves most threads of a block with nothing to read."""
    return (
        problem.segments > 1
        and problem.outer // tiling.merged_rows * tiling.width < MOST_COLUMNS // 2
    )


def choose_tiling(problem: Problem, wide_tiles: bool) -> Tiling:
    """Both directions get the same pattern and vector, since they share the activation's bits."""
    plane, vector = problem.plane, 16 // problem.itemsize
    ragged = Tiling("ragged", vector, 1, 1, (plane + 2 * vector - 2) // vector)
    wide: Tiling | None
    if plane % vector == 0 and plane >= 2 * vector:
        wide = Tiling("planes", vector, 1, 1, plane // vector)
    elif plane >= 128:
        wide = ragged if plane <= 2**30 else None
    else:
        wanted = 8 if wide_tiles else 4
        wide = _columns(problem, vector, wanted) or (ragged if plane >= vector else None)
        while wide and wide.pattern == "columns" and _is_idle(problem, wide) and wanted < 64:
            wide = _columns(problem, vector, wanted := 2 * wanted) or wide
    if wide and problem.aligned and _slots(problem, wide) <= MOST_VECTORS:
        return wide
    return (plane < 32 and _columns(problem, 1, 32)) or Tiling("planes", 1, 1, 1, plane)


def _fills(blocks: int, gpu: Gpu) -> bool:
    return blocks >= FILLED_SHARE * gpu.multiprocessors


def _prefers_one_block(problem: Problem, tile_bytes: int, tiles: int, gpu: Gpu) -> tuple[bool, str]:
    tile = f"N·H·W makes a tile {size_in_words(tile_bytes)}"
    is_cheap_to_share = problem.only_writes or problem.nbytes >= SMALL_CALL
    if tile_bytes <= SMALL_TILE and (_fills(tiles, gpu) or not is_cheap_to_share):
        return True, f"{tile}, too little to share between blocks"
    if tiles < BUSY_SHARE * gpu.multiprocessors:
        return False, f"{tile}, and {tiles} cannot keep {gpu.multiprocessors} multiprocessors busy"
    if tile_bytes > ROOMY_TILE * gpu.shared_per_multiprocessor:
        return False, f"{tile}, far more than one block can keep on chip"
    return True, f"{tile}, which mostly stays on chip, and {tiles} of them fill the card"


def epilogue_of(problem: Problem, narrow: bool) -> str:
    """The leanest epilogue that can do it. Rare kernels are compiled with the last two only."""
    if problem.padded:
        return "masked"
    if problem.other_activation or problem.group_channels > 1 or narrow or problem.itemsize == 8:
        return "any"
    return "relu" if problem.piecewise_linear or problem.residual else "plain"


def unroll_of(pattern: str, narrow: bool, epilogue: str) -> int:
    """Vectors per thread per step, as the kernels are compiled."""
    return 8 if narrow else 4 if pattern == "columns" and epilogue == "plain" else 2


def _stages_that_fit(
    problem: Problem, tiling: Tiling, threads: int, epilogue: str, shared: int
) -> int:
    """Steps that fit beside a block's other uses of `shared` bytes."""
    entries = tiling.vector * (threads + 1) if tiling.pattern == "columns" else 16
    unroll = unroll_of(tiling.pattern, tiling.vector == 1, epilogue)
    per_channel = 8 if problem.backward and epilogue in ("any", "masked") else 5
    other = (per_channel * tiling.tile_channels + problem.sums * entries) * problem.real_size
    return (shared - other) // (
        threads * unroll * problem.inputs * tiling.vector * problem.itemsize
    )


def _most_splits(problem: Problem, tile_channels: int, threads: int, gpu: Gpu) -> int:
    """The most splits for which gathering the partial sums stays cheap. Every split reads those of
    every other, so the bytes grow as the square. A few adjacent threads share each channel's."""
    budget = int(GATHER_SHARE * max(problem.nbytes * (problem.inputs + 1), SMALL_CALL))
    # In group norm a block also reads the sums of its groups' other channels.
    channels = problem.channels * ceil_div(problem.group_channels, tile_channels)
    by_bytes = math.isqrt(
        budget // (problem.segments * channels * problem.sums * problem.real_size)
    )
    readers = min(gpu.lanes, 1 << (threads // tile_channels).bit_length() - 1)
    return min(by_bytes, GATHER_TRIPS * readers * SUMS_AT_ONCE // problem.real_size)


def plan_gpu(problem: Problem, gpu: Gpu, variant: str) -> GpuPlan:
    """If the cost of gathering limits the splits, narrower tiles and then larger blocks are tried,
    to keep the card as busy."""
    large = _on_chip(problem, gpu) >= 1.5
    for wide_tiles, large_blocks in ((large, False), (False, False), (False, True)):
        plan, limited = plan_with(problem, gpu, variant, wide_tiles, large_blocks)
        if not limited:
            break
    return plan


def _on_chip(problem: Problem, gpu: Gpu) -> float:
    """The inputs, as a multiple of the card's shared memory."""
    return problem.nbytes * problem.inputs / (gpu.multiprocessors * gpu.shared_per_multiprocessor)


def plan_with(
    problem: Problem, gpu: Gpu, variant: str, wide_tiles: bool, large_blocks: bool
) -> tuple[GpuPlan, bool]:
    """The plan, and whether the cost of gathering partial sums has limited its splits."""
    shared, on_chip = gpu.shared_per_multiprocessor, _on_chip(problem, gpu)
    tiling = choose_tiling(problem, wide_tiles)
    columns, narrow = tiling.pattern == "columns", tiling.vector == 1
    epilogue = epilogue_of(problem, narrow)
    unroll = unroll_of(tiling.pattern, narrow, epilogue)
    segments, own_tiles = problem.segments, ceil_div(problem.channels, tiling.tile_channels)
    tiles, rows = segments * own_tiles, (problem.outer + problem.extra_rows) // tiling.merged_rows
    tile_bytes = rows * tiling.width * tiling.vector * problem.itemsize * problem.inputs
    alone, reason = _prefers_one_block(problem, tile_bytes, tiles, gpu)
    if variant != AUTO:
        alone, reason = variant == CHANNEL_PARALLEL, "it was asked for"

    has_groups = problem.group_channels > 1  # whose tiles cannot wait for a later round
    streams = gpu.async_copies and not narrow
    one_round = columns or has_groups or not streams or on_chip < 2
    one_round = one_round or tile_bytes > gpu.multiprocessors * shared / 2
    if streams:
        small = tile_bytes <= shared * 110 / 228
        threads = 256 if columns or (small and tiles > gpu.multiprocessors) else 512
        # Take 64 tiles on 108 multiprocessors: one split each leaves 44 idle, and two do not fit.
        divides_badly = not _fills(max(1, gpu.multiprocessors // tiles) * tiles, gpu)
        blocks = 2 if (small if alone else not one_round or divides_badly) else 1
    elif narrow:
        threads, blocks = 256, 2
    else:  # a block stalls while it loads, so give the multiprocessor others to run
        halved = columns and max(tiling.width, tiling.tile_channels) <= 128 and not large_blocks
        threads = 128 if halved else 256
        blocks = (512 if columns else 1024) // threads

    if segments > 1:  # whose tiles can be tiny, and very many
        needed = max(tiling.width, tiling.tile_channels) if columns else 1
        needed = max(needed, ceil_div(rows * tiling.width, unroll))
        threads = min(threads, round_up(needed, gpu.lanes))

    def room_for(blocks: int) -> int:
        reserved = shared - gpu.shared_per_block  # by the driver, for each block
        allotted = shared // blocks // gpu.shared_granule * gpu.shared_granule
        return _stages_that_fit(problem, tiling, threads, epilogue, allotted - reserved)

    while blocks > 1 and room_for(blocks) < 1:
        blocks -= 1
    room, resident = room_for(blocks), gpu.multiprocessors * blocks
    items, at_once = (rows, threads // tiling.width) if columns else (rows * tiling.width, threads)
    steps = ceil_div(items, at_once * unroll)

    one_each = min(own_tiles, max(1, MOST_CONCURRENT_TILES // segments))
    concurrent_tiles, splits, limited = one_each, 1, False
    partial_bytes = own_tiles * tiling.tile_channels * problem.sums * problem.real_size
    partial_bytes *= 1 + has_groups  # which publish their parts too
    if not alone:
        # In rounds, with just enough splits to keep a tile on chip.
        if gpu.cooperative and not has_groups:
            most = resident if one_round else max(1, resident // ceil_div(steps, room))
            concurrent_tiles = ceil_div(own_tiles, ceil_div(own_tiles, max(1, most // segments)))
        # A split gets a whole step, unless smaller ones are needed to fill the card.
        to_fill = min(
            math.ceil(FILLED_SHARE * gpu.multiprocessors / (segments * concurrent_tiles)),
            ceil_div(items, at_once),
        )
        splits = min(resident // (segments * concurrent_tiles), max(steps, to_fill))
        if not problem.only_writes:  # which has no partial sums
            splits = min(splits, problem.most_splits(partial_bytes))
            largest = max(2, _most_splits(problem, tiling.tile_channels, threads, gpu))
            splits, limited = min(splits, largest), splits > largest
        if splits < 2 and variant != SPATIAL_REDUCTION:
            reason = (
                f"{tiles} tiles of {size_in_words(tile_bytes)} leave no blocks to split them over"
            )
            concurrent_tiles, splits = one_each, 1
        elif splits < 2:
            concurrent_tiles, splits = min(concurrent_tiles, max(1, resident // (2 * segments))), 2
    stages = min(room, ceil_div(steps, splits) * ceil_div(own_tiles, concurrent_tiles))
    waits = tiles * splits <= resident if has_groups else splits > 1 and not problem.only_writes
    plan = GpuPlan(
        variant=variant_of(splits),
        reason=reason,
        pattern=tiling.pattern,
        tile_channels=tiling.tile_channels,
        merged_rows=tiling.merged_rows,
        tiles=own_tiles,
        splits=splits,
        narrow=narrow,
        epilogue=epilogue,
        threads=threads,
        concurrent_tiles=concurrent_tiles,
        stages=stages,
        prefetch_depth=min(stages, max(2, 8 // problem.inputs // unroll)) if streams else 1,
        cooperative=gpu.cooperative and waits,
        blocks_per_multiprocessor=blocks,
    )
    return plan, limited
