"""What is left to torch in other people's models. These need the packages that .ci/run installs."""

import importlib
import pickle
import sys

import pytest
import torch
from torch import nn

import bnkernels
from backends import FASTEST, using
from cards import needs_a_card
from models import assert_same_state, run_by_torch, twins
from oracle import assert_within
from packages import SCRIPT, needs

TORCHS = "native_batch_norm", "native_group_norm", "rsqrt", "relu", "silu", "leaky_relu", "bias"


def _resnet(transformers):
    return transformers.ResNetModel(transformers.ResNetConfig(depths=[2, 2], hidden_sizes=[16, 32]))


def _bit(kind):
    options = {"depths": [2, 2], "hidden_sizes": [128, 256], "layer_type": kind}
    return lambda transformers: transformers.BitModel(transformers.BitConfig(**options))


def _detr(transformers):
    detr = importlib.import_module("transformers.models.detr.modeling_detr")
    backbone = detr.DetrConvEncoder(transformers.DetrConfig()).model
    for buffer in backbone.buffers():
        buffer.uniform_(0.3, 0.6)
    return backbone


def _diffusion(name, block):
    blocks = {
        "down_block_types": [f"Down{block[0]}Block2D"] * 2,
        "up_block_types": [f"Up{block[1]}Block2D"] * 2,
    }
    return lambda diffusers: getattr(diffusers, name)(
        block_out_channels=(32, 64), layers_per_block=1, **blocks
    )


def _nnunet(unet):
    parts = nn.InstanceNorm2d, {"affine": True}, None, None, nn.LeakyReLU, {"inplace": True}
    return unet.PlainConvUNet(3, 2, (8, 16), nn.Conv2d, 3, (1, 2), 2, 2, 2, True, *parts)


# The package, how to make the model, and what torch still runs, none of which we could take.
MODELS = {
    "VGG-BN": ("torchvision", lambda tv: tv.models.vgg11_bn().features, {}),
    "ResNet-GN": ("timm", lambda timm: timm.create_model("resnet50_gn"), {}),
    "RegNet": ("timm", lambda timm: timm.create_model("regnetx_002"), {}),
    "PoolFormer": ("timm", lambda timm: timm.create_model("poolformer_s12"), {"bias": 28}),
    "ResNet": ("transformers", _resnet, {}),
    # BiT's convolutions standardise their weights by `F.batch_norm`.
    "BiT": ("transformers", _bit("preactivation"), {"native_batch_norm": 15}),
    "BiT, with bottlenecks": ("transformers", _bit("bottleneck"), {"native_batch_norm": 15}),
    "DETR": ("transformers", _detr, {}),
    "MLP": ("torch_geometric.nn", lambda pyg: pyg.MLP([16, 8, 8, 4]), {}),
    "MONAI": (
        "monai.networks.nets",
        lambda nets: nets.UNet(2, 3, 2, (4, 8, 16), (2, 2)),
        {"bias": 1},
    ),
    "nnU-Net": ("dynamic_network_architectures.architectures.unet", _nnunet, {"bias": 2}),
    "VAE": ("diffusers", _diffusion("AutoencoderKL", ("Encoder", "Decoder")), {"bias": 20}),
    "UNet2DModel": ("diffusers", _diffusion("UNet2DModel", ("", "")), {"bias": 17, "silu": 10}),
}


def _output_of(name, model, x):
    y = model(x, *[torch.tensor([3, 400], device=x.device)] * (name == "UNet2DModel"))
    while not isinstance(y, torch.Tensor):
        y = next(iter(y.values())) if hasattr(y, "values") else y[-1]
    return y


@pytest.fixture(params=[FASTEST, pytest.param("cuda", marks=needs_a_card)])
def device(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or Hugging Face imports bench/kernels.py
    with using(request.param) as backend:
        yield backend.device
    assert backend.calls


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=needs(MODELS[name][0].split(".")[0])) for name in MODELS]
)
def test_torch_runs_nothing_that_we_could_take(device, name):
    package, make, left = MODELS[name]
    stock = make(importlib.import_module(package)).to(device, torch.float64)
    for module in stock.modules():
        if isinstance(module, nn.modules.conv._ConvNd) and module.bias is not None:
            nn.init.normal_(module.bias, std=100)
    ours = pickle.loads(pickle.dumps(twins(stock, fuse=True)[0]))
    x = torch.randn((50, 16) if name == "MLP" else (2, 3, 64, 64), dtype=torch.float64).to(device)
    outputs = []
    counts = run_by_torch(lambda: outputs.append(_output_of(name, ours, x)))
    assert {operator: counts[operator] for operator in TORCHS if counts[operator]} == left
    outputs.append(_output_of(name, stock, x))
    assert_within(*outputs)
    for y in outputs:
        (y / y.detach().std()).sin().sum().backward()
    assert_same_state(ours, stock, 1e-8)
    assert [*map(type, bnkernels.revert(ours).modules())] == [*map(type, stock.modules())]


@needs("timm")
@pytest.mark.parametrize(
    "tool", [SCRIPT, lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)]
)
def test_timms_backbones_are_recorded(tool):
    backbone = importlib.import_module("timm").create_model("resnet10t", features_only=True)
    (ours, stock), x = twins(backbone.double(), fuse=True), torch.randn(2, 3, 64, 64).double()
    for got, want in zip(tool(ours)(x), stock(x), strict=True):
        assert_within(got, want)
