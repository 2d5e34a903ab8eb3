"""The second choice: how many blocks share a tile, and so the variant, and how they wait."""

import math
from typing import NamedTuple

from ..devices import Gpu
from ..plan import AUTO, CHANNEL_PARALLEL, ceil_div, power_of_two_within, size_in_words
from .tiling import SMALL_TILE, Tiling, fills

MOST_SPLITS, MOST_CONCURRENT_TILES, MOST_LAUNCHED = 4096, 2**20, 2**22  # that one launch can have
SMALL_BLOCK = 128  # threads; a split gets at least one step of such a block
SMALL_CALL = 4_000_000  # bytes, under which starting and waiting take much of the time
# These three are multiples of a multiprocessor's shared memory. Beyond the first, too much of a
# tile is read twice for one block to take it. The second is the same for each of two blocks.
ROOMY_TILE, ROOMY_SPLIT = 1.8, 1.4
KEPT_BY_A_BLOCK = 4 / 9  # of its tile, when two blocks share a multiprocessor
EVEN_SHARE = 0.88  # of the multiprocessors, which one block for each must reach
MUCH_ARITHMETIC = 3 * SMALL_CALL  # bytes; a smooth activation then needs two blocks to hide it
CLUSTERED_SHARE = 3 / 4  # of the multiprocessors, which large clusters can reach together
GATHER_SHARE = 0.5  # gathering partial sums may add this much to a call's traffic
STEPS_TO_WRITE, CHANNELS_TO_WRITE = 8, 32  # a split that sums nothing takes 8 steps for each 32


class Splitting(NamedTuple):
    reason: str
    splits: int
    concurrent_tiles: int
    clustered: bool = False


