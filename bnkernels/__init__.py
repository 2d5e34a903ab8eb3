"""Batch, instance and group normalisation for PyTorch, as native CUDA, HIP and CPU kernels."""

import importlib
import importlib.util

from . import reference
from ._conversion.convert import convert, revert
from ._conversion.freeze import freeze, unfreeze
from ._dispatch import Plan
from ._layers.classes import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    SyncBatchNorm,
)
from ._layers.functional import batch_norm, group_norm, instance_norm
from ._measuring.compare import compare
from ._measuring.plan_files import load_plans
from ._measuring.report import Report
from ._measuring.summary import summary
from ._measuring.tune import tune
from ._ops.bare import batch_norm_backward, batch_norm_forward
from ._ops.recompute.block import recompute
from ._runtime.explain import explain
from ._version import __version__

if importlib.util.find_spec("._torchscript", __name__):
    importlib.import_module("._torchscript", __name__)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "Plan",
    "Report",
    "SyncBatchNorm",
    "__version__",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_forward",
    "compare",
    "convert",
    "explain",
    "freeze",
    "group_norm",
    "instance_norm",
    "load_plans",
    "recompute",
    "reference",
    "revert",
    "summary",
    "tune",
    "unfreeze",
]
