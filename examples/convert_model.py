"""Converts a model, fuses its ReLUs, trains it a little, and hands it back to stock PyTorch."""

import copy
import logging

import torch
from torch import nn

import bnkernels

logging.basicConfig(format="%(message)s")
logging.getLogger("bnkernels").setLevel(logging.INFO)  # says what was fused, and why not the rest

torch.manual_seed(0)
stock = nn.Sequential(
    *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
    *(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
)
model = bnkernels.convert(copy.deepcopy(stock), fuse=True)

images, labels = torch.randn(32, 3, 16, 16), torch.randint(10, [32])
for name, net in (("stock", stock), ("bnkernels", model)):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
    print(f"{name}: loss {loss.item():.5f}")

torch.testing.assert_close(
    bnkernels.revert(model).state_dict(), stock.state_dict(), rtol=0, atol=1e-4
)
print(bnkernels.explain((32, 16, 14, 14)))
