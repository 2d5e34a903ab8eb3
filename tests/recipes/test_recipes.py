"""Each recipe in examples/ trains as stock does, on our kernels. .ci/run installs the packages."""

import collections
import copy
import importlib
import itertools
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import bnkernels
from backends import FASTEST, using
from models import assert_trains_alike, twins
from packages import needs
from processes import in_processes

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGES = {
    name: name for name in ("ultralytics", "lightning", "monai", "transformers", "diffusers")
}
PACKAGES |= {"nnunet": "nnunetv2", "tabnet": "pytorch_tabnet"}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory, threads):
    """ultralytics would look for the network and fetch a font. It also sets torch's options."""
    folder = tmp_path_factory.getbasetemp()
    (folder / "Ultralytics").mkdir(exist_ok=True)
    (folder / "Ultralytics/Arial.ttf").touch()
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    settings |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # transformers would take bench/kernels.py for the package of that name.
    others = [path for path in sys.path if Path(path).name != "bench"]
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *others])
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    yield
    torch.use_deterministic_algorithms(False)


def _recipe(package):
    return importlib.import_module(f"with_{package}")


def _kinds(backend):
    """How many forwards, rebuilds included, and backwards applied each activation."""
    return collections.Counter((call.backward, call.activation) for call in backend.calls)


