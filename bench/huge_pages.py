"""Times what asking for huge pages gains on outputs that come fresh from the operating system.

With malloc's default settings, every output of 32 MB or more does. The other benchmarks keep their
memory warm, and so leave this gain out.
"""

import itertools
from typing import Any

import torch

from bnkernels._runtime.native import use_huge_pages
from cases import LAYOUTS, Case, layouts_of, parse_shape
from common import Parser, device_name, save
from contenders import steps_for
from timing import Step, race, speed_up


def measure(case: Case) -> dict[str, Any]:
    steps = steps_for(case, "both", False, True)

    def ours(huge: bool) -> Step:
        def step(i: int) -> object:
            use_huge_pages(huge)
            return steps["auto"](i)

        return step

    contenders = {"stock": steps["stock"], "small": ours(False), "huge": ours(True)}
    times = race(contenders, case.device, 1, sets=len(case.sets))
    return case.labels | {
        "us": {name: time.median for name, time in times.items()},
        "speed_up": {name: speed_up(times["stock"], times[name])[1] for name in ("small", "huge")},
        "gain": speed_up(times["small"], times["huge"])[1],
    }


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("shapes", nargs="*", type=parse_shape, default=[(32, 256, 56, 56)])
    options = parser.parse(warm_memory=False)
    if options.device.type != "cpu":
        parser.error("huge pages concern the CPU alone")
    print(f"{device_name(options.device)}: forward and backward, speed-up over stock")
    rows = []
    for shape, dtype in itertools.product(options.shapes, ("float32", "bfloat16")):
        for layout in layouts_of(shape, list(LAYOUTS)):
            rows.append(row := measure(Case(shape, dtype, layout, torch.device("cpu"))))
            print(
                f"{shape} {dtype:8} {layout}: {row['speed_up']['small']:.2f}× without huge pages, "
                f"{row['speed_up']['huge']:.2f}× with them, a gain of {row['gain']:.2f}×",
                flush=True,
            )
    save(options.out / "huge-pages.json", options.device, {}, rows)


if __name__ == "__main__":
    main()
