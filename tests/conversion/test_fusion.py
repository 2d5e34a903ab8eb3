"""convert(fuse=True)."""

import copy
import logging
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import bnkernels
import fusion_cases
from fusion_cases import CASES
from models import assert_trains_alike, images, network, twins
from oracle import assert_within
from packages import needs_torchscript


def _fused_calls(backend, model):
    backend.calls.clear()
    copy.deepcopy(model)(images())
    return sum(call.relu for call in backend.calls)


@pytest.mark.parametrize("name", CASES)
def test_fuses_what_it_should_and_computes_the_same(cpu, name):
    cls, count = CASES[name]
    ours, stock = twins(cls().double(), fuse=True)
    assert _fused_calls(cpu, ours) == count
    assert_trains_alike(ours, stock)


def test_a_residual_block_fuses_its_add(cpu):
    ours, _ = twins(fuse=True)
    ours(images())
    # The stem, the block's first layer, the shortcut, and then the layer that waited for it.
    assert [(c.relu, c.has_residual) for c in cpu.calls] == [(1, 0), (1, 0), (0, 0), (1, 1)]


def test_helper_methods_are_fused_too(cpu):
    ours, stock = twins(fusion_cases.Inherits().double(), fuse=True)
    assert _fused_calls(cpu, ours) == 1
    assert_trains_alike(ours, stock)


def test_a_batch_norm_does_not_wait_for_code_that_changes_its_input(cpu):
    stock = fusion_cases.SpoilsItsInput().double()
    spoil, stock.spoil = stock.spoil, nn.Identity()
    ours, _ = twins(stock, fuse=True)
    assert _fused_calls(cpu, ours) == 1
    ours.spoil = stock.spoil = spoil
    x = images()
    with torch.no_grad():
        assert_within(ours(x.clone()), stock(x.clone()))


def test_later_changes_to_class_attributes_globals_and_arguments_are_seen(cpu, monkeypatch):
    cls, _ = CASES["python_that_tracing_would_bake_in"]
    ours, stock = twins(cls().double(), fuse=True)
    monkeypatch.setattr(cls, "gain", 3.0)
    monkeypatch.setattr(fusion_cases, "SCALE", [5.0])
    assert_trains_alike(ours, stock)
    x = images()
    assert_within(ours(x, shift=x.sin()), stock(x, shift=x.sin()))


CHANGES = {
    "hook on the batch norm": lambda m: m[3].bn2.register_forward_hook(lambda _, i, o: o * 2),
    "hook on the ReLU": lambda m: m[3].relu.register_forward_pre_hook(lambda _, i: i[0] - 1),
    "hook in a Sequential": lambda m: m[2].register_forward_hook(lambda _, i, o: o + 1),
    "hook on the shortcut": lambda m: m[3].down[0].register_forward_hook(lambda _, i, o: -o),
    "other activation": lambda m: setattr(m[3], "relu", nn.Tanh()),
    "layer inserted": lambda m: m.insert(2, nn.Softsign()),
    "layer replaced": lambda m: setattr(m[3], "bn1", nn.Identity()),
    "frozen statistics": lambda m: setattr(m[3].bn1, "track_running_stats", False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_made_after_fusing(cpu, change):
    ours, stock = twins(fuse=True)
    ours(x := images()), stock(x)
    CHANGES[change](ours), CHANGES[change](stock)
    assert_trains_alike(ours, stock)


def test_a_global_hook_sees_every_module(cpu):
    seen = []
    with nn.modules.module.register_module_forward_hook(
        lambda m, *_: seen.append(type(m).__name__)
    ):
        for model in twins(fuse=True):
            model(images())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] and seen.count("ReLU") == 6


def _replica(model):
    """As DataParallel makes them."""
    replica = model._replicate_for_data_parallel()
    replica._parameters = dict(model._parameters)
    replica._modules = {name: child and _replica(child) for name, child in model._modules.items()}
    return replica


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _replica]
)
def test_copies_stay_fused(cpu, duplicate):
    ours, stock = twins(fuse=True)
    other = duplicate(ours)
    assert _fused_calls(cpu, other) == 3
    assert_trains_alike(other, stock)


def test_torchs_own_converters_keep_the_relu():
    ours, stock = twins(fuse=True)
    x = images()
    assert_within(
        nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(ours))(x), copy.deepcopy(stock)(x)
    )
    block = ours.eval()[3]
    ours[0], ours[1] = fuse_conv_bn_eval(ours[0], ours[1]), nn.Identity()
    block.conv2, block.bn2 = fuse_conv_bn_eval(block.conv2, block.bn2), nn.Identity()
    assert_within(ours(x), stock.eval()(x))


