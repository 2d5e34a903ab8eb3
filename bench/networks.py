"""The benchmarks' networks: torchvision's, timm's, diffusers', and some that need none of them."""

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def _conv_norm(
    before: int, after: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(after)]


def _head(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, 1000)]


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int, projects: bool = False) -> None:
        super().__init__()
        self.reduce, self.reduce_norm = _conv_norm(before, width, 1)
        self.mix, self.mix_norm = _conv_norm(width, width, 3, stride)
        self.expand, self.expand_norm = _conv_norm(width, 4 * width, 1)
        keeps = (before, stride) == (4 * width, 1) and not projects
        self.skip = None if keeps else nn.Sequential(*_conv_norm(before, 4 * width, 1, stride))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.reduce_norm(self.reduce(x)))
        y = self.relu(self.mix_norm(self.mix(y)))
        y = self.expand_norm(self.expand(y))
        if self.skip is not None:
            x = self.skip(x)
        y += x
        return self.relu(y)


def resnet50() -> nn.Module:
    layers, before = [*_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(before, width, 2 if block == 0 and width > 64 else 1))
            before = 4 * width
    return nn.Sequential(*layers, *_head(before))


def mobilenet() -> nn.Module:
    """Depthwise-separable convolutions, with the first MobileNet's widths."""
    layers, before = [*_conv_norm(3, 32, 3, 2), nn.ReLU(inplace=True)], 32
    for after in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if 64 < after != before else 1
        layers += [*_conv_norm(before, before, 3, stride, before), nn.ReLU(inplace=True)]
        layers += [*_conv_norm(before, after, 1), nn.ReLU(inplace=True)]
        before = after
    return nn.Sequential(*layers, *_head(before))


class Link(nn.Module):
    """The thinnest residual block, in which a block's output is half of all that is kept."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv, self.norm = _conv_norm(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.norm(self.conv(x)) + x)


def chain(blocks: int) -> nn.Module:
    stem = *_conv_norm(3, 64, 7, 4), nn.ReLU()
    return nn.Sequential(*stem, *(Link(64) for _ in range(blocks)), *_head(64))


class UNet(nn.Module):
    """As nnU-Net builds it, with instance norms, leaky ReLUs and strided convolutions."""

    def __init__(self, rank: int, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        conv, transposed, norm = (
            getattr(nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose", "InstanceNorm")
        )

        def level(before: int, after: int, stride: int) -> nn.Module:
            convs = conv(before, after, 3, stride, 1), conv(after, after, 3, 1, 1)
            parts = ((each, norm(after, affine=True), nn.LeakyReLU(inplace=True)) for each in convs)
            return nn.Sequential(*itertools.chain(*parts))

        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([level(1, widths[0], 1), *(level(a, b, 2) for a, b in pairs)])
        self.widen = nn.ModuleList(transposed(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(level(2 * a, a, 1) for a, _ in reversed(pairs))
        self.head = conv(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := level(x) for level in self.down][:-1]
        for widen, level in zip(self.widen, self.up):
            x = level(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


class GhostLoop(nn.Module):
    """Ghost batch norm as people write it with a stock layer."""

    def __init__(self, norm: nn.Module, size: int) -> None:
        super().__init__()
        self.norm, self.size = norm, size

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.norm(x)
        return torch.cat([self.norm(part) for part in x.split(self.size)])


class Diffusion(nn.Module):
    """One of diffusers' models, called on images alone. A U-Net gets the same time for each."""

    def __init__(self, name: str, blocks: list[str], widths: tuple[int, ...], **more: int) -> None:
        super().__init__()
        up = [block.replace("Down", "Up").replace("Encoder", "Decoder") for block in blocks[::-1]]
        self.takes_time = "UNet" in name
        self.model = getattr(library("diffusers"), name)(
            down_block_types=blocks, up_block_types=up, block_out_channels=widths, **more
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, *[x.new_ones(len(x))] * self.takes_time).sample


def vae() -> nn.Module:
    """Stable Diffusion's."""
    widths = 128, 256, 512, 512
    return Diffusion("AutoencoderKL", ["DownEncoderBlock2D"] * 4, widths, layers_per_block=2)


def ddpm() -> nn.Module:
    blocks = [*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"]
    return Diffusion("UNet2DModel", blocks, (128, 128, 256, 256, 512, 512))


BUILT_IN: dict[str, Callable[[], nn.Module]] = {
    "resnet50": resnet50,
    "mobilenet": mobilenet,
    "chain24": lambda: chain(24),
    "chain40": lambda: chain(40),
    "vae": vae,
    "ddpm": ddpm,
    "unet3d": lambda: UNet(3, (32, 64, 128, 256, 320)),
    "small_unet2d": lambda: UNet(2),
    "small_unet3d": lambda: UNet(3),
}
# The shape of one sample, where it is not a classifier's.
SAMPLES = {"vae": (3, 256, 256), "ddpm": (3, 256, 256), "unet3d": (1, 128, 128, 128)}
SAMPLES |= {"small_unet2d": (1, 128, 128), "small_unet3d": (1, 32, 32, 32)}


def library(name: str) -> Any:
    """None if it is not installed."""
    if name in ("diffusers", "transformers"):
        # They would take bench/kernels.py for Hugging Face's package of that name.
        sys.modules["kernels"] = None  # type: ignore[assignment]
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def usual_names() -> list[str]:
    popular = ["resnet18", "resnet50", "densenet121"]
    popular += ["mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0"]
    return popular if library("torchvision") else list(BUILT_IN)


def source_of(name: str) -> str:
    """The first that has this name. Write timm/NAME to pass over torchvision."""
    torchvision = library("torchvision")
    if torchvision and name in torchvision.models.list_models(torchvision.models):
        return "torchvision"
    timm = library("timm")
    if timm and timm.is_model(name.removeprefix("timm/")):
        return "timm"
    if name in ("vae", "ddpm") and not library("diffusers"):
        raise LookupError(f"{name!r} is one of diffusers' models; pip install diffusers")
    if name in BUILT_IN:
        return "built in"
    advice = "" if torchvision and timm else "; pip install torchvision timm"
    raise LookupError(f"{name!r} is no classifier of torchvision's or timm's{advice}")


def create(name: str) -> nn.Module:
    """With random weights. A classifier has 1000 classes."""
    source = source_of(name)
    if source == "torchvision":
        return library(source).models.get_model(name)
    if source == "timm":
        return library(source).create_model(name.removeprefix("timm/"), num_classes=1000)
    return BUILT_IN[name]()
