"""The memory that the models of docs/recipes.md keep for the backward, with
`convert(model, fuse=True, recompute=True)`, over what stock keeps. It needs their packages."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import bnkernels
import targets
from common import Parser, device_name, save
from networks import library
from steps import autocast, megabytes


def _made(package: str, name: str, *arguments: Any, **options: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(library(package), name)(*arguments, **options)


def _monai(*arguments: Any, **options: Any) -> Callable[[], nn.Module]:
    return _made("monai.networks.nets", *arguments, **options)


def _vae(*channels: int, **options: Any) -> Callable[[], nn.Module]:
    down, up = ([name] * len(channels) for name in ("DownEncoderBlock2D", "UpDecoderBlock2D"))
    return _made("diffusers", "AutoencoderKL", 3, 3, down, up, channels, 2, **options)


def _transformers(name: str) -> Callable[[], nn.Module]:
    config = _made("transformers", f"{name}Config")
    return lambda: _made("transformers", f"{name}ForImageClassification", config())()


def _yolo() -> nn.Module:
    return library("ultralytics").YOLO("yolo11n.yaml").model


_DYNUNET = "DynUNet", 3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [8, 16, 32, 64]
_VOLUMES = 2, 1, 32, 32, 32
# Each model, and the shape of its input.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "YOLO11n": (_yolo, (4, 3, 160, 160)),
    "AutoencoderKL": (_vae(64, 128, 256), (2, 3, 64, 64)),
    "UNet2DModel": (_made("diffusers", "UNet2DModel"), (2, 3, 32, 32)),
    "SegResNet": (_monai("SegResNet", out_channels=1), _VOLUMES),
    "SegResNet, batch norm": (_monai("SegResNet", out_channels=1, norm="batch"), _VOLUMES),
    "DynUNet": (_monai(*_DYNUNET), _VOLUMES),
    "DynUNet, residual": (_monai(*_DYNUNET, res_block=True), _VOLUMES),
}
# Only if they are named, since they are meant for a GPU.
LARGE = {
    "Stable Diffusion's VAE": (
        _vae(128, 256, 512, 512, mid_block_add_attention=False),  # which the mock card cannot run
        (1, 3, 512, 512),
    ),
    "ResNet-50": (_transformers("ResNet"), (64, 3, 224, 224)),
    "BiT": (_transformers("Bit"), (64, 3, 224, 224)),
    "MLP": (_made("torch_geometric.nn", "MLP", [128, 256, 256, 256, 64]), (65536, 128)),
}


def kept_megabytes(model: nn.Module, x: torch.Tensor, options: Any) -> float:
    graphs: list[Any] = []
    timestep = [500] if hasattr(model, "time_embedding") else []

    def forward() -> None:
        with autocast(options):
            graphs.append(model(x, *timestep))

    return megabytes(forward, x.device)[0]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS | LARGE, default=[*MODELS])
    parser.add_argument("--autocast", nargs="?", const="float16", choices=("float16", "bfloat16"))
    options, rows = parser.parse(times_kernels=False), []
    print(f"{device_name(options.device)}: memory kept, over stock's")
    for name in options.models:
        create, shape = (MODELS | LARGE)[name]
        stock, x = create().train().to(options.device), torch.randn(shape, device=options.device)
        ours = bnkernels.convert(copy.deepcopy(stock), fuse=True, recompute=True)
        kept = {
            arm: kept_megabytes(model, x, options)
            for arm, model in (("stock", stock), ("recomputed", ours))
        }
        rows.append({"model": name, "shape": shape, "kept_mb": kept})
        print(f"{name:24} {kept['recomputed'] / kept['stock']:.2f} of {kept['stock']} MB")
    targets.report(verdicts := list(targets.of_recipes(rows)))
    save(options.out / "recipes.json", options.device, {"targets": verdicts}, rows)


if __name__ == "__main__":
    main()
