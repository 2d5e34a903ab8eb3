"""Fusion follows a norm out of a module whose forward ends with it."""

import pytest
import torch
from torch import nn

import bnkernels
from cells import LIBRARY, assert_fusing_is_unseen, run_cell, with_forward
from models import assert_trains_alike, images, twins

BLOCK = "y = self.{}(x)\ny += self.shortcut(x)\nreturn self.relu(y)"


def adds(backend):
    return sum(call.relu and call.has_residual for call in backend.calls)


@pytest.mark.parametrize("name", ["pair", "branch", "foreign"])
def test_the_parents_add_and_activation_are_fused(cpu, name):
    model = with_forward(BLOCK.format(name))
    assert_fusing_is_unseen(model, images())
    assert adds(cpu) == 1
    rows = bnkernels.summary(bnkernels.convert(model, fuse=True)).to_dict()["layers"]
    assert rows["foreign" if name == "foreign" else "bn"]["fused"] == "an add and relu"


def test_what_comes_before_the_end_keeps_its_own_fusions(cpu):
    bnkernels.convert(with_forward(BLOCK.format("branch")), fuse=True)(images())
    assert [call.relu for call in cpu.calls] == [True, False, True]


@pytest.mark.parametrize("name", ["pair", "branch", "foreign"])
def test_a_hook_on_the_module_sees_what_it_saw(cpu, name):
    hook = lambda model: getattr(model, name).register_forward_hook(model.record)  # noqa: E731
    assert_fusing_is_unseen(
        with_forward(BLOCK.format(name)), images(), lambda m: (hook(m), cpu.calls.clear())
    )
    assert not adds(cpu)


def test_a_later_patch_of_its_forward_runs(cpu, monkeypatch):
    ours, stock = twins(with_forward(BLOCK.format("pair")), fuse=True)
    assert_trains_alike(ours, stock)
    original = LIBRARY["Pair"].forward
    monkeypatch.setattr(LIBRARY["Pair"], "forward", lambda self, x: original(self, x) * 2)
    assert_trains_alike(ours, stock)


def test_in_a_sequence(cpu):
    parts = LIBRARY["Pair"](nn.BatchNorm2d(3)), nn.ReLU(), LIBRARY["Branch"](nn.GroupNorm(1, 3))
    assert_trains_alike(*twins(nn.Sequential(*parts, nn.ReLU()).double(), fuse=True))
    assert all(call.relu for call in cpu.calls)


ENDS = {
    "an argument with a default": ("x, scale=2", "return self.norm(x * scale)", True),
    "an optional child by another name": (
        "x",
        "x = self.norm(x)\nafter = getattr(self, 'after', None)\n"
        "if after is not None:\n x = self.after(x)\nreturn x",
        True,
    ),
    "another value returned": ("x", "y = self.norm(x)\nreturn x", False),
    "a kept result": ("x", "self.last = y = self.norm(x)\nreturn y", False),
    "a result that a closure sees": (
        "x",
        "self.look = lambda: y\ny = self.norm(x)\nreturn y",
        False,
    ),
    "another grad mode": ("x", "with torch.no_grad():\n return self.norm(x)", False),
    "a caught error": ("x", "try:\n return self.norm(x)\nexcept ValueError:\n return x", False),
    "another self": ("x", "self = self.other\nreturn self.norm(x)", False),
    "a replaced child": ("x", "self.norm = self.other.norm\nreturn self.norm(x)", True),
}


@pytest.mark.parametrize("case", ENDS)
def test_each_way_to_end(cpu, case):
    arguments, body, fuses = ENDS[case]
    text = f"class End(Pair):\n  def forward(self, {arguments}):\n    " + body.replace(
        "\n", "\n    "
    )
    model = with_forward("return self.relu(self.pair(x))")
    model.pair = run_cell(text, **{"Pair": LIBRARY["Pair"]})["End"](nn.BatchNorm2d(3)).double()
    model.pair.other = LIBRARY["Pair"](nn.BatchNorm2d(3, eps=1.0)).double()
    assert_fusing_is_unseen(model, images())
    assert any(call.relu for call in cpu.calls) == fuses


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fused"), [("pair", 1), ("foreign", 1), ("branch", 0)])
def test_compiled(cpu, name, fused):
    torch.compiler.reset()
    ours, stock = twins(with_forward(BLOCK.format(name)), fuse=True)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_trains_alike(ours, stock, run=run, steps=1)
    assert min(adds(cpu), 1) == fused
