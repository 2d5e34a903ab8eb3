"""The memory that the models of docs/recipes.md keep for the backward, with
`convert(model, fuse=True, recompute=True)`, over what stock keeps. It needs their packages."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import bnkernels
from common import Parser, device_name, save
from steps import megabytes


def _monai(name: str, *arguments: Any, **options: Any) -> Callable[[], nn.Module]:
    return lambda: getattr(importlib.import_module("monai.networks.nets"), name)(
        *arguments, **options
    )


def _yolo() -> nn.Module:
    return importlib.import_module("ultralytics").YOLO("yolo11n.yaml").model


_DYNUNET = "DynUNet", 3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [8, 16, 32, 64]
_VOLUMES = 2, 1, 32, 32, 32
# Each model, and the shape of its input.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "YOLO11n": (_yolo, (4, 3, 160, 160)),
    "SegResNet, batch norm": (_monai("SegResNet", out_channels=1, norm="batch"), _VOLUMES),
    "DynUNet": (_monai(*_DYNUNET), _VOLUMES),
    "DynUNet, residual": (_monai(*_DYNUNET, res_block=True), _VOLUMES),
}


def kept_megabytes(model: nn.Module, x: torch.Tensor) -> float:
    graphs: list[Any] = []
    return megabytes(lambda: graphs.append(model(x)), x.device)[0]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    options, rows = parser.parse(times_kernels=False), []
    print(f"{device_name(options.device)}: memory kept, over stock's")
    for name in options.models:
        create, shape = MODELS[name]
        stock, x = create().train().to(options.device), torch.randn(shape, device=options.device)
        ours = bnkernels.convert(copy.deepcopy(stock), fuse=True, recompute=True)
        kept = {"stock": kept_megabytes(stock, x), "recomputed": kept_megabytes(ours, x)}
        rows.append({"model": name, "shape": shape, "kept_mb": kept})
        print(f"{name:24} {kept['recomputed'] / kept['stock']:.2f} of {kept['stock']} MB")
    save(options.out / "recipes.json", options.device, {}, rows)


if __name__ == "__main__":
    main()
