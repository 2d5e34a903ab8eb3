"""Batch normalisation for PyTorch, as native CUDA, HIP and CPU kernels."""

from . import reference
from ._bare import batch_norm_backward, batch_norm_forward
from ._dispatch import Plan
from ._explain import explain
from ._functional import batch_norm
from ._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Plan",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_forward",
    "explain",
    "reference",
]

# Pickles then name the public classes, wherever those are defined in a later release.
for _layer in (BatchNorm1d, BatchNorm2d, BatchNorm3d):
    _layer.__module__ = __name__
