"""Layers that were built with an activation, under the tools that copy, record or compile them."""

import copy
import math
import pickle

import pytest
import torch
from torch import fx, nn

import bnkernels
from oracle import ACTIVATIONS, STOCK, assert_within
from packages import SCRIPT, by_torchscript

TOOLS = {
    "script": lambda model, _: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, _: fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "revert": lambda model, _: bnkernels.revert(model),
    "revert, bare": lambda model, _: bnkernels.revert(model[0]),
    "revert, script": lambda model, _: torch.jit.script(bnkernels.revert(model[0])),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
}


def _model(activation):
    return nn.Sequential(bnkernels.BatchNorm2d(3, activation=activation, negative_slope=-0.3))


@pytest.mark.parametrize(
    "tool",
    [by_torchscript(name, name) if name.endswith(("script", "trace")) else name for name in TOOLS],
)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_is_kept(activation, tool):
    x = 4 * torch.randn(4, 3, 5, 5)
    want = STOCK[activation](nn.BatchNorm2d(3).eval()(x), -0.3)
    assert_within(TOOLS[tool](_model(activation).eval(), x)(x), want)


def test_revert_gives_torchs_own_modules():
    reverted = bnkernels.revert(nn.Sequential(*(_model(name)[0] for name in ACTIVATIONS)))
    modules = [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(-0.3), nn.Hardswish(), nn.SiLU(), nn.GELU()]
    assert [repr(pair[1]) for pair in reverted] == [
        *map(repr, [*modules, nn.GELU("tanh"), nn.Mish()])
    ]


@pytest.mark.parametrize("activation", ["relu6", "leaky_relu", "silu"])
@pytest.mark.slow
def test_compiled_layers_run_the_kernels(cpu, activation):
    torch.compiler.reset()
    model, x = _model(activation), torch.randn(4, 3, 5, 5, requires_grad=True)
    model[0].weight.data.fill_(5)
    for slope in (0.2, -0.3):
        model[0].negative_slope, twin = slope, copy.deepcopy(model)
        twin[0].negative_slope = slope
        cpu.calls.clear()
        got = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
        assert [call.activation for call in cpu.calls] == [activation]
        want = twin(x)
        assert_within(got, want)
        assert_within(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (got, want)))
        assert_within(model[0].running_var, twin[0].running_var)


@pytest.mark.parametrize("activation", ["leaky_relu", "gelu"])
def test_a_dispatch_mode_sees_the_same_results(cpu, activation):
    model, x = _model(activation), torch.randn(4, 3, 5, 5, requires_grad=True)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        got = model(x)
        got.sin().sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(model(x).sin().sum(), x)[0])
    assert {call.activation for call in cpu.calls} == {activation}


def test_a_later_change_takes_effect(cpu):
    (layer,), x = _model("leaky_relu"), torch.randn(4, 3, 5, 5)
    z = nn.BatchNorm2d(3)(x)
    layer.negative_slope = 2
    assert_within(layer(x), STOCK["leaky_relu"](z, 2))
    assert "negative_slope=2" in repr(layer)
    layer.activation = "mish"
    assert_within(layer(x), STOCK["mish"](z, 0))


@pytest.mark.parametrize("tool", [copy.copy, SCRIPT])
def test_a_converted_layer_has_torchs_slope(cpu, tool):
    layer, x = bnkernels.convert(nn.BatchNorm2d(3)), torch.randn(4, 3, 5, 5)
    layer.activation = "leaky_relu"
    want = nn.LeakyReLU()(nn.BatchNorm2d(3)(x))
    assert_within(layer(x), want)
    assert_within(tool(layer)(x), want)


@pytest.mark.parametrize(
    ("name", "value", "exception", "message"),
    [
        ("activation", "tanh", ValueError, "'relu', 'relu6', .*'mish', but got 'tanh'"),
        ("activation", nn.SiLU(), ValueError, "'silu'.*but got SiLU"),
        ("activation", ["relu"], ValueError, "must be None or one of"),
        ("negative_slope", math.nan, ValueError, "negative_slope must be a finite number"),
        ("negative_slope", -math.inf, ValueError, "negative_slope must be a finite number"),
        ("negative_slope", "0.1", TypeError, "negative_slope must be a number"),
        ("negative_slope", None, TypeError, "negative_slope must be a number"),
    ],
)
def test_bad_options_change_nothing(watched, name, value, exception, message):
    (layer,), x = _model("leaky_relu"), torch.randn(4, 3, 5, 5)
    vars(layer)[name] = value
    for attempt in (
        lambda: layer(x),
        lambda: bnkernels.SyncBatchNorm(3, **{name: value}),
        lambda: bnkernels.batch_norm(x, None, None, training=True, **{name: value}),
    ):
        with pytest.raises(exception, match=message):
            attempt()
    assert not watched.calls and layer.num_batches_tracked == 0