def in_one_round(tiling: Tiling, reason: str, splits: int, clustered: bool = False) -> Splitting:
    """Or in as few rounds as a launch allows."""
    most = min(MOST_CONCURRENT_TILES, MOST_LAUNCHED // splits) // tiling.problem.segments
    return Splitting(reason, splits, min(tiling.own_tiles, max(1, most)), clustered)


def largest_cluster(tiling: Tiling, gpu: Gpu) -> int:
    """Tiles that share a group also wait for each other, which a cluster cannot do."""
    return 1 if tiling.crosses_groups else gpu.largest_cluster


def choose_splitting(tiling: Tiling, gpu: Gpu, variant: str) -> Splitting:
    if variant == AUTO:
        chosen = _unsplit(tiling, gpu) or _split(tiling, gpu, fewest=1)
        tile = f"N·H·W makes a tile {size_in_words(tiling.nbytes)}"
        return chosen._replace(reason=f"{tile}, {chosen.reason}")
    chosen = in_one_round(tiling, "", 1) if variant == CHANNEL_PARALLEL else _split(tiling, gpu, 2)
    return chosen._replace(reason="it was asked for")


def _unsplit(tiling: Tiling, gpu: Gpu) -> Splitting | None:
    """One block for each tile, if waiting for others would cost more than it saves."""
    if tiling.problem.only_writes:
        return None
    # A cluster waits more cheaply, and so pays for itself on smaller tiles.
    if tiling.nbytes <= SMALL_TILE * (1 if largest_cluster(tiling, gpu) > 1 else 2):
        return in_one_round(tiling, "too little to share between blocks", 1)
    room = ROOMY_TILE if tiling.tiles <= gpu.multiprocessors else 1
    if tiling.nbytes <= room * gpu.shared_per_multiprocessor and fills(tiling.tiles, gpu):
        why = f"within {room} times a multiprocessor's shared memory"
        return in_one_round(tiling, f"{why}, and {tiling.tiles} of them keep the card busy", 1)
    return None


def _split(tiling: Tiling, gpu: Gpu, fewest: int) -> Splitting:
    problem, tiles, resident = tiling.problem, tiling.tiles, _resident(tiling, gpu)
    # Enough splits to fill the card, if each then still has a step to take.
    steps = tiling.slots // (SMALL_BLOCK * tiling.unroll)
    splits = max(fewest, min(resident // tiles, steps))
    if problem.only_writes:
        each = STEPS_TO_WRITE * ceil_div(tiling.tile_channels, CHANNELS_TO_WRITE)
        splits = max(splits, min(MOST_SPLITS, steps // each))
        return in_one_round(tiling, "and nothing is summed, so its blocks never wait", splits)

    why = f"and the call has {tiles} for a card that runs {resident} blocks at once"
    if gpu.async_copies and not tiling.has_columns and not tiling.crosses_groups:
        splits, to_keep = _splits_to_keep_on_chip(tiling, gpu, splits, fewest)
        if chosen := _kept_on_chip(tiling, gpu, splits, to_keep, why):
            return chosen
    if size := _cluster_to_fill(tiling, gpu, splits):
        return in_one_round(tiling, why, size, clustered=True)
    if splits > 1 and (splits := max(fewest, min(splits, _most_splits(tiling, gpu)))) == 1:
        why = "and splitting it would leave too many partial sums"
    elif splits == 1 and resident // tiles > 1:
        why = "too little to share between blocks"
    return in_one_round(tiling, why, splits)


def _resident(tiling: Tiling, gpu: Gpu) -> int:
    """The blocks that a call should run at once, if it splits its tiles to fill the card."""
    if tiling.narrow:
        return 2 * gpu.multiprocessors
    if not gpu.async_copies:  # a block stalls while it loads, so it needs others beside it
        return 4 * gpu.multiprocessors
    # Take 64 tiles on 108 multiprocessors: one split each leaves 44 idle, and two do not fit.
    even = max(1, gpu.multiprocessors // tiling.tiles) * tiling.tiles
    divides_badly = not EVEN_SHARE * gpu.multiprocessors <= even <= gpu.multiprocessors
    computes_much = tiling.problem.is_smooth and tiling.problem.nbytes >= MUCH_ARITHMETIC
    return gpu.multiprocessors * (2 if divides_badly or computes_much else 1)


def _splits_to_keep_on_chip(tiling: Tiling, gpu: Gpu, splits: int, fewest: int) -> tuple[int, int]:
    """The splits that fill the card, and those that let a tile of planes be read only once."""
    shared, each = gpu.shared_per_multiprocessor, min(gpu.multiprocessors // tiling.tiles, 2)
    if tiling.nbytes <= each * shared * ROOMY_SPLIT and fills(each * tiling.tiles, gpu):
        return max(fewest, each), 1  # all tiles nearly fit at once, in a multiprocessor or two each
    # Otherwise two blocks share a multiprocessor, and take turns with memory.
    return splits, ceil_div(tiling.nbytes, int(shared * KEPT_BY_A_BLOCK))


def _kept_on_chip(
    tiling: Tiling, gpu: Gpu, splits: int, to_keep: int, why: str
) -> Splitting | None:
    """A cluster that holds the tile, or else rounds of a cooperative launch, or else the largest
    cluster, which holds part of it."""
    largest = gpu.largest_cluster
    if to_keep > splits:
        why = "and several blocks keep more of it on chip than one could"
    if 1 < max(splits, to_keep) <= largest:  # powers of two pack best
        size = max(power_of_two_within(splits), power_of_two_within(2 * to_keep - 1))
        return in_one_round(tiling, why, size, clustered=True)
    blocks = 2 * gpu.multiprocessors // tiling.problem.segments  # of one segment, at once
    if gpu.cooperative and splits < to_keep < 2 * blocks:
        rounds = ceil_div(tiling.own_tiles, max(1, round(blocks / to_keep)))
        concurrent_tiles = ceil_div(tiling.own_tiles, rounds)
        splits = min(_most_splits(tiling, gpu), blocks // concurrent_tiles)
        return Splitting(why, max(2, splits), concurrent_tiles)
    if largest > 1 and tiling.tiles * largest >= 2 * gpu.multiprocessors:
        return in_one_round(tiling, why, largest, clustered=True)
    return None


def _cluster_to_fill(tiling: Tiling, gpu: Gpu, splits: int) -> int | None:
    """Clusters of over two blocks leave multiprocessors idle, which only a small call can afford.
    A cluster is still taken if it has half the splits that are wanted."""
    size = min(splits, largest_cluster(tiling, gpu))
    if size == 1 or (splits > 2 and tiling.problem.nbytes > SMALL_CALL):
        return None
    size = min(size, max(2, int(CLUSTERED_SHARE * gpu.multiprocessors) // tiling.tiles))
    return size if 2 * size >= splits else None


def _most_splits(tiling: Tiling, gpu: Gpu) -> int:
    """The most for which the partial sums stay cheap. Every split reads those of every other, so
    the bytes grow as the square."""
    problem = tiling.problem
    padded_sums = 4 if problem.backward else 2  # three take the room of four
    of_a_split = tiling.own_tiles * tiling.tile_channels * padded_sums * problem.real_size
    # If groups cross tiles, a block also publishes its parts, and reads those of its groups' tiles.
    of_a_split *= 2 if tiling.crosses_groups else 1
    read = problem.segments * of_a_split * ceil_div(problem.group_channels, tiling.tile_channels)
    # A card without asynchronous copies runs four times the blocks.
    share = GATHER_SHARE if gpu.async_copies else GATHER_SHARE / 4
    budget = int(share * max(problem.nbytes * (problem.inputs + 1), SMALL_CALL))
    return min(math.isqrt(budget // read), problem.most_splits(of_a_split))
