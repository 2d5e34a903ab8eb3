"""YOLO11n through ultralytics' own `train()`, on a few drawn images.

`train()` builds a new model, so convert that one in a callback. By then it has made the average
that it validates and saves, so its checkpoints stay free of bnkernels.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from ultralytics import YOLO

import bnkernels


def convert(trainer: Any) -> None:
    bnkernels.convert(trainer.model, fuse=True, recompute=True)


def draw_dataset(folder: Path, size: int) -> Path:
    """Noise, with one bright square to find."""
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(8):
        pixels = np.random.default_rng(number).integers(128, size=(size, size, 3), dtype=np.uint8)
        pixels[size // 4 : -size // 4, size // 4 : -size // 4] += 127
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (folder / "data.yaml").write_text(
        f"path: {folder}\ntrain: images\nval: images\nnames: [square]"
    )
    return folder / "data.yaml"


def train(model: YOLO, folder: Path, size: int = 160) -> None:
    data = draw_dataset(folder / "data", size)
    model.train(data=data, project=folder, imgsz=size, epochs=1, batch=4, nbs=4, plots=False)


if __name__ == "__main__":
    yolo = YOLO("yolo11n.yaml")
    yolo.add_callback("on_train_start", convert)
    with tempfile.TemporaryDirectory() as place:
        train(yolo, Path(place))
    print(bnkernels.summary(yolo.trainer.model))
