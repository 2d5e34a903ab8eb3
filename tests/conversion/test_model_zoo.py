"""Real architectures. These need torchvision and timm, which .ci/run installs for them."""

import copy
import functools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import bnkernels
from bnkernels._activations import DEFINITIONS
from models import assert_trains_alike, twins
from oracle import assert_within
from packages import SCRIPT
from rebuilding import assert_identical, block, forwards, not_counting_checks

torchvision, timm = pytest.importorskip("torchvision"), pytest.importorskip("timm")
IMAGES, CLIPS = (4, 3, 64, 64), (3, 3, 4, 32, 32)


def _detection_backbone():
    """Faster R-CNN's, with frozen layers, as it is built for pretrained weights."""
    body = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for name, buffer in body.named_buffers():
        buffer.uniform_(*(1, 2) if name.endswith("var") else (0.2, 0.6))
    return torchvision.models.detection.backbone_utils._resnet_fpn_extractor(body, 3)


class Joined(torch.nn.Module):
    def forward(self, levels: dict[str, torch.Tensor]):
        return torch.cat([level.flatten() for level in levels.values()])


def _make(name):
    if name == "backbone":
        return torch.nn.Sequential(_detection_backbone(), Joined()).double()
    library, model = name.split("/")
    if library == "timm":
        return timm.create_model(model, num_classes=10).double()
    return torchvision.models.get_model(model, num_classes=10).double()


def _compare(name, ours, stock):
    shape = CLIPS if "r3d" in name else IMAGES
    # A small rate: training a deep network this briefly would otherwise amplify rounding itself.
    assert_trains_alike(ours, stock, lambda: torch.randn(shape, dtype=torch.float64), lr=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "tv/resnet18",
        "tv/densenet121",
        "tv/r3d_18",
        "timm/efficientnet_b0",
    ],
)
def test_converted_models_match_stock(cpu, name):
    ours, stock = twins(_make(name))
    _compare(name, ours, stock)
    layers = sum(isinstance(m, torch.nn.modules.batchnorm._BatchNorm) for m in stock.modules())
    assert len(cpu.calls) == 4 * 2 * layers


@pytest.mark.parametrize(
    ("name", "fused", "layers"),
    [
        ("tv/resnet50", 49, 53),
        ("tv/densenet121", 121, 121),
        ("timm/resnet50", 49, 53),
        ("timm/densenet121", 121, 121),
    ],
)
def test_fused_models_match_stock(cpu, name, fused, layers):
    ours, stock = twins(_make(name), fuse=True)
    _compare(name, pickle.loads(pickle.dumps(ours)), stock)
    assert (sum(call.relu for call in cpu.calls), len(cpu.calls)) == (4 * 2 * fused, 4 * 2 * layers)


def _lone_activations(output):
    """The autograd nodes of activations whose input a batch norm gave."""
    names = tuple(name.replace("_", "") for name in (*DEFINITIONS, "hardtanh"))
    found, seen, pending = [], set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (inputs := [before for before, _ in node.next_functions])
            if node.name().lower().startswith(names) and "BatchNorm" in inputs[0].name():
                found.append(node.name())
    return found


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("tv/mobilenet_v2", {"relu6"}),
        ("tv/mobilenet_v3_large", {"relu", "hardswish"}),
        ("tv/efficientnet_b0", {"silu"}),
        ("tv/regnet_y_400mf", {"relu"}),
        ("timm/mobilenetv3_large_100", {"relu", "hardswish"}),
        ("timm/efficientnet_b0", {"silu"}),
        ("timm/regnety_002", {"relu"}),
        ("timm/cspresnet50", {"leaky_relu"}),
        ("backbone", {"relu"}),
    ],
)
def test_no_activation_runs_by_itself_on_a_batch_norms_output(cpu, name, activations):
    x = torch.randn(IMAGES, dtype=torch.float64, requires_grad=True)
    ours, stock = twins(_make(name), fuse=True)
    assert _lone_activations(bnkernels.convert(copy.deepcopy(stock))(x))
    assert not _lone_activations(copy.deepcopy(ours)(x))
    _compare(name, pickle.loads(pickle.dumps(ours)), stock)
    assert {call.activation for call in cpu.calls} == {None, *activations}


@pytest.mark.parametrize(
    "name",
    [
        "tv/resnet18",
        "tv/densenet121",
        "timm/resnet18",
        "timm/regnetx_002",
        "tv/mobilenet_v2",
        "backbone",
    ],
)
@pytest.mark.parametrize(
    "tool",
    [SCRIPT, torch.fx.symbolic_trace, lambda m: bnkernels.revert(copy.deepcopy(m))],
)
def test_fused_models_script_trace_and_revert(name, tool):
    ours, stock = twins(_make(name).eval(), fuse=True)
    x = torch.randn(IMAGES, dtype=torch.float64)
    if (name, tool) == (
        "backbone",
        torch.fx.symbolic_trace,
    ):  # which stock's pyramid does not allow
        ours, stock = (torch.nn.Sequential(model[0].body, Joined()) for model in (ours, stock))
    assert_within(tool(ours)(x), stock(x))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "name",
    ["tv/mobilenet_v2", "tv/efficientnet_b0", "tv/densenet121", "tv/resnet50", "timm/regnety_002"],
)
def test_recompute_changes_no_bit(cpu, name, memory_format):
    model = bnkernels.convert(_make(name).float().to(memory_format=memory_format), fuse=True)
    models, x, counts = (model, copy.deepcopy(model)), torch.randn(IMAGES), []
    for recomputes, model in enumerate(models):
        cpu.calls.clear()
        torch.manual_seed(0)
        with not_counting_checks(cpu), block(recomputes):
            loss = model(x.contiguous(memory_format=memory_format)).sin().sum()
        loss.backward()
        counts.append(forwards(cpu))
    assert_identical(*models)
    in_chains = 16 if name == "tv/resnet50" else 0  # outputs, which may be rebuilt twice
    assert 1.4 * counts[0] < counts[1] <= 2 * counts[0] + in_chains


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_resnet_ends_with_the_buffers_of_a_plain_run(cpu, reentrant):
    ours, stock = twins(_make("tv/resnet18"), fuse=True)
    for stage in (ours.layer1, ours.layer2, ours.layer3, ours.layer4):
        stage.forward = functools.partial(checkpoint, stage.forward, use_reentrant=reentrant)
    _compare("resnet18", ours, stock)
    assert ours.layer4[1].bn2.num_batches_tracked == 3 and forwards(cpu) > 4 * 30
