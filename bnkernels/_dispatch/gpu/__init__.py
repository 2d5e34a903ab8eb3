"""Plans for the GPU kernel, in three choices: the tile, how many blocks share it, and the blocks.

The thresholds were fitted on an H100, and scale to other cards by their shared memory and
multiprocessors. tests/dispatch/plans.csv has the plans that were measured.
"""

from dataclasses import dataclass

from ..devices import Gpu
from ..plan import Plan, Problem, variant_of
from .blocks import choose_blocks
from .splitting import Splitting, choose_splitting
from .tiling import Tiling, choose_tiling


@dataclass(frozen=True)
class GpuPlan(Plan):
    narrow: bool  # single elements, not 16-byte vectors
    epilogue: str  # what the kernel does after normalising: "plain", "relu", "any" or "masked"
    concurrent_tiles: int  # tiles of each segment that run at once; the rest follow in later rounds
    clustered: bool  # a tile's splits are a thread-block cluster
    threads: int
    stages: int  # steps that each thread's pipeline holds
    prefetch_depth: int  # steps that are fetched before the first is used
    cooperative: bool  # blocks wait for each other within one cooperative launch
    blocks_per_multiprocessor: int


def plan_gpu(problem: Problem, gpu: Gpu, variant: str) -> GpuPlan:
    tiling = choose_tiling(problem, gpu)
    return plan_with(tiling, choose_splitting(tiling, gpu, variant), gpu)


def plan_with(tiling: Tiling, splitting: Splitting, gpu: Gpu) -> GpuPlan:
    return GpuPlan(
        variant=variant_of(splitting.splits),
        pattern=tiling.pattern,
        tile_channels=tiling.tile_channels,
        merged_rows=tiling.merged_rows,
        tiles=tiling.own_tiles,
        narrow=tiling.narrow,
        epilogue=tiling.epilogue,
        **splitting._asdict(),
        **choose_blocks(tiling, splitting, gpu)._asdict(),
    )