def _kept_by(forward):
    """Its result, and the bytes that it allocated and had not freed when it returned."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = forward()
    events = profile.profiler.kineto_results.events()
    return result, sum(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("package", [pytest.param(p, marks=needs(PACKAGES[p])) for p in PACKAGES])
def test_it_runs_as_a_script(package, tmp_path):
    command = [sys.executable, "-W", "error:bnkernels", EXAMPLES / f"with_{package}.py"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert "runs under recompute()" in " ".join(printed.stdout.split())


def _train_yolo(recipe, folder, converts, dtype):
    """Returns the memory that the last forward kept, and the trained state."""
    yolo, kept = recipe.YOLO("yolo11n.yaml"), []

    def measure(trainer):
        def forward(batch, inner=trainer.model.forward):
            if not isinstance(batch, dict):  # the loss calls it again, with the images
                return inner(batch.to(dtype))
            result, size = _kept_by(lambda: inner(batch))
            kept.append(size)
            return result

        trainer.model.to(dtype).forward = forward
        trainer.ema.enabled = dtype is torch.float32  # its average knows no other type

    for callback in [recipe.convert] * converts + [measure]:
        yolo.add_callback("on_train_start", callback)
    recipe.train(yolo, folder / ("ours" if converts else "stock"))
    return kept[-1], yolo.trainer.model.state_dict()


@needs("ultralytics")
def test_ultralytics(cpu, tmp_path):
    recipe = _recipe("ultralytics")
    got, want = (_train_yolo(recipe, tmp_path, c, torch.float64)[1] for c in (True, False))
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7)
    assert (_kinds(cpu)[True, "silu"], _kinds(cpu)[True, None]) == (2 * 77, 2 * 4)


@needs("ultralytics")
def test_ultralytics_memory_and_checkpoint(cpu, tmp_path):
    recipe = _recipe("ultralytics")
    ours, stock = (_train_yolo(recipe, tmp_path, c, torch.float32)[0] for c in (True, False))
    print(f"YOLO11n keeps {ours / stock:.3f} of stock's memory")
    assert ours <= 0.5 * stock
    with zipfile.ZipFile(next((tmp_path / "ours").rglob("last.pt"))) as saved:
        pickled = saved.read(next(name for name in saved.namelist() if name.endswith("data.pkl")))
    assert b"BatchNorm2d" in pickled and b"bnkernels" not in pickled


def _lightning_process(rank, want):
    sys.path.insert(0, str(EXAMPLES))
    os.environ["LOCAL_RANK"] = str(rank)  # so that Lightning starts no processes itself
    with using(FASTEST) as backend:
        task = _recipe("lightning").train()
    torch.testing.assert_close(task.state_dict(), want, rtol=1e-10, atol=1e-10)
    # In each of three steps: two halves in each direction, and a rebuild.
    assert _kinds(backend) == {(False, "silu"): 9, (True, "silu"): 6}


@needs("lightning")
def test_lightning():
    want = _recipe("lightning").train(converts=False, processes=1).state_dict()
    in_processes(2, _lightning_process, want)


@needs("monai")
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_monai(cpu, norm):
    recipe = _recipe("monai")
    stock = recipe.network() if norm == "group" else recipe.SegResNet(out_channels=1, norm=norm)
    ours, stock = twins(stock.double(), fuse=True, recompute=True)
    batches = recipe.loader(torch.float64)
    for model in (ours, stock):
        recipe.train(model, batches)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-9, atol=1e-9)
    assert _kinds(cpu)[True, "relu"] == 3 * 25 and not _kinds(cpu)[True, None]
    image = next(iter(recipe.loader()))["image"]
    (got, our_kept), (want, kept) = (
        _kept_by(lambda m=m: m(image)) for m in (ours.float(), stock.float())
    )
    assert type(got) is type(want) is type(image) and str(got.meta) == str(want.meta)
    print(f"SegResNet keeps {our_kept / kept:.3f} of stock's memory")
    assert our_kept <= 0.62 * kept


@needs("monai")
@pytest.mark.parametrize("residual", [False, True])
def test_monais_dynunet_with_its_instance_norms(cpu, residual):
    monai = pytest.importorskip("monai")
    stock = monai.networks.nets.DynUNet(
        3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[8, 16, 32, 64], res_block=residual
    )
    ours, stock = twins(stock.double(), fuse=True, recompute=True)

    def volumes(side=16, dtype=torch.float64):
        return monai.data.MetaTensor(torch.randn(2, 1, side, side, side, dtype=dtype))

    assert_trains_alike(ours, stock, volumes)
    x = volumes(32, torch.float32)
    (got, our_kept), (want, kept) = (
        _kept_by(lambda m=m: m(x)) for m in (ours.float(), stock.float())
    )
    rows = bnkernels.summary(ours, x).to_dict()["layers"].values()
    fused = sum(bool(row["fused"]) for row in rows)
    print(
        f"DynUNet keeps {our_kept / kept:.3f} of stock's memory, and fuses {fused} of {len(rows)}"
    )
    assert type(got) is type(want) is type(x) and {row["served_by"] for row in rows} == {
        "bnkernels"
    }
    assert residual or (fused == len(rows) == 14 and our_kept <= 0.65 * kept)


@needs("monai")
def test_monais_blocks_fuse_past_their_idle_dropout(cpu):
    nets = pytest.importorskip("monai.networks.nets")
    ours, stock = twins(
        nets.UNet(2, 3, 2, (4, 8), (2,), norm="batch", act="relu").double(), fuse=True
    )
    assert any(isinstance(module, nn.Dropout) for module in stock.modules())
    assert_trains_alike(ours, stock, lambda: torch.randn(4, 3, 8, 8, dtype=torch.float64))
    assert {call.activation for call in cpu.calls} == {"relu"}


@needs("diffusers")
@pytest.mark.parametrize("conditioning", ["default", "scale_shift"])
def test_diffusers(cpu, conditioning):
    recipe = _recipe("diffusers")
    stock = recipe.UNet2DModel.from_config(
        recipe.network().config, resnet_time_scale_shift=conditioning
    )
    ours, stock = twins(stock.double(), fuse=True, recompute=True)
    images = torch.randn(8, 1, 8, 8, dtype=torch.float64)
    losses = [[*itertools.islice(recipe.train(model, images, 2), 3)] for model in (ours, stock)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    names = [name for name, module in stock.named_modules() if isinstance(module, nn.GroupNorm)]
    activated = ("norm1", *["norm2"] * (conditioning == "default"))
    fused = sum(name.endswith(activated) for name in names)
    assert (_kinds(cpu)[True, "silu"], _kinds(cpu)[True, None]) == (
        3 * fused,
        3 * (len(names) - fused),
    )


@needs("diffusers")
@pytest.mark.parametrize("conditioning", ["default", "group"])  # its `if`, and its `else`
def test_both_norms_of_a_diffusers_block_are_fused(cpu, conditioning):
    from diffusers.models.resnet import ResnetBlock2D

    stock = ResnetBlock2D(
        in_channels=8, groups=2, temb_channels=None, time_embedding_norm=conditioning
    )
    ours, stock = twins(stock.double(), fuse=True)
    x = torch.randn(2, 8, 4, 4, dtype=torch.float64)
    torch.testing.assert_close(ours(x, None), stock(x, None))
    assert [call.activation for call in cpu.calls] == ["silu"] * 2


@needs("transformers")
def test_transformers(cpu, tmp_path):
    recipe = _recipe("transformers")
    ours, stock = twins(recipe.network().double(), fuse=True, recompute=True)
    before = copy.deepcopy(stock.classifier.weight)
    for name, model in {"ours": ours, "stock": stock}.items():
        torch.manual_seed(0)
        recipe.train(model, tmp_path / name)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-8, atol=1e-8)
    assert not torch.equal(before, stock.classifier.weight)
    assert (_kinds(cpu)[True, "relu6"], _kinds(cpu)[True, None]) == (3 * 35, 3 * 17)
    rows = bnkernels.summary(ours).to_dict()["layers"].values()
    assert sum(bool(row["fused"]) for row in rows) == 35
    loaded = type(stock).from_pretrained(next((tmp_path / "ours").iterdir()), dtype=torch.float64)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict())


@needs("nnunetv2")
def test_nnunet(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ})
    recipe, states = _recipe("nnunet"), []
    for trainer in (recipe.KernelsTrainer, recipe.nnUNetTrainer):
        torch.manual_seed(0)
        network, _ = recipe.train(trainer, tmp_path / trainer.__name__, torch.float64)
        states.append(network.state_dict())
    torch.testing.assert_close(*states, rtol=1e-9, atol=1e-9)
    assert _kinds(cpu)[True, "leaky_relu"] == 3 * 10 < _kinds(cpu)[False, "leaky_relu"]


@needs("pytorch_tabnet")
@pytest.mark.filterwarnings("ignore:No early stopping")
def test_tabnet(cpu):
    recipe = _recipe("tabnet")

    class InFloat64(recipe.Callback):
        def on_train_begin(self, _=None):
            network = self.trainer.network.double()
            network.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            encoder = network.tabnet.encoder
            encoder.group_attention_matrix = encoder.group_attention_matrix.double()
            self.trainer.compute_importance = False

    ours, stock = (recipe.train([InFloat64(), *c]).network for c in ([recipe.UseKernels()], []))
    torch.testing.assert_close([*ours.parameters()], [*stock.parameters()], rtol=1e-7, atol=1e-7)
    sizes = [layer.ghost_size for layer in ours.modules() if isinstance(layer, nn.BatchNorm1d)]
    assert sizes == [None] * 2 + [128] * 19 and _kinds(cpu)[True, None] == 4 * 20
    # The loop weights its later chunks a little more.
    variances = ([b for n, b in m.named_buffers() if n.endswith("var")] for m in (ours, stock))
    torch.testing.assert_close(*variances, rtol=0.02, atol=0)


def test_the_conformer_does_not_see_its_padding(cpu):
    module = importlib.import_module("conformer").Convolution(8).double()
    ours = bnkernels.convert(copy.deepcopy(module), fuse=True, recompute=True)
    features = torch.randn(3, 30, 8, dtype=torch.float64)
    mask, results = torch.arange(30) < torch.tensor([[20], [13], [6]]), []
    stock, other_padding = bnkernels.revert(module), features.where(mask[..., None], 9)
    for model, x, real in ((ours, features, mask), (stock, other_padding[:, :20], mask[:, :20])):
        (y := model(x, real)[real]).sin().sum().backward()
        results.append([y, model.state_dict(), [p.grad for p in model.parameters()]])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    assert _kinds(cpu)[False, "silu"] > _kinds(cpu)[True, "silu"] == 1


ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(
        ["gelu_new", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"
    ),
    **dict.fromkeys(["gelu_10", "gelu_fast", "quick_gelu", "relu2", "linear"]),
    **{"silu": "silu", "swish": "silu", "mish": "mish"},
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_transformers_activations(watched, name):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    assert_trains_alike(*twins(nn.Sequential(nn.BatchNorm2d(3), activation).double(), fuse=True))
    assert {call.activation for call in watched.calls} == {ACTIVATIONS[name]}
