"""What the processes of a SyncBatchNorm send each other, whoever computes their part.

A record is a float64 vector: the process's count of values per channel, a stamp that names the
direction and the number of channels, and then four values for each channel.

    forward     base, shift, M2, 0            the mean is base + shift
    backward    Σd, Σg·d, Σg, centre          d is the input less the centre, g the gradient
    higher      the gradients of the backward's sums, and of Σd²; or of Σd and Σd², and the count
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch

_DIRECTIONS = ("a forward", "a backward", "a higher derivative")
FORWARD, BACKWARD, HIGHER = range(len(_DIRECTIONS))
COUNT, STAMP, HEADER, PER_CHANNEL = 0, 1, 2, 4  # as in csrc/core/problem.h
# A backend aborts or hangs on records of unequal length, before any stamp can be read. Padded to a
# multiple of this many channels, most are equal and still cost about one message's latency.
_PADDED_TO = 256


def new(direction: int, channels: int, device: torch.device) -> Tensor:
    """A record for the kernels to fill. Unfilled, it says that the process has no data."""
    length = HEADER + PER_CHANNEL * (channels + -channels % _PADDED_TO)
    record = torch.zeros(length, dtype=torch.float64, device=device)
    # Assigning a number to one element would wait for the card, before torch 2.16.
    record[STAMP].fill_(1 + direction + len(_DIRECTIONS) * channels)
    return record


def values_in(records: Tensor, channels: int) -> Tensor:
    """A view with an axis for the four values, then any for the processes, then the channels."""
    values = records[..., HEADER : HEADER + PER_CHANNEL * channels]
    return values.unflatten(-1, (channels, PER_CHANNEL)).movedim(-1, 0)


def gather(record: Tensor, peers: Any) -> Tensor:
    """Every process's record, one per row, in rank order."""
    processes = dist.get_world_size(peers)
    if _torch.dispatch_modes():
        return _torch.gather_in_graph(record, processes, peers).view(processes, -1)
    records = record.new_empty(processes, len(record))
    # The name from torch 2.13 on, or else the older one that it deprecates.
    collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    collective(records.view(-1), record, group=peers)
    return records


def exchange(record: Tensor, peers: Any) -> Tensor:
    """Gathers, and raises if the host can see that the records do not belong together."""
    records = gather(record, peers)
    if is_on_host(records) and len(set(stamps := records[:, STAMP].tolist())) > 1:
        calls = (divmod(int(stamp) - 1, len(_DIRECTIONS)) for stamp in stamps)
        ranks = {call: rank for rank, call in enumerate(calls)}
        raise RuntimeError(
            "the processes of a SyncBatchNorm are out of step: "
            + ", ".join(
                f"rank {rank} is in {_DIRECTIONS[direction]} of {channels} channels"
                for (channels, direction), rank in ranks.items()
            )
        )
    return records


def is_on_host(records: Tensor) -> bool:
    return type(records) is Tensor and records.is_cpu


def are_in_step(records: Tensor) -> Tensor:
    """Whether the records belong together, as a tensor on their device, so nothing waits."""
    return (records[:, STAMP] == records[0, STAMP]).all()


def counts_and_moves(records: Tensor) -> tuple[Tensor, Tensor]:
    """Whether these forwards' records advance the counter, and move the running statistics."""
    in_step = are_in_step(records)
    return in_step, in_step & (records[:, COUNT].sum() > 1)
