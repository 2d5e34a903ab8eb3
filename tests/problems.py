"""Problems for the dispatcher: random ones, and those whose plans were measured on an H100."""

import csv
import math
from pathlib import Path

from bnkernels._dispatch import Problem, problem_of

MOST_ELEMENTS = 2**36  # more than any card holds
MOST_SEGMENTS = 10**6  # which one launch can take


def any_problem(random):
    def size(most):
        anywhere = round(math.exp(random.uniform(0, math.log(most))))
        return random.choice(
            [anywhere, 1 << random.randrange(most.bit_length()), random.randint(1, 20)]
        )

    while True:
        shape = size(MOST_SEGMENTS), size(8192) * random.choice([1, 1, 8]), size(2048), size(2048)
        if math.prod(shape) <= MOST_ELEMENTS:
            break
    kind = random.choice(["batch", "masked", "ghost", "instance", "group"])
    samples = size(256) if kind == "ghost" else 1 if kind in ("instance", "group") else None
    groups = math.gcd(shape[1], random.choice([1, 2, 8, 32, size(512)]))
    piecewise_linear = random.random() < 0.5
    return problem_of(shape, random.choice([2, 4, 8]), random.random() < 0.5, samples)._replace(
        backward=random.random() < 0.5,
        aligned=piecewise_linear or random.random() < 0.8,
        piecewise_linear=piecewise_linear,
        other_activation=random.random() < 0.5,
        residual=random.random() < 0.3,
        only_writes=kind != "group" and random.random() < 0.2,
        padded=kind == "masked",
        group_channels=shape[1] // groups if kind == "group" else 1,
    )


def measured():
    """Each problem, with its row of plans.csv."""
    example = Problem(1, 1, 1, 1)._asdict()
    lines = (Path(__file__).parent / "dispatch/plans.csv").read_text().splitlines()
    return [
        (Problem(**{name: type(like)(int(row[name])) for name, like in example.items()}), row)
        for row in csv.DictReader(lines)
    ]
