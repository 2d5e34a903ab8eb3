"""Frozen layers of torchvision and timm, and the activations of timm. .ci/run installs both."""

import pickle

import pytest
import torch
from torch import nn

import bnkernels
from models import assert_trains_alike, images, network, twins
from oracle import BOUNDS, assert_within
from packages import SCRIPT, by_torchscript

torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
FROZEN = {
    "torchvision": lambda: nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3), nn.ReLU6()),
    "timm": lambda: timm.layers.norm_act.FrozenBatchNormAct2d(3, act_layer=nn.ReLU6),
}


def _twins(name, **options):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), FROZEN[name]()).double()
    for buffer in model.buffers():
        buffer.uniform_(0.5, 3)
    return twins(model, **options)


def _inputs():
    return 3 * torch.randn(4, 3, 6, 6, dtype=torch.float64)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", FROZEN)
def test_they_run_the_kernels_and_keep_their_keys(cpu, name, fuse):
    ours, stock = _twins(name, fuse=fuse)
    ours.load_state_dict(stock.state_dict())
    assert_trains_alike(pickle.loads(pickle.dumps(bnkernels.freeze(ours))), stock, _inputs)
    assert {call.activation for call in cpu.calls} == {"relu6" if fuse else None}
    assert not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in ours.modules())
    assert [*map(type, bnkernels.revert(ours).modules())] == [*map(type, stock.modules())]


@pytest.mark.parametrize("name", FROZEN)
@pytest.mark.parametrize(
    "tool",
    [
        SCRIPT,
        torch.fx.symbolic_trace,
        by_torchscript(lambda model: torch.jit.trace(model, _inputs()), "trace"),
        lambda model: torch.export.export(model, (_inputs(),)).module(),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
)
def test_they_are_recorded(name, tool):
    (ours, stock), x = _twins(name, fuse=True), _inputs()
    assert_within(tool(ours)(x), stock(x))


@pytest.mark.parametrize("own", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.bfloat16])
def test_types_are_promoted_as_in_stock(cpu, own, given):
    (ours, stock), x = _twins("torchvision", fuse=True), _inputs().to(given)
    got, want = ours[1].to(own)(x), stock[1].to(own)(x)
    assert got.dtype == want.dtype
    assert_within(got, stock[1].double()(x.double()))


def test_under_autocast_a_float32_residual_is_fused(cpu):
    ours, stock = twins(network(torch.float32, torchvision.ops.FrozenBatchNorm2d), fuse=True)
    x = images(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got, want = ours(x), stock(x)
    assert got.dtype is want.dtype is torch.float32
    assert_within(got, want, BOUNDS[torch.bfloat16])
    assert cpu.calls[-1].relu and cpu.calls[-1].has_residual


def test_an_input_that_only_broadcasts_goes_to_pytorch(watched):
    (ours, stock), x = _twins("timm", fuse=True), _inputs()
    with pytest.warns(UserWarning, match="a frozen layer's tensors broadcast"):
        for odd in (x[0], x[:, :1], x.long()):
            assert torch.equal(ours[1](odd), stock[1](odd))
    assert not watched.calls


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("activations.Swish", "silu"),
        ("activations.Mish", "mish"),
        ("activations.HardSwish", "hardswish"),
        ("activations.GELU", "gelu"),
        ("activations.GELUTanh", "gelu_tanh"),
        ("activations_me.SwishMe", "silu"),
        ("activations_me.MishMe", "mish"),
        ("activations_me.HardSwishMe", "hardswish"),
        ("activations.HardMish", None),
    ],
)
def test_timms_own_activations(cpu, path, name):
    module, cls = path.split(".")
    layer = timm.layers.BatchNormAct2d(3, act_layer=getattr(getattr(timm.layers, module), cls))
    layer.weight.data.fill_(3)
    assert_trains_alike(*twins(layer.double(), fuse=True), _inputs)
    assert {call.activation for call in cpu.calls} == {name}


@pytest.mark.parametrize("activation", [nn.SiLU, nn.ReLU, nn.Identity])
@pytest.mark.parametrize("name", FROZEN)
def test_the_input_and_the_buffers_may_change_before_the_backward(cpu, name, activation):
    branch = nn.Sequential(torchvision.ops.FrozenBatchNorm2d(3), activation())
    if name == "timm":
        branch = timm.layers.norm_act.FrozenBatchNormAct2d(3, act_layer=activation, inplace=False)
    leaf, grads = _inputs().requires_grad_(), []
    for model in twins(branch.double(), fuse=True):
        x = leaf * 1
        x += model(x)
        for buffer in model.buffers():
            buffer.add_(1)
        grads += torch.autograd.grad(x.sin().sum(), leaf)
    assert_within(*grads)


@pytest.mark.parametrize("cls", ["BatchNormAct2d", "FrozenBatchNormAct2d", "FrozenBatchNorm2d"])
def test_a_patch_to_their_class_runs(monkeypatch, cls):
    cls = getattr(timm.layers.norm_act, cls)
    (ours, stock), x = twins(nn.Sequential(cls(3), nn.ReLU()), fuse=True), _inputs()
    monkeypatch.setattr(cls, "forward", lambda _, x: x.cos())
    assert torch.equal(ours(x), stock(x))


def test_timms_layer_stays_synchronised_through_revert(cpu):
    ours, stock = twins(timm.layers.BatchNormAct2d(3).double(), sync=True, fuse=True)
    assert type(bnkernels.revert(ours)) is timm.layers.SyncBatchNormAct
    assert b"bnkernels" not in pickle.dumps(ours)
    assert_trains_alike(ours, stock, _inputs)
    assert_trains_alike(bnkernels.convert(ours, sync=True, fuse=True), stock, _inputs)
    assert all(call.relu for call in cpu.calls)
