"""The benchmark's shapes, and their data."""

import csv
import math
import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bnkernels._measuring.racing import sets_for

Shape = tuple[int, ...]
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}
LAYOUTS = ("nchw", "nhwc")

_RESNET50 = {
    112: (64,),
    56: (64, 128, 256),
    28: (128, 256, 512),
    14: (256, 512, 1024),
    7: (512, 2048),
}
FAMILIES: dict[str, list[Shape]] = {
    "resnet50": [(n, c, s, s) for n in (32, 256) for s, cs in _RESNET50.items() for c in cs],
    "large-batch": [
        *((1024, 2, 1, 1), (4096, 1024, 1, 1), (65536, 256, 1, 1), (1024, 64, 2, 2)),
        *((1024, 256, 3, 3), (2048, 128, 4, 4), (1024, 512, 7, 7), (1024, 64, 8, 8)),
    ],
    "few-channels": [(8, 3, 1024, 1024), (2, 32, 1024, 2048), (64, 16, 128, 128)],
    "odd-planes": [(16, 64, 147, 147), (32, 96, 35, 35), (64, 192, 17, 17), (64, 3, 227, 227)],
}
# From 1 KB to 1 MB: the layers of small batches and of heads.
SMALL: list[Shape] = [
    *((2, 16, 4, 4), (8, 16, 8, 8), (4, 32, 14, 14), (8, 64, 7, 7), (2, 256, 7, 7)),
    *((1, 2048, 7, 7), (1, 256, 14, 14), (8, 96, 14, 14), (1, 128, 28, 28), (1, 64, 56, 56)),
    *((256, 320, 1, 1), (4, 768, 7, 7), (1, 1024, 14, 14)),  # few rows, which threads could share
    *((32, 16), (32, 512), (256, 128), (64, 2048), (8, 32, 100), (16, 64, 250)),  # BatchNorm1d
]
_MOST_ON_CPU = 2**25  # elements
_OF_OTHER_KINDS: dict[str, list[Shape]] = {
    "instance": [  # the levels of a 2-D and of a 3-D U-Net
        *((4, 32, 256, 256), (4, 64, 128, 128), (4, 128, 64, 64), (4, 256, 32, 32)),
        *((2, 32, 64, 64, 64), (2, 64, 32, 32, 32), (2, 128, 16, 16, 16)),
    ],
    "group": [  # Stable Diffusion's U-Net on two latents of 64×64, and its VAE on one image
        *((2, 320, 64, 64), (2, 960, 64, 64), (2, 640, 32, 32), (2, 1920, 32, 32)),
        *((2, 1280, 16, 16), (2, 2560, 16, 16), (2, 1280, 8, 8)),
        *((1, 128, 512, 512), (1, 256, 256, 256), (1, 512, 128, 128), (1, 512, 64, 64)),
    ],
    "ghost": [(16384, 128), (1024, 64, 7, 7)],
    "masked": [(32, 256, 400), (32, 256, 1, 400), (256, 256, 20)],
}
KINDS = "batch", *_OF_OTHER_KINDS
OF_H200 = Path(__file__).with_name("results") / "h200/layers.csv"


class Kind(NamedTuple):
    name: str = "batch"
    size: int = 32  # the number of groups, or the samples in a ghost batch


def suite_on_cpu(kind: Kind) -> list[Shape]:
    shapes = [_scaled_down(shape) for family in FAMILIES.values() for shape in family]
    return _OF_OTHER_KINDS.get(kind.name, list(dict.fromkeys([*SMALL, *shapes])))


def suite_on_gpu(kind: Kind) -> dict[tuple[Shape, str, str, str], float]:
    """Each shape, type, layout and job that was timed on the H200, with its speed-up there, or
    0 if stock was not timed."""
    suite: dict[tuple[Shape, str, str, str], float] = {}
    for row in csv.DictReader(OF_H200.read_text().splitlines()):
        is_of_kind = row["kind"] == kind.name and row["size"] in ("", str(kind.size))
        if is_of_kind and row["family"] != "tokens":  # group norms with no plane, or nearly none
            jobs: dict[str, tuple[str, ...]] = {row["job"]: ("forward", "backward")}
            if row["job"] == "both":
                jobs |= {"forward": ("forward",), "backward": ("backward",)}
            for job, parts in jobs.items():
                stock, ours = (
                    sum(float(row[f"{arm}_{part}_us"] or 0) for part in parts)
                    for arm in ("stock", "ours")
                )
                key = parse_shape(row["shape"]), row["dtype"], row["layout"], job
                suite[key] = stock / ours or suite.get(key, 0)
    return suite


def is_resnet50s(shape: Shape) -> bool:
    return shape in map(_scaled_down, FAMILIES["resnet50"])


def _scaled_down(shape: Shape) -> Shape:
    n, c, h, w = shape
    while n * c * h * w > _MOST_ON_CPU:
        n, h = (n // 2, h) if n > 2 else (n, h // 2)
    return n, c, h, w


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*){1,4}", text):
        raise ArgumentTypeError(f"{text!r} is not 2 to 5 positive sizes, such as 32,64,56,56")
    shape = tuple(map(int, re.split("[,x]", text)))
    if math.prod(shape) == shape[1]:
        raise ArgumentTypeError(f"{text!r} has only one value per channel")
    return shape


def layouts_of(shape: Shape, wanted: list[str]) -> list[str]:
    """One is enough where they are the same memory."""
    return wanted if len(shape) > 3 and math.prod(shape[2:]) > 1 else ["nchw"]


class Inputs(NamedTuple):
    x: Tensor
    residual: Tensor
    grad: Tensor
    mask: Tensor | None


class Case:
    """Enough sets of inputs that data has left the cache by the time it comes round again, but
    for the CPU's small cases."""

    def __init__(self, shape: Shape, dtype: str, layout: str, device: torch.device) -> None:
        self.shape, self.dtype, self.layout, self.device = shape, DTYPES[dtype], layout, device
        self.labels = {"shape": shape, "dtype": dtype, "layout": layout}
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        channels, axes = shape[1], [1] * (len(shape) - 2)
        channels_last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
        self.memory_format = torch.contiguous_format if layout == "nchw" else channels_last
        generator = torch.Generator(device).manual_seed(0)

        def draw(*sizes: int) -> Tensor:
            return torch.randn(sizes, device=device, generator=generator)

        x = (
            draw(*shape)
            .add_(draw(channels, *axes))
            .to(self.dtype, memory_format=self.memory_format)
        )
        grad = draw(*shape).add_(0.5).to(self.dtype, memory_format=self.memory_format)
        # For the masked kind: sequences whose lengths run from half the longest to all of it.
        longest = math.prod(shape[2:])
        lengths = torch.linspace(longest / 2, longest, shape[0], device=device).round()
        lengths = lengths[draw(shape[0]).argsort(), None]
        mask = (torch.arange(longest, device=device) < lengths).view(shape[0], *shape[2:])
        self.sets = [
            Inputs(x.clone().requires_grad_(), grad.neg().requires_grad_(), grad.clone(), mask)
            for _ in range(sets_for(self.nbytes, device))
        ]
        real = torch.promote_types(self.dtype, torch.float32)
        self.weight, self.bias = (torch.nn.Parameter(draw(channels).to(real)) for _ in range(2))
        self.running = torch.zeros_like(self.bias), torch.ones_like(self.bias)
