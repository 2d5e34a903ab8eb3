"""Trains a small diffusion model on Fashion-MNIST, beside a stock copy that sees the same batches.

The data is Debian's dataset-fashion-mnist, or any folder of the IDX files that --data names.
"""

import argparse
import copy
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor

import bnkernels

DATA = runpy.run_path(str(Path(__file__).resolve().parents[1] / "bench/fashion_mnist.py"))


def network() -> UNet2DModel:
    return UNet2DModel(
        sample_size=28,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    ).to(memory_format=torch.channels_last)


def train(model: UNet2DModel, images: Tensor, batch_size: int = 16) -> Iterator[float]:
    """Teaches the model to find the noise in an image. Yields each step's loss."""
    scheduler, optimizer = DDPMScheduler(), torch.optim.AdamW(model.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(0)
    while True:
        clean = images[torch.randint(len(images), [batch_size], generator=generator)]
        noise = torch.randn(clean.shape, dtype=clean.dtype, generator=generator)
        times = torch.randint(len(scheduler), [batch_size], generator=generator)
        loss = F.mse_loss(model(scheduler.add_noise(clean, noise, times), times).sample, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA["DEBIAN_FOLDER"])
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()
    try:
        images = DATA["load"](options.data, "train").images
    except DATA["DataError"] as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    stock = network()
    ours = bnkernels.convert(copy.deepcopy(stock), fuse=True, recompute=True)

    runs = {"stock": train(stock, images), "bnkernels": train(ours, images)}
    seconds = dict.fromkeys(runs, 0.0)
    for step in range(1, options.steps + 1):
        losses = {}
        for name, run in runs.items():
            start = time.perf_counter()
            losses[name] = next(run)
            seconds[name] += time.perf_counter() - start
        if step == 1 or step % 10 == 0:
            print(
                f"step {step:4}:", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
            )
    print("seconds:", ", ".join(f"{name} {total:.1f}" for name, total in seconds.items()))
    print(bnkernels.summary(ours, images[:2], torch.tensor([1, 2])))


if __name__ == "__main__":
    main()
