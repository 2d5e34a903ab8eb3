"""One training step of a whole model, and the memory that it takes."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import networks
from bnkernels._arguments import layout_for
from cases import DTYPES
from common import allocations


def model_and_images(network: str, layout: str, options: Any) -> tuple[nn.Module, Tensor]:
    device = options.device
    channels, *plane = networks.SAMPLES.get(network, (3, 224, 224))
    memory_format = layout_for(2 + len(plane), layout == "nhwc")
    batch = options.batch or (8 if device.type == "cpu" else 128)
    torch.manual_seed(0)
    model = networks.create(network).to(device, memory_format=memory_format)  # type: ignore[call-overload]
    images = torch.randn(batch, channels, *(options.size or size for size in plane))
    return model, images.to(device, memory_format=memory_format)


def logits(output: Any) -> Tensor:
    """Some models add auxiliary outputs in training."""
    return output[0] if isinstance(output, tuple) else output


def autocast(options: Any) -> torch.autocast:
    dtype = DTYPES.get(options.autocast)  # or else the device's usual one
    return torch.autocast(options.device.type, dtype, enabled=bool(options.autocast))


class TrainingStep:
    def __init__(self, model: nn.Module, images: Tensor, options: Any) -> None:
        self.model, self.images, self.options = model, images, options
        self.labels = torch.arange(len(images), device=images.device) % 1000
        self.optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def loss(self) -> Tensor:
        with autocast(self.options):
            y = logits(self.model(self.images))
            return F.cross_entropy(y, self.labels) if y.ndim == 2 else y.float().square().mean()

    def __call__(self, _: int = 0) -> Tensor:
        loss = self.loss()
        loss.backward()
        if not self.options.no_optimizer:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def kernel_milliseconds(self) -> float:
        """The sum over one step's kernels, which leaves out the card's waits for the host."""
        with profile(activities=[ProfilerActivity.CUDA]) as run:
            self()
            torch.cuda.synchronize()
        events = run.profiler.kineto_results.events()  # type: ignore[union-attr]
        on_card = (e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA)
        return round(sum(event.duration_ns() for event in on_card) / 1e6, 2)

    def kept_megabytes(self) -> float:
        """What the forward allocates and has not freed when it returns."""
        graphs = []
        return megabytes(lambda: graphs.append(self.loss()), self.images.device)[0]

    def peak_megabytes(self) -> float:
        """Above what the model and the optimizer hold between steps."""
        return megabytes(self, self.images.device)[1]


def megabytes(action: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """What the action's tensors add up to at its end, and at most."""
    gc.collect()  # or an earlier step's garbage could be freed within this one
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
