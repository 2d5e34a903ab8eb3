"""One training step of a whole model, and the memory that it takes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import networks
from common import allocations


def model_and_images(network: str, layout: str, options: Any) -> tuple[nn.Module, Tensor]:
    device = options.device
    memory_format = torch.contiguous_format if layout == "nchw" else torch.channels_last
    batch = options.batch or (8 if device.type == "cpu" else 128)
    torch.manual_seed(0)
    model = networks.create(network).to(device, memory_format=memory_format)  # type: ignore[call-overload]
    images = torch.randn(batch, 3, options.size, options.size)
    return model, images.to(device, memory_format=memory_format)


def logits(output: Any) -> Tensor:
    """Some models add auxiliary outputs in training."""
    return output[0] if isinstance(output, tuple) else output


class TrainingStep:
    def __init__(self, model: nn.Module, images: Tensor, autocast: bool) -> None:
        self.model, self.images, self.autocast = model, images, autocast
        self.labels = torch.arange(len(images), device=images.device) % 1000
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def loss(self) -> Tensor:
        with torch.autocast(self.images.device.type, enabled=self.autocast):
            return F.cross_entropy(logits(self.model(self.images)), self.labels)

    def __call__(self, _: int = 0) -> Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def kept_megabytes(self) -> float:
        """What the forward allocates and has not freed when it returns."""
        graphs = []
        return megabytes(lambda: graphs.append(self.loss()), self.images.device)[0]

    def peak_megabytes(self) -> float:
        """Above what the model and the optimizer hold between steps."""
        return megabytes(self, self.images.device)[1]


def megabytes(action: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """What the action's tensors add up to at its end, and at most."""
    if device.type == "cpu":
        totals = list(itertools.accumulate(allocations(action)))
        last, most = totals[-1], max(totals)
    else:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        action()
        last = torch.cuda.memory_allocated() - start
        most = torch.cuda.max_memory_allocated() - start
    return round(last / 2**20, 1), round(most / 2**20, 1)
