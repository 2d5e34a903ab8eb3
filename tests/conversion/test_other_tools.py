"""Real tools treat a converted model as they do a stock one. .ci/run installs them for this."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import bnkernels
from models import assert_trains_alike, images, network, twins
from oracle import assert_within

torchvision, timm, accelerate, opacus = map(
    pytest.importorskip, ["torchvision", "timm", "accelerate", "opacus"]
)
fused_or_not = pytest.mark.parametrize("fuse", [False, True])


def _photos():
    return torch.randn(4, 3, 32, 32, dtype=torch.float64)


@fused_or_not
@pytest.mark.parametrize(
    "node", ["layer2", "layer1.0.bn2", "layer1.0.add", "layer1.1.relu_1", "bn1"]
)
def test_torchvisions_feature_extractor(fuse, node):
    from torchvision.models import feature_extraction as extraction

    models, x = twins(torchvision.models.resnet18().double(), fuse=fuse), _photos()
    assert extraction.get_graph_node_names(models[0]) == extraction.get_graph_node_names(models[1])
    ours, stock = (extraction.create_feature_extractor(model, [node]) for model in models)
    for training in (True, False):
        assert_within(ours.train(training)(x)[node], stock.train(training)(x)[node])
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@fused_or_not
@pytest.mark.parametrize("name", ["resnet18", "regnetx_002"])
def test_timms_feature_graph(fuse, name):
    models, x = twins(timm.create_model(name).double(), fuse=fuse), _photos()
    ours, stock = (timm.models.FeatureGraphNet(model, (0, 1)) for model in models)
    torch.testing.assert_close(ours(x), stock(x))


@fused_or_not
@pytest.mark.parametrize("sync", [False, True])
def test_timm_freezes_and_unfreezes_every_layer(fuse, sync):
    stock = nn.SyncBatchNorm.convert_sync_batchnorm(network()) if sync else network()
    models = twins(stock, fuse=fuse, sync=sync)
    for model in models:
        timm.utils.freeze(model, ["1", "3"])
        assert not any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
    assert_trains_alike(*(model.double() for model in models))
    for model in models:
        timm.utils.unfreeze(model)
    assert_trains_alike(*(model.double() for model in models))


@fused_or_not
def test_timms_moving_average(cpu, fuse):
    models, x = twins(fuse=fuse), images()
    averages = [timm.utils.ModelEmaV3(model, 0.5) for model in models]
    for model, average in zip(models, averages):
        model(x), average.update(model)
    assert_trains_alike(*(average.module for average in averages))


@pytest.mark.parametrize(
    "then",
    [bnkernels.revert, copy.deepcopy, lambda m: bnkernels.convert(m, fuse=True)],
    ids=["revert", "copy", "convert"],
)
@pytest.mark.parametrize("root", [lambda m: m, lambda m: m[3], lambda m: m[1]])
def test_accelerate_in_bfloat16(cpu, then, root):
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    ours, stock = map(accelerator.prepare, twins(root(network(torch.float32)), fuse=True))
    x = torch.randn(4, 3 if isinstance(ours, nn.Sequential) else 4, 5, 5)
    assert_within(ours(x), stock(x), 2e-2)
    assert_within((ours := then(ours))(x), stock(x), 2e-2)
    bare = accelerator.unwrap_model(ours, keep_fp32_wrapper=False)
    assert_within(pickle.loads(pickle.dumps(bare))(x), bare(x))
    served = len(cpu.calls)
    bare(x)
    assert (len(cpu.calls) > served) == (then is not bnkernels.revert)


def test_accelerates_hooks_on_every_module(cpu):
    ours, stock = twins(fuse=True)
    for module in ours.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    assert_trains_alike(ours, stock)
    assert_trains_alike(bnkernels.revert(ours), stock)


def _untracked():
    return nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, track_running_stats=False), nn.ReLU()
    )


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"sync": True}], ids=str)
def test_opacus_refuses_and_replaces_our_layers(options):
    ours, stock = twins(_untracked(), **options)
    loader = torch.utils.data.DataLoader(images(8, torch.float32), 4)
    with pytest.raises(ValueError, match="BatchNorm cannot support training with differential"):
        opacus.PrivacyEngine().make_private(
            module=ours,
            optimizer=torch.optim.SGD(ours.parameters()),
            data_loader=loader,
            noise_multiplier=1,
            max_grad_norm=1,
        )
    fixed = [opacus.validators.ModuleValidator.fix(model).double() for model in (ours, stock)]
    assert type(fixed[0][1]) is nn.GroupNorm
    assert_trains_alike(*fixed)


def test_opacus_does_not_replace_a_layer_that_would_lose_its_activation():
    validator = opacus.validators.ModuleValidator
    layer = bnkernels.BatchNorm2d(4, track_running_stats=False, activation="relu")
    assert not validator.is_valid(validator.fix(layer))
    assert not validator.is_valid(validator.fix(bnkernels.revert(layer)))


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"sync": True}], ids=str)
def test_nor_one_of_timms_or_a_subclass_of_ours(options):
    class Own(bnkernels.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    validator = opacus.validators.ModuleValidator
    layer = bnkernels.convert(timm.layers.BatchNormAct2d(4), **options)
    assert type(fixed := validator.fix(layer)) is type(layer) and not validator.is_valid(fixed)
    assert not validator.is_valid(own := Own(4)) and validator.FIXERS[Own](own) is own


@pytest.mark.parametrize("options", [{}, {"fuse": True, "recompute": True}], ids=str)
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4)], ids=str)
def test_opacus_gives_stocks_gradients_for_each_sample(cpu, norm, options):
    layers = nn.Conv2d(3, 4, 1), copy.deepcopy(norm), nn.SiLU(), nn.Conv2d(4, 2, 1)
    ours, stock = twins(nn.Sequential(*layers).double(), **options)
    with_activation, x, results = copy.deepcopy(ours), images(), []
    with_activation[1].activation, with_activation[2] = "silu", nn.Identity()
    for model in (stock, ours, with_activation):
        assert opacus.validators.ModuleValidator.is_valid(model)
        opacus.GradSampleModule(model)(x).sin().mean().backward()
        results.append([parameter.grad_sample for parameter in model.parameters()])
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_opacus_and_a_residual(cpu):
    layer, (x, residual) = bnkernels.GroupNorm(2, 4, activation="relu"), torch.randn(2, 3, 4, 5)
    private = opacus.GradSampleModule(layer, loss_reduction="sum")
    private(x.requires_grad_(), residual).sum().backward()
    torch.testing.assert_close(layer.weight.grad_sample.sum(0), layer.weight.grad)
    with pytest.raises(ValueError, match="pass the residual by position"):
        private(x, residual=residual).sum().backward()


@pytest.mark.parametrize("name", ["GroupNormAct", "GroupNorm1Act"])
def test_timms_group_norms_fuse_their_own_activation(cpu, name):
    layer = getattr(timm.layers.norm_act, name)(32, act_layer=nn.SiLU)
    ours, stock = twins(nn.Sequential(nn.Conv2d(3, 32, 1), layer).double(), fuse=True)
    assert_trains_alike(pickle.loads(pickle.dumps(ours)), stock)
    assert {call.activation for call in cpu.calls} == {"silu"}
    assert type(bnkernels.revert(ours)[1]) is type(stock[1])


def test_opacus_refuses_and_mends_an_instance_norm_with_running_statistics():
    validator = opacus.validators.ModuleValidator
    layer = bnkernels.InstanceNorm2d(4, affine=True, track_running_stats=True, activation="relu")
    assert not validator.is_valid(layer)
    assert validator.is_valid(fixed := validator.fix(layer)) and fixed.activation == "relu"


@pytest.mark.parametrize("first", ["opacus", "bnkernels"])
def test_opacus_refuses_whichever_was_imported_first(first, tmp_path):
    code = f"import {first}, bnkernels\n"
    code += "layer = bnkernels.BatchNorm2d(3, track_running_stats=False)\n"
    code += "from opacus.validators import ModuleValidator\n"
    code += "assert not ModuleValidator.is_valid(layer)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
