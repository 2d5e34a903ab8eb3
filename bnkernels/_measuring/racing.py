"""Times contenders in turns, and tells a difference from noise."""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

K = TypeVar("K")
Step = Callable[[int], object]  # takes the number of a set of inputs
SHORTEST_SAMPLE = 4e-3  # seconds, beside which the clock and the wait for a GPU are small
STEPS_IN_A_GRAPH = 16  # at least, beside which the start of a replay is small
STAYS_IN_CACHE = 2**20  # bytes; a CPU layer finds an input this small where the last one left it
LEAST_DIFFERENCE = 0.02  # where code and data happen to lie in memory can make this much


class Ratio(NamedTuple):
    """One contender's speed over another's."""

    median: float
    spread: float  # the interquartile range

    @property
    def is_gain(self) -> bool:
        return self.median - 1 > max(self.spread, LEAST_DIFFERENCE)

    @property
    def is_loss(self) -> bool:
        return 1 - self.median > max(self.spread, LEAST_DIFFERENCE)


def median_and_spread(values: list[float]) -> tuple[float, float]:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return median, high - low


def ratios(peer: list[float], own: list[float]) -> list[float]:
    """Compares times round by round, since neighbours in time meet the same load."""
    return [a / b for a, b in zip(peer, own)]


def speed_up(peer: list[float], own: list[float]) -> Ratio:
    return Ratio(*median_and_spread(ratios(peer, own)))


def seconds_of(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    wait = torch.get_device_module(device).synchronize
    where = () if device.type in ("cpu", "mps") else (device,)
    wait(*where)
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    wait(*where)
    return (time.perf_counter() - start) / repeats


def cache_bytes(device: torch.device) -> int:
    """The size of the device's last cache."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().rstrip("K\n")) << 10 for size in sizes), default=64 << 20)


def sets_for(nbytes: int, device: torch.device) -> int:
    """Enough inputs of this size that each has left the cache when it comes round again."""
    if device.type == "cpu" and nbytes <= STAYS_IN_CACHE:
        return 4
    return min(1024, math.ceil(1.5 * cache_bytes(device) / nbytes))


def _over_sets(step: Step, sets: int) -> None:
    for number in range(sets):
        step(number)


def _captured(
    steps: Mapping[K, Step], sets: int, length: int, device: torch.device
) -> dict[K, Callable[[], object]]:
    """The replay of a graph for each, which takes `length` steps."""
    replays: dict[K, Callable[[], object]] = {}
    with torch.cuda.device(device):
        # A backward runs on its forward's stream, which may be the caller's.
        stream, pool = torch.cuda.current_stream(), torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
        for name, step in steps.items():
            graph, outputs = torch.cuda.CUDAGraph(), dict[int, object]()
            # Other threads, such as a data loader's, may go on using the card.
            with torch.cuda.graph(graph, pool, stream, "thread_local"):
                for number in (count % sets for count in range(length)):
                    outputs.pop(number, None)  # one for each set is alive, so they rotate too
                    outputs[number] = step(number)
            replays[name] = graph.replay
    return replays


def race(
    steps: Mapping[K, Step],
    device: torch.device,
    least_rounds: int,
    seconds: float = 0,
    *,
    most_rounds: float = math.inf,
    sets: int = 1,
    graphs: bool = False,
    repeats: int | None = None,
    prepare: Callable[[], object] = lambda: None,
) -> dict[K, list[float]]:
    """Each contender's seconds for one step, in each round. The order is shuffled in each, and
    further rounds start until `seconds` have passed.

    A sample goes through all the `sets` of inputs, `repeats` times: by default, often enough to be
    timed. With `graphs`, a card replays captured steps, which leaves the host's time out.
    `prepare` is called before each sample, and is not timed.
    """
    runs: dict[K, Callable[[], object]]
    runs, length = {name: functools.partial(_over_sets, steps[name], sets) for name in steps}, sets
    for run in runs.values():  # a first call finds its plan, loads its kernel and allocates
        prepare()
        run()
    if graphs and device.type == "cuda":
        length = sets * math.ceil(STEPS_IN_A_GRAPH / sets)
        runs = _captured(steps, sets, length, device)
        for run in runs.values():  # and a first replay uploads its graph
            run()
    if repeats is None:
        longest = max((seconds_of(run, device) for run in runs.values()), default=1)
        repeats = int(SHORTEST_SAMPLE / longest) + 1
    samples: dict[K, list[float]] = {name: [] for name in steps}
    order, shuffler, done = list(steps), random.Random(0), 0
    deadline = time.perf_counter() + seconds
    while done < least_rounds or (done < most_rounds and time.perf_counter() < deadline):
        shuffler.shuffle(order)
        for name in order:
            prepare()
            samples[name].append(seconds_of(runs[name], device, repeats) / length)
        done += 1
    return samples
