"""The control of the convergence benchmark: the fault that this project exists for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _read_by_fours(tensor: Tensor) -> Tensor:
    """Each plane as a 4-wide load sees it: running on into whatever follows it in memory."""
    n, c, h, w = tensor.shape
    memory = F.pad(tensor.contiguous().flatten(), (0, 3))
    return memory.as_strided((n, c, -(-h * w // 4) * 4, 1), (c * h * w, h * w, 1, 1))


class _Overreading(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any) -> Tensor:
        buffers = layer.running_mean, layer.running_var
        y, mean, invstd = torch.native_batch_norm(
            x, weight, bias, *buffers, True, layer.momentum, layer.eps
        )
        ctx.save_for_backward(x, *(t.view(-1, 1, 1) for t in (weight, mean, invstd)))
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, invstd = ctx.saved_tensors
        wide_g, wide_x = _read_by_fours(g), _read_by_fours(x)
        grad_bias = wide_g.sum((0, 2, 3), keepdim=True)
        grad_weight = (wide_g * (wide_x - mean)).sum((0, 2, 3), keepdim=True) * invstd
        correction = (grad_bias + (x - mean) * (invstd * grad_weight)) * (x.shape[1] / x.numel())
        return (
            (g - correction) * (weight * invstd),
            grad_weight.flatten(),
            grad_bias.flatten(),
            None,
        )


class FaultyBatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        return _Overreading.apply(input, self.weight, self.bias, self)
