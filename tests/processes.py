"""Runs a function in several real processes that talk over the loopback interface."""

import datetime
import multiprocessing
import os
import tempfile
import time

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "bnkernels"])


def _main(function, arguments, rank, count, store, backend, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, f"file://{store}", datetime.timedelta(seconds=timeout), count, rank
    )
    broken = function(rank, *arguments)
    if not broken:
        dist.barrier()  # leaving early would cut off a slower peer
    os._exit(0)


def in_processes(count, function, *arguments, backend="gloo", timeout=120):
    """Calls function(rank, *arguments) in each, and fails if any of them does. The function returns
    True if it has broken the process group."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(
                target=_main,
                args=(function, arguments, rank, count, f"{folder}/store", backend, timeout),
            )
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 240
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
    assert [process.exitcode for process in processes] == [0] * count
