"""transformers' MobileNetV2 in its `Trainer`.

Convert before the `Trainer` is built. What it saves is the stock model's checkpoint.
"""

import tempfile
from pathlib import Path

import torch
from transformers import (
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    Trainer,
    TrainingArguments,
)

import bnkernels


def network() -> MobileNetV2ForImageClassification:
    return MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10))


def train(model: MobileNetV2ForImageClassification, folder: Path) -> None:
    images = torch.randn(12, 3, 64, 64, dtype=model.dtype)
    data = [{"pixel_values": image, "labels": n % 10} for n, image in enumerate(images)]
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=4, num_train_epochs=1, optim="sgd", report_to=[]
    )
    Trainer(model, arguments, train_dataset=data).train()


if __name__ == "__main__":
    model = bnkernels.convert(network(), fuse=True, recompute=True)
    with tempfile.TemporaryDirectory() as place:
        train(model, Path(place))
    print(bnkernels.summary(model))
