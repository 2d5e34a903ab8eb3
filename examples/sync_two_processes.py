"""Synchronised batch norm on the CPU, with uneven shares of the batch.

torchrun --nproc-per-node 2 examples/sync_two_processes.py
"""

import gc

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, by DDP, it would keep the process group alive
from torch import nn

import bnkernels


def train(rank: int, processes: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    batch = torch.randn(4 * processes + 1, 3, 8, 8)
    in_one_process = model(batch).tensor_split(processes)[rank]

    parallel = nn.parallel.DistributedDataParallel(bnkernels.convert(model, sync=True, fuse=True))
    output = parallel(batch.tensor_split(processes)[rank])
    output.mean().backward()

    torch.testing.assert_close(output, in_one_process)
    print(f"process {rank}: its {len(output)} samples were normalised as one batch of {len(batch)}")


dist.init_process_group("gloo")
train(dist.get_rank(), dist.get_world_size())
# Nothing may still hold the group. Its threads would outlive Python, which can abort the process.
gc.collect()
dist.destroy_process_group()
