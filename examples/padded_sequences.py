"""Trains on sequences of different lengths, and shows that no result depends on the padding.

Each sequence is a Fashion-MNIST image, read row by row and cut short.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import bnkernels

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))  # for the data's reader
import fashion_mnist

Sequences = tuple[Tensor, Tensor, Tensor]  # their values, lengths and labels


class StockNorm(nn.BatchNorm1d):
    """The most that stock can do: it clears the padding afterwards, but has counted it."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x) * mask[:, None]


class Model(nn.Module):
    def __init__(self, norm: type[nn.BatchNorm1d]) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv1d(28, 32, 3, padding=1, bias=False), norm(32)
        self.conv2, self.bn2 = nn.Conv1d(32, 64, 3, padding=1, bias=False), norm(64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = torch.relu(self.bn1(self.conv1(x), mask=mask))
        x = torch.relu(self.bn2(self.conv2(x), mask=mask))
        return self.head(x.sum(-1) / mask.sum(-1, keepdim=True))  # the padding holds zeros


def sequences(folder: Path, split: str, count: int) -> Sequences:
    """In float64, so that any difference is the padding's and not rounding's."""
    images, labels = (tensor[:count] for tensor in fashion_mnist.load(folder, split))
    return images[:, 0].mT.double(), torch.randint(10, 29, labels.shape), labels


def padded(values: Tensor, lengths: Tensor, length: int) -> tuple[Tensor, Tensor]:
    mask = torch.arange(length) < lengths[:, None]
    return nn.functional.pad(values, (0, length - 28)) * mask[:, None], mask


def scores_after_training(
    model: nn.Module, train: Sequences, test: Sequences, length: int
) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for values, lengths, labels in zip(*(tensor.split(64) for tensor in train)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(*padded(values, lengths, length)), labels).backward()
        optimizer.step()
    with torch.no_grad():
        return model.eval()(*padded(test[0], test[1], length))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER, help="the IDX files")
folder = parser.parse_args().data
torch.manual_seed(0)
try:
    train, test = sequences(folder, "train", 16000), sequences(folder, "t10k", 2000)
except fashion_mnist.DataError as error:
    sys.exit(str(error))

gaps = {}
for name, norm in (("stock", StockNorm), ("bnkernels", bnkernels.BatchNorm1d)):
    scores = []
    for length in (28, 112):
        torch.manual_seed(0)
        model = Model(norm).double()
        model = bnkernels.convert(model, fuse=True) if name == "bnkernels" else model
        scores.append(scores_after_training(model, train, test, length))
        accuracy = (scores[-1].argmax(1) == test[2]).double().mean()
        print(f"{name}, padded to {length}: {accuracy:.2%} right")
    gaps[name] = float((scores[0] - scores[1]).abs().max())
    print(f"{name}: the padding changed a score by {gaps[name]:.1e} at most")

if not gaps["bnkernels"] < 1e-8 < 1e-2 < gaps["stock"]:
    sys.exit("only stock's results should depend on the padding")
