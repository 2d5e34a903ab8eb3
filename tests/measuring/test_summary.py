"""`summary`, and what `convert` itself says."""

import copy
import json
import linecache
import logging
import re

import pytest
import torch
from torch import nn

import bnkernels
from bnkernels._runtime import native
from cells import with_forward
from models import images, network


def _layers(model, *inputs, **options):
    return bnkernels.summary(model, *inputs, **options).to_dict()["layers"]


def _source_named_in(reason):
    file, line = re.search(r"\(([^()]+):(\d+)\)$", reason).groups()
    return linecache.getline(file, int(line))


class FrozenElsewhere(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3, 1, 1))

    def forward(self, x):
        return x - self.running_mean


def test_what_each_layer_is(cpu):
    model = nn.Sequential(
        *(nn.BatchNorm2d(3), nn.SiLU(), bnkernels.freeze(nn.BatchNorm2d(3))),
        *(bnkernels.SyncBatchNorm(3), FrozenElsewhere(), nn.LocalResponseNorm(1)),
    )
    bnkernels.convert(model.double(), fuse=True, recompute=True).append(nn.BatchNorm2d(3).double())
    report = bnkernels.summary(model, images())
    facts = json.loads(json.dumps(report.to_dict()))
    keys = "converted", "fused", "frozen", "synchronised", "served_by"
    assert {name: [row[key] for key in keys] for name, row in facts["layers"].items()} == {
        "0": [True, "silu", False, False, "bnkernels"],
        "2": [True, None, True, False, "bnkernels"],
        "3": [True, None, False, True, "bnkernels"],
        "4": [False, None, False, False, "PyTorch"],
        "5": [False, None, False, False, "PyTorch"],
        "6": [False, None, False, False, "PyTorch"],
    }
    assert "def forward" in _source_named_in(facts["layers"]["4"]["reason"])
    assert facts["layers"]["6"]["reason"] == "convert(model) would take it"
    assert facts["recompute"] == ["the model"]
    assert "3 are converted and 1 are fused. Our kernels served 3." in " ".join(str(report).split())
    assert "<table>" in report._repr_html_()


def test_it_runs_one_forward_and_changes_nothing(cpu):
    model = bnkernels.convert(with_forward("self.look()\nx.mul_(2)\nreturn self.drop(self.bn(x))"))
    model.conv.weight.grad = grad = torch.ones_like(model.conv.weight)
    x = images()
    before = copy.deepcopy([model.state_dict(), x, torch.get_rng_state()])
    classes, names = [*map(type, model.modules())], [*vars(model.bn)]
    assert "served_by" not in _layers(model)["bn"] and not cpu.calls
    rows = _layers(model, x)
    assert (rows["bn"]["served_by"], rows["bn2"]["served_by"]) == ("bnkernels", "not called")
    torch.testing.assert_close(
        [model.state_dict(), x, torch.get_rng_state()], before, rtol=0, atol=0
    )
    assert len(cpu.calls) == 1 and not model.seen and model.conv.weight.grad is grad
    assert (classes, names) == ([*map(type, model.modules())], [*vars(model.bn)])
    assert not nn.modules.module._global_forward_hooks


def test_a_step_and_its_error(cpu, threads):
    threads(1)  # then recompute() rebuilds some outputs during the forward
    model = bnkernels.convert(network(), fuse=True)
    bnkernels.convert(model[3], recompute=True)
    rows = _layers(model, step=lambda own: own[3](x=own[:3](images())))
    assert [row["fused"] for row in rows.values()] == ["relu", "relu", "an add and relu", None]
    assert {row["served_by"] for row in rows.values()} == {"bnkernels"}
    with pytest.raises(RuntimeError, match="channels"):
        bnkernels.summary(model, images()[:, :2])
    assert not nn.modules.module._global_forward_pre_hooks


def test_who_really_served(watched):
    model = bnkernels.convert(network(), fuse=True)
    native.backends[torch.device("cpu")] = "a test says so"
    with pytest.warns(match="a test says so"):
        rows = _layers(model, images())
    assert {(r["served_by"], r["fused"], r["reason"]) for r in rows.values()} == {
        ("PyTorch", None, "a test says so")
    }
    assert _layers(model)["1"]["fused"] == "relu"


