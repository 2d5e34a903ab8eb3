"""MONAI's SegResNet, which has group norms, fed by a MONAI loader.

The loader yields `MetaTensor`s. They need no unwrapping, and the output keeps their metadata.
"""

import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceLoss
from monai.networks.nets import SegResNet
from monai.transforms import EnsureTyped

import bnkernels


def network() -> SegResNet:
    return SegResNet(in_channels=1, out_channels=1)


def loader(dtype: torch.dtype = torch.float32) -> DataLoader:
    volumes = torch.randn(6, 1, 32, 32, 32)
    cases = [{"image": volume, "label": volume > 1} for volume in volumes]
    return DataLoader(Dataset(cases, EnsureTyped(["image", "label"], dtype=dtype)), batch_size=2)


def train(model: SegResNet, batches: DataLoader) -> None:
    optimizer, dice = torch.optim.SGD(model.parameters(), lr=0.1), DiceLoss(sigmoid=True)
    for batch in batches:
        optimizer.zero_grad()
        dice(model(batch["image"]), batch["label"]).backward()
        optimizer.step()


if __name__ == "__main__":
    model = bnkernels.convert(network(), fuse=True, recompute=True)
    train(model, batches := loader())
    print(bnkernels.summary(model, next(iter(batches))["image"]))
