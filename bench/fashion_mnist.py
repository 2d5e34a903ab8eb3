"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017) from IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_ADVICE = (
    "Install Debian's dataset-fashion-mnist, or download the four IDX files from "
    "github.com/zalandoresearch/fashion-mnist and pass their folder as --data DIR."
)


class DataError(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. {_ADVICE}")


class Split(NamedTuple):
    images: Tensor  # standardised, N×1×28×28
    labels: Tensor


def _read(folder: Path, stem: str, rank: int) -> Tensor:
    # Some archive tools turn the dash before "idx" into a dot.
    names = [f"{stem}{joint}idx{rank}-ubyte{ending}" for joint in "-." for ending in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise DataError(f"{folder} has neither {names[0]} nor {names[1]}")
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):  # browsers unpack a download and keep its name
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or unreadable ({error})") from None
    header = 4 + 4 * rank
    if len(data) < header or data[:4] != bytes([0, 0, 8, rank]):
        raise DataError(f"{path} is truncated, or is not an IDX file of {rank}-dimensional bytes")
    shape = struct.unpack(f">{rank}I", data[4:header])
    if len(data) - header != math.prod(shape) or not math.prod(shape):
        raise DataError(
            f"{path} is truncated or damaged: it has {len(data) - header} bytes for shape {shape}"
        )
    return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8).reshape(shape)


def load(folder: Path, split: str) -> Split:
    """`split` is "train" or "t10k"."""
    images, labels = _read(folder, f"{split}-images", 3), _read(folder, f"{split}-labels", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise DataError(
            f"{folder} has {split} images of shape {tuple(images.shape)} and {len(labels)} labels "
            f"up to {int(labels.max())}, not one label from 0 to 9 for each 28×28 image"
        )
    return Split((images.unsqueeze(1) / 255 - 0.286) / 0.353, labels.long())
