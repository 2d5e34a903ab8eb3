"""Lightning on two processes, with batch norms that are synchronised between them.

Leave the Trainer's `sync_batchnorm` off: it would put stock's layers in place of ours. And convert
the module that `training_step` calls, since `recompute=True` applies to that one's forward.
"""

import gc

import lightning
import torch
import torch.distributed.nn  # imported later, by DDP, it would keep the process group alive
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import bnkernels


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU()),
            *(nn.Conv2d(8, 10, 6), nn.Flatten()),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(converts: bool = True, processes: int = 2) -> Task:
    lightning.seed_everything(0)
    task = Task()
    if converts:
        bnkernels.convert(task.network, fuse=True, recompute=True, sync=True)
    data = TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(10, [32]))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=processes,
        precision="64-true",
        max_epochs=3,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(task, DataLoader(data, batch_size=32 // processes))
    return task


if __name__ == "__main__":
    print(bnkernels.summary(train()))
    # Nothing may still hold the group. Its threads would outlive Python, which can abort it.
    gc.collect()
    torch.distributed.destroy_process_group()
