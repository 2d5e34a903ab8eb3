"""Runs every kernel, forward and backward, and holds its results to the bounds against float64.
An output that `recompute()` rebuilds must have the same bits."""

import argparse
import itertools
import sys
from typing import Any, NamedTuple

import torch

from oracle import ACTIVATIONS, DTYPES, MASKS, SMOOTH, check, draw, padded
from rebuilding import check_rebuilt_from

from . import card


class Tensors(NamedTuple):
    shape: tuple[int, ...]
    layout: str
    misaligned: bool = False
    ghost_size: int | None = None
    mask: str | None = None
    num_groups: int | None = None


class Mode(NamedTuple):
    variant: str
    training: bool
    launches: int  # of both directions
    card: dict[str, Any]


# The first of each pattern: planes, ragged, columns, and single elements along planes and columns.
ONE_OF_EACH = [
    Tensors((6, 5, 8, 8), "nchw"),
    Tensors((5, 7, 13, 13), "nchw"),
    Tensors((24, 16, 3, 3), "nhwc"),
    Tensors((6, 5, 8, 8), "nchw", misaligned=True),
    Tensors((33, 5, 7, 7), "nhwc", misaligned=True),
]
LONGER = [
    Tensors((40, 3, 16, 16), "nchw"),
    Tensors((37, 3, 15, 15), "nchw"),
    Tensors((24, 20, 3, 3), "nchw"),
    Tensors((40, 58, 7, 7), "nhwc"),
    Tensors((64, 8, 40, 40), "nhwc"),  # runs that are carried, and many splits
]
# The same patterns in segments: of one sample, and with a remainder.
IN_SEGMENTS = [
    tensors._replace(ghost_size=size) for tensors, size in zip(ONE_OF_EACH, (1, 2, 5, 2, 1))
]
# In groups of 3, 10, 40, all and 3 channels, with planes of one element, in a group that no tile
# can hold, and with 769 samples.
IN_GROUPS = [
    Tensors((2, 6, 8, 8), "nchw", num_groups=2),
    Tensors((1, 20, 13, 13), "nchw", num_groups=2),
    Tensors((2, 80, 3, 3), "nhwc", num_groups=2),
    Tensors((2, 5, 8, 8), "nchw", misaligned=True, num_groups=1),
    Tensors((2, 48, 1, 1), "nhwc", misaligned=True, num_groups=16),
    Tensors((1, 272, 2, 2), "nchw", num_groups=1),
    Tensors((769, 8, 2, 1), "nhwc", num_groups=2),
]
# And with each kind of mask, in turn.
PADDED = [[tensors._replace(mask=kind) for tensors in ONE_OF_EACH] for kind in MASKS]
LONGER_PADDED = [tensors._replace(mask="prefixes") for tensors in LONGER[:4]]
VERY_MANY = Tensors((65600, 1, 8), "nchw", ghost_size=1)
EPILOGUES = {"plain": (None, False), "add and ReLU": ("relu", True), "ReLU": ("relu", False)}
# These share one kernel, so each takes fewer cases.
OTHERS = {name: (name, name not in SMOOTH) for name in ACTIVATIONS if name != "relu"}
# Each order of the waves hides some races. A small card gives each thread several steps.
MODES = {
    "channel-parallel": Mode("channel_parallel", True, 2, {}),
    "spatial, in reverse": Mode("spatial_reduction", True, 4, {"reverse": True}),
    "spatial, small card": Mode("spatial_reduction", True, 4, {"multiprocessors": 2}),
    "eval": Mode("channel_parallel", False, 2, {"reverse": True}),
    "eval, spatial": Mode("spatial_reduction", False, 3, {}),
}


