"""Follows the jumps in a kernel's listing, to its inner loops and to the waits before them."""

import re
from collections.abc import Iterable

from assembly import Dialect, Instruction

Edges = dict[int, list[int]]
MOST_TRIPS = 9  # that are counted: a loop that waits would add them without end


def _successors(code: list[Instruction], dialect: Dialect, stop_at_barriers: bool) -> Edges:
    labels = {line.text[:-1]: i for i, line in enumerate(code) if line.is_label}
    edges: Edges = {len(code): []}
    for i, line in enumerate(code):
        jump = re.search(dialect.jump, line.text)
        edges[i] = [labels[jump[1]]] if jump else []
        stops = stop_at_barriers and re.search(dialect.barrier, line.text)
        if not (stops or re.search(dialect.never_falls_through, line.text)):
            edges[i].append(i + 1)
    return edges


def _reversed(edges: Edges) -> Edges:
    back: Edges = {i: [] for i in edges}
    for source, targets in edges.items():
        for target in targets:
            back[target].append(source)
    return back


def _reachable(starts: Iterable[int], edges: Edges) -> set[int]:
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        if (line := pending.pop()) not in seen:
            seen.add(line)
            pending += edges[line]
    return seen


def _step_around(line: int, edges: Edges, loads: set[int]) -> set[int]:
    """The smallest loop that has this line and all of the surrounding loop's `loads`."""
    back = _reversed(edges)
    loop = _reachable(edges[line], edges) & _reachable(back[line], back)
    starts = {i for i in loop if not loop.issuperset(back[i])}
    inside = {i: [t for t in edges[i] if t in loop and t not in starts] for i in loop}
    # An inner loop either has a start of its own, or shares it and jumps back to it earlier.
    ends = [end for start in starts for end in back[start] if end in loop]
    inner = [_reachable([end], _reversed(inside)) for end in ends]
    inner += [_step_around(line, inside, loads)] if starts else []
    needed = {line} | (loads & loop)
    return min((lines for lines in inner if needed <= lines), key=len, default=loop)


def steady_loops(code: list[Instruction], dialect: Dialect) -> list[set[int]]:
    """The loops that read and refill the pipeline with no barrier: a step of the summing pass,
    then one of the writing pass. Each has all its branches, taken or not, but not an outer
    loop's work, such as the carry after 16 steps."""
    edges = _successors(code, dialect, stop_at_barriers=True)
    loads = {i for i, line in enumerate(code) if line.loads}
    loops: list[set[int]] = []
    for i, line in enumerate(code):
        if re.search(dialect.pipeline_read, line.text) and not any(i in loop for loop in loops):
            # A compiler may give each branch of one loop its own jump back to their common start.
            found = _step_around(i, edges, loads)
            same = [loop for loop in loops if loop & found]
            loops = [loop for loop in loops if loop not in same] + [found.union(*same)]

    def stores(loop: set[int]) -> bool:
        return any(re.search(dialect.global_store, code[i].text) for i in loop)

    return sorted(filter(None, loops), key=stores)


def round_trips(code: list[Instruction], dialect: Dialect, loop: set[int]) -> int:
    """The most trips to global memory, one after another, on any way from the kernel's start to the
    loop. Loads that are issued before any is waited for make one trip together."""
    edges = _successors(code, dialect, stop_at_barriers=False)
    # A block's first tile alone counts, so the way passes exactly one barrier.
    barriers = {i for i, line in enumerate(code) if re.search(dialect.barrier, line.text)}

    most, seen = 0, set()
    pending: list[tuple[int, int, int, frozenset[int]]] = [(0, 0, 0, frozenset())]
    while pending:
        state = i, passed, waits, in_flight = pending.pop()
        if state in seen or i == len(code) or passed > 1 or waits > MOST_TRIPS:
            continue
        seen.add(state)
        if i in loop:
            most = max(most, waits + bool(in_flight))
            continue
        if in_flight & code[i].waits_for:
            waits, in_flight = waits + 1, frozenset()
        passed += i in barriers
        pending += [(target, passed, waits, in_flight | code[i].loads) for target in edges[i]]
    return most
