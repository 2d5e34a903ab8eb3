"""Programs that replace torch's norms, before the import or with ours."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bnkernels

LAYERS = {
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "group_norm": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("wraps", [False, True])
def test_our_function_in_the_place_of_torchs(monkeypatch, name, wraps):
    layer, x = LAYERS[name](), torch.randn(3, 4, 16, 16)
    want, ours = layer(x), getattr(bnkernels, name)
    monkeypatch.setattr(F, name, (lambda *a, **k: ours(*a, **k)) if wraps else ours)
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), want)
    assert layer.to("meta")(x.to("meta")).shape == x.shape


BEFORE_THE_IMPORT = """
import functools, torch
import torch.nn.functional as F
from torch import nn

own = {name: getattr(nn, name) for name in ("GroupNorm", "BatchNorm2d", "InstanceNorm2d")}
forward, function = nn.GroupNorm.forward, F.batch_norm
nn.GroupNorm.forward = lambda self, x: x
F.batch_norm = lambda x, *_: x
nn.GroupNorm = functools.partial(nn.GroupNorm, eps=0.5)
nn.LayerNorm = functools.partial(nn.LayerNorm, eps=0.5)
for name in ("BatchNorm2d", "InstanceNorm2d"):
    setattr(nn, name, type(name, (own[name],), {}))
import bnkernels

layers = own["GroupNorm"](2, 4), own["BatchNorm2d"](4), own["InstanceNorm2d"](4)
parts = [part for layer in layers for part in (layer, nn.ReLU())]
model, x = bnkernels.convert(nn.Sequential(*parts), fuse=True), torch.randn(3, 4, 16, 16)
assert [type(layer) for layer in layers] == [getattr(bnkernels, name) for name in own]

def served():
    rows = bnkernels.summary(model, x).to_dict()["layers"].values()
    return [(row["served_by"], row["fused"]) for row in rows]

assert served()[:2] == [("PyTorch", None)] * 2
own["GroupNorm"].forward, F.batch_norm = forward, function
assert served() == [("bnkernels", "relu")] * 3, served()
torch.testing.assert_close(layers[0]._by_stock(x, None, None), F.group_norm(x, 2))
"""


@pytest.mark.slow
def test_classes_that_were_rebound_or_patched_during_the_import():
    subprocess.run([sys.executable, "-c", BEFORE_THE_IMPORT], check=True)