def test_reports_each_layer_and_carries_on_past_a_module_without_source(cpu, caplog):
    namespace = {}
    exec("def forward(self, x): return self.relu(self.bn(x))", namespace)
    hidden = type("Hidden", (fusion_cases.Parts,), {"forward": namespace["forward"]})()
    with caplog.at_level(logging.INFO, "bnkernels"):
        ours, stock = twins(nn.Sequential(hidden.double(), network()), fuse=True)
    assert "left 0.bn unfused: the source of forward is not available (<string>:1)" in caplog.text
    assert "fused 1.3.bn2 with an add and relu" in caplog.messages
    assert "left 1.3.down.1 unfused: it runs while another batch norm waits" in caplog.text
    assert caplog.messages[-1] == "fused 3 of 9 layers" and _fused_calls(cpu, ours) == 3
    assert_trains_alike(ours, stock)


def test_a_file_edited_since_its_import_is_not_trusted(cpu, tmp_path, monkeypatch):
    source = "import fusion_cases\nclass Edited(fusion_cases.Parts):\n"
    source += " def forward(self, x):\n  return self.relu(self.bn(x)) * 2\n"
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    stock = __import__("edited").Edited().double()
    (tmp_path / "edited.py").write_text(source.replace("* 2", "* 3"))
    ours = bnkernels.convert(copy.deepcopy(stock), fuse=True)
    assert _fused_calls(cpu, ours) == 0
    assert_trains_alike(ours, stock)


def _chain(*groups):
    return nn.Sequential(*(nn.Sequential(*g) if isinstance(g, list) else g for g in groups))


def _pair():
    return [nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)]


SEQUENCES = {
    "adjacent": lambda: _chain(_pair(), [nn.ReLU(True), *_pair()], [nn.ReLU(), nn.Conv2d(3, 3, 1)]),
    "nested": lambda: _chain([_chain(_pair())], nn.ReLU(), *_pair(), [_chain([nn.ReLU()])]),
    "idle dropouts": lambda: _chain(
        *(*_pair(), nn.Dropout(0.0), nn.ReLU()), [*_pair(), nn.Dropout2d(0.0)], [], nn.ReLU()
    ),
}


@needs_torchscript
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences_script_and_trace(name):
    (ours, stock), x = twins(SEQUENCES[name]().double().eval(), fuse=True), images()
    for made in (torch.jit.script(ours), torch.jit.trace(ours, images())):
        assert_within(made(x), stock(x))


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(cpu, name):
    ours, stock = twins(SEQUENCES[name]().double(), fuse=True)
    assert _fused_calls(cpu, ours) == 2
    assert_trains_alike(ours, stock)
    assert_within(torch.fx.symbolic_trace(ours.eval())(x := images()), stock.eval()(x))
    torch.compiler.reset()
    cpu.calls.clear()
    compiled = torch.compile(ours.train(), fullgraph=True, backend="eager")
    assert_within(compiled(x), stock.train()(x))
    assert sum(call.relu for call in cpu.calls) == 2


def test_a_hook_on_an_inner_sequence_sees_its_own_result(cpu):
    ours, stock = twins(SEQUENCES["adjacent"]().double(), fuse=True)
    for model in (ours, stock):
        model[0].register_forward_hook(lambda _, __, output: output - 1)
    assert _fused_calls(cpu, ours) == 1
    assert_trains_alike(ours, stock)


def test_a_dropout_is_passed_only_while_it_does_nothing(cpu):
    ours, stock = twins(_chain(*_pair(), nn.Dropout(0.5), nn.ReLU()).double(), fuse=True)
    assert [_fused_calls(cpu, ours.train(mode)) for mode in (True, False)] == [0, 1]
    assert_trains_alike(ours, stock)
    ours[2] = nn.Dropout1d(0.0)
    with pytest.raises(RuntimeError, match="dropout1d"):
        ours(images())


@pytest.mark.parametrize("name", ["both_optional", "one_of_two_activations", "adjacent_sequences"])
def test_optional_parts_and_sequences_compile_to_one_graph(cpu, name):
    cls, count = CASES[name]
    ours, stock = twins(cls().double(), fuse=True)
    torch.compiler.reset()
    assert_within(torch.compile(ours, fullgraph=True, backend="eager")(x := images()), stock(x))
    assert sum(call.relu for call in cpu.calls) == count


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_sequence_holds_no_earlier_result(cpu, norm):
    earlier = []

    class Looks(nn.Module):
        def forward(self, x):
            assert not any(memory() for memory in earlier)
            earlier.append(weakref.ref((y := x * 2).untyped_storage()))
            return y

    def level():
        return Looks(), norm(3), nn.ReLU()

    model = bnkernels.convert(nn.Sequential(*level(), nn.Sequential(*level()), *level()), fuse=True)
    with torch.no_grad():
        model(torch.randn(2, 3, 4, 4))
    assert len(earlier) == sum(call.relu for call in cpu.calls) == 3
