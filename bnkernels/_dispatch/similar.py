"""Groups shapes of about one size, which then share a plan.

Graphs, point clouds and sequences have a new size in every step, and making a plan takes longer
than a small layer does. The launcher keeps each group's plan, and asks again only for a new group.
"""

from typing import NamedTuple

from .cpu import FEWEST_MERGED_ROWS, PAST_CACHE, merges_more_with_more_rows
from .devices import Cpu, Gpu
from .plan import Problem

EXACT = 128  # smaller sizes are each a group, since every choice of a pattern lies among them
# The leading bits that the sizes in a group share. A GPU's plan is fitted to its shared memory.
CPU_BITS, GPU_BITS = 4, 6
MOST_GPU_BYTES = 2**28  # beside which a plan takes no time


class Similar(NamedTuple):
    """A group: the problems with any of these row counts and plane sizes, and all else equal."""

    outers: range
    planes: range

    def first(self, problem: Problem) -> Problem:
        return problem._replace(values=self.outers[0] * self.planes[0], plane=self.planes[0])


def alone(problem: Problem) -> Similar:
    return Similar(*(range(size, size + 1) for size in (problem.outer, problem.plane)))


def _around(size: int, bits: int, vector: int) -> range:
    """The sizes with its leading bits, and with the same common divisor with `vector`."""
    width = 1 if size < EXACT else 1 << max(0, size.bit_length() - bits)
    start, divisor = size // width * width, size & -size
    if divisor >= min(vector, width):
        return range(start, start + width, min(vector, width))
    return range(start + divisor, start + width, 2 * divisor)


def similar_to(problem: Problem, device: Cpu | Gpu) -> Similar:
    """The group of this problem's shape. The plan for its first shape is valid for all, and lays
    out an activation's bits as each one's own plan would."""
    if isinstance(device, Gpu):
        most_bytes = MOST_GPU_BYTES
        similar = Similar(_around(problem.outer, GPU_BITS, 8), _around(problem.plane, GPU_BITS, 8))
    else:
        most_bytes, outers = PAST_CACHE, _around(problem.outer, CPU_BITS, 1)
        if merges_more_with_more_rows(problem, device, outers[0]):
            bits = max(CPU_BITS, (problem.outer // FEWEST_MERGED_ROWS).bit_length())
            outers = _around(problem.outer, bits, 1)
        similar = Similar(outers, _around(problem.plane, CPU_BITS, 16))
    is_exact = problem.extra_rows or similar.first(problem).nbytes >= most_bytes
    return alone(problem) if is_exact else similar