def fault_of(
    dtype: torch.dtype, tensors: Tensors, epilogue: str, mode: Mode, rebuilds: bool
) -> str:
    activation, residual = (EPILOGUES | OTHERS)[epilogue]
    groups, by_sample = tensors.num_groups, bool(tensors.ghost_size or tensors.num_groups)
    data = draw(
        tensors.shape,
        dtype,
        tensors.layout,
        residual=residual,
        by_sample=by_sample,
        num_groups=groups,
    )
    if groups and epilogue == "plain":  # a group's channels have means that are far apart
        data.x *= 0.1
        data.x += 100 * torch.randn(tensors.shape[1], 1, 1)
    data.weight *= 3  # so that values lie beyond every kink
    if tensors.mask:
        padded(data, tensors.mask, torch.nan if mode.variant == "channel_parallel" else 1e30)
    if tensors.misaligned:
        memory = data.x.new_empty(data.x.numel() + 1)
        data.x = memory.as_strided(tensors.shape, data.x.stride(), 1).copy_(data.x)
    options = {"variant": mode.variant, "activation": activation, "ghost_size": tensors.ghost_size}
    with card.emulated(**mode.card) as gpu:
        try:
            check(data, mode.training, **options)
            launches = len(gpu.launches)
            if rebuilds and not residual:
                check_rebuilt_from(data, mode.training, **options)
        except (AssertionError, RuntimeError) as error:
            return str(error) or "the ReLU let the wrong elements pass"
    small = 2 if tensors.ghost_size else 2 + 2 * mode.training if tensors.mask else 0
    wanted = mode.launches + small
    if groups:  # which always take two launches if they cross tiles
        wanted = (4 if tensors.shape[1] > 256 * groups else wanted) + (tensors.shape[0] > 1)
    return "" if launches == wanted else f"{launches} launches"


def main() -> int:
    parser = argparse.ArgumentParser("tools/machine_code.sh TARGET sweep", description=__doc__)
    parser.add_argument("--short", action="store_true", help="float16, with a few cases a kernel")
    parser.add_argument("--many", action="store_true", help="one case, of over 65,535 segments")
    parser.add_argument("--groups", action="store_true", help="only the cases of group norm")
    product, modes, options = itertools.product, [*MODES], parser.parse_args()
    in_groups = [*product(DTYPES, IN_GROUPS[:-1], ["plain", "add and ReLU", "silu"], modes[:2])]
    in_groups.append((torch.float16, IN_GROUPS[-1], "plain", modes[0]))
    if options.groups:
        cases = in_groups
    elif options.many:
        cases = [(torch.float16, VERY_MANY, "plain", modes[0])]
    elif options.short:
        cases = [*product([torch.float16], ONE_OF_EACH, [*EPILOGUES][:2], modes[:2])]
        cases += product([torch.float16], ONE_OF_EACH, OTHERS, modes[:1])
        cases += product([torch.float16], IN_SEGMENTS, ["leaky_relu"], modes[:2])
        cases += product([torch.float16], PADDED[1], ["leaky_relu", "silu"], modes[1:2])
        cases += product([torch.float16], IN_GROUPS[:3], ["silu"], modes[1:2])
    else:
        cases = [*product(DTYPES, ONE_OF_EACH + LONGER, EPILOGUES, modes)]
        cases += product(DTYPES, ONE_OF_EACH, OTHERS, modes[:2] + modes[3:4])
        cases += product(DTYPES, IN_SEGMENTS, [*EPILOGUES, "leaky_relu", "silu"], modes[:3])
        cases += in_groups
        cases += product(DTYPES, itertools.chain(*PADDED), ["add and ReLU"], modes[:2])
        cases += product(DTYPES, PADDED[1] + LONGER_PADDED, ["plain", "silu"], modes[2:4])
        cases += product(DTYPES[1:2], PADDED[1], OTHERS, modes[:1])
    right = wrong = 0
    for seed, (dtype, tensors, epilogue, mode) in enumerate(cases):
        torch.manual_seed(seed)
        # Rebuilding doubles a case's time.
        rebuilds = not options.many and (not options.short or seed % 3 == 0)
        if fault := fault_of(dtype, tensors, epilogue, MODES[mode], rebuilds):
            print(f"WRONG: {dtype}, {tensors}, {epilogue}, {mode}: {fault}", flush=True)
        right, wrong = right + (not fault), wrong + bool(fault)
    print(f"{card.summary()}\n{right} cases right, {wrong} wrong")
    return 0 if not wrong and (options.many or options.groups or all(card.have_run())) else 1


if __name__ == "__main__":
    sys.exit(main())