# A forward, words of the reason for `self.bn`, and words of the line that it names.
REASONS = {
    "comprehension": (
        "x = x\nreturn [F.relu(self.bn(x)) for _ in 'a'][0]",
        "comprehension",
        "for _",
    ),
    "keyword": ("x = x\nreturn F.relu(self.bn(input=x))", "does not simply call", "input=x"),
    "alias": ("f = self.bn\nreturn F.relu(f(x))", "does not simply call", "f = self.bn"),
    "second user": ("y = self.bn(x)\nreturn F.relu(y) + y", "another user", "y = self.bn"),
    "other bounds": ("return F.hardtanh(self.bn(x), -1, 1)", "hardtanh after it", "hardtanh"),
    "dropout": ("return F.relu(self.drop(self.bn(x)))", "only in eval", "self.drop"),
    "broadcast": ("r = x[:1]\nreturn F.relu(self.bn(x) + r)", "checks, failed", "+ r"),
    "condition": ("y = self.bn(x)\nif self.extra:\n y = F.relu(y)\nreturn y", "a condition", "bn"),
    "smooth": ("return F.silu(self.bn(x) + x)", "PyTorch applies its silu", "silu"),
}


@pytest.mark.parametrize("case", REASONS)
def test_each_reason_names_its_line(cpu, case):
    body, words, source = REASONS[case]
    model = with_forward(body)
    del model.ends, model.pair, model.branch  # which hold the same layer
    row = _layers(bnkernels.convert(model, fuse=True), images())["bn"]
    assert not row["fused"] and not any(call.activation for call in cpu.calls)
    assert words in row["reason"] and source in _source_named_in(row["reason"])


def test_a_layer_that_no_rewritable_method_names():
    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.named, self.unnamed = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

        def forward(self, x):
            return self.named(x).relu()

    class Derived(Base):
        def forward(self, x):
            return super().forward(self.get_submodule("unnamed")(x))

    rows = _layers(bnkernels.convert(Derived(), fuse=True))
    assert "Base.forward uses it, but is overridden" in rows["named"]["reason"]
    assert "self.named(x)" in _source_named_in(rows["named"]["reason"])
    assert "no method of Derived names it" in rows["unnamed"]["reason"]


def test_a_loops_variable_stands_for_its_own_list():
    model = with_forward("for f, g in zip(self.convs, self.norms):\n x = g(F.relu(f(x)))\nreturn x")
    model.convs, model.norms = nn.ModuleList([model.conv]), nn.ModuleList([nn.BatchNorm2d(3)])
    assert not _layers(bnkernels.convert(model, fuse=True))["norms.0"]["fused"]


def test_reasons_follow_later_changes():
    def hook(*_):
        pass

    model = bnkernels.convert(network())
    assert "fuse=True) would fuse it" in _layers(model)["3.bn1"]["reason"]
    bnkernels.convert(model, fuse=True)[3].bn1.register_forward_hook(hook)
    model[2] = nn.Tanh()
    rows = _layers(model)
    assert "def hook" in _source_named_in(rows["3.bn1"]["reason"])
    assert "the Tanh after it" in rows["1"]["reason"] and rows["3.bn2"]["fused"]
    model[3].relu = nn.Hardtanh()
    assert "the Hardtanh after it" in _layers(model)["3.bn2"]["reason"]


def test_a_model_without_any():
    assert "has none" in str(bnkernels.summary(nn.Linear(2, 2), torch.ones(2)))
    with pytest.raises(TypeError, match="Module"):
        bnkernels.summary("model")


def test_convert_warns_when_it_converts_nothing_and_names_lookalikes(caplog):
    with caplog.at_level(logging.WARNING, "bnkernels"):
        bnkernels.convert(bnkernels.convert(network()))
        assert not caplog.messages
        bnkernels.convert(nn.Sequential(FrozenElsewhere(), nn.LayerNorm(3)))
    left, nothing = caplog.messages
    assert "left 0 as it is: FrozenElsewhere looks like" in left and "converted nothing" in nothing


def test_a_converted_layer_prints_as_ours():
    class Own(nn.BatchNorm2d):
        def __repr__(self):
            return "Own()"

    model = nn.Sequential(nn.BatchNorm2d(3), Own(3), nn.LazyBatchNorm1d())
    before = repr(model)
    assert repr(bnkernels.convert(model)) == before.replace("): ", "): bnkernels.")
    assert "bnkernels.SyncBatchNorm(3" in repr(bnkernels.convert(nn.BatchNorm2d(3), sync=True))
    assert repr(bnkernels.revert(model)) == before
