"""Norms whose classes have a `forward` of their own are taken if its source shows what it is."""

import copy
import linecache
import pickle
import random
import sys
import types

import pytest
import torch
from torch import nn

import bnkernels
from cells import run_cell
from models import assert_trains_alike, images, twins
from oracle import assert_within
from packages import SCRIPT

GROUP_NORM = "F.group_norm({}, self.num_groups, self.weight, self.bias, self.eps)"
GROUP_CLASS = """
class Norm(nn.GroupNorm):
    def __init__(self):
        super().__init__(2, 4)
        self.activation, self.seen = nn.ReLU(), []
"""
FROZEN_CLASS = """
class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.seen = 0.5, []
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)
"""
FROZEN = [
    *(f"{name} = self.{name}.reshape(1, -1, 1, 1)" for name in ("weight", "bias", "running_var")),
    "mean = self.running_mean.reshape(1, -1, 1, 1)",
    "epsilon = 0.25",
    "scale = weight * (running_var + epsilon).rsqrt()",
    "bias = bias - mean * scale",
    "return x * scale + bias",
]
FAMILIES = {
    "plain": (GROUP_CLASS, [f"return {GROUP_NORM.format('x')}"]),
    "with an activation": (
        GROUP_CLASS,
        [f"x = nn.functional.{GROUP_NORM[2:].format('x')}", "x = self.activation(x)", "return x"],
    ),
    "with casts": (GROUP_CLASS, ["return super().forward(x.float()).type(x.dtype)"]),
    "frozen": (FROZEN_CLASS, FROZEN),
    "frozen, with its eps": (FROZEN_CLASS, [line.replace("0.25", "self.eps") for line in FROZEN]),
}


def norm_class(start, lines):
    body = "".join(f"        {line}\n" for line in lines)
    return run_cell(f"{start}\n    def forward(self, x):\n{body}")["Norm"]


def network(cls):
    return nn.Sequential(nn.Conv2d(3, 4, 1), cls(), nn.ReLU())


def floats():
    return images(dtype=torch.float32)


@pytest.fixture(params=FAMILIES)
def cls(request, monkeypatch):
    """Its module is one that pickle can find."""
    made = norm_class(*FAMILIES[request.param])
    monkeypatch.setitem(sys.modules, "cell", module := types.ModuleType("cell"))
    module.Norm = made
    return made


def test_it_is_converted_fused_stored_and_reverted(cpu, cls):
    ours, stock = twins(network(cls), fuse=True)
    assert isinstance(
        getattr(ours[1], "activation", None), type(getattr(stock[1], "activation", None))
    )
    assert_trains_alike(ours := pickle.loads(pickle.dumps(ours)), stock, floats, bound=1e-4)
    assert all(call.relu for call in cpu.calls)
    assert bnkernels.summary(ours).to_dict()["layers"]["1"]["fused"] == "relu"
    assert type(bnkernels.revert(ours)[1]) is cls and vars(ours[1]).keys() == vars(stock[1]).keys()


@pytest.mark.parametrize(
    "tool", [torch.fx.symbolic_trace, lambda m: torch.export.export(m, (floats(),)).module()]
)
def test_a_recorded_graph(cls, tool):
    ours, stock = twins(network(cls), fuse=True)
    assert_within(tool(ours)(x := floats()), stock(x))


@pytest.mark.parametrize("tool", [SCRIPT])
@pytest.mark.parametrize("family", ["plain", "with an activation", "frozen"])
def test_scripted(tool, family):
    ours, stock = twins(network(norm_class(*FAMILIES[family])), fuse=True)
    assert_within(tool(ours)(x := floats()), stock(x))


@pytest.mark.slow
def test_compiled(cls):
    torch.compiler.reset()
    ours, stock = twins(network(cls), fuse=True)
    run = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_trains_alike(ours, stock, floats, run, bound=1e-4)


@pytest.mark.parametrize("of_base", [False, True])
def test_a_later_patch_runs(cpu, cls, monkeypatch, of_base):
    ours, stock = twins(network(cls), fuse=True)
    assert_trains_alike(ours, stock, floats, bound=1e-4)
    original = (owner := nn.GroupNorm if of_base else cls).forward
    monkeypatch.setattr(owner, "forward", lambda self, x: original(self, x) * 2)
    assert_trains_alike(ours, stock, floats, bound=1e-4)


def test_a_pickle_that_is_opened_without_the_source_gives_the_original_layer(watched, cls):
    ours, stock = twins(network(cls), fuse=True)
    stored = pickle.dumps(ours)
    cls.forward = types.FunctionType(
        cls.forward.__code__.replace(co_filename="<gone>", co_firstlineno=99),
        cls.forward.__globals__,
        closure=cls.forward.__closure__,
    )
    assert not linecache.getlines("<gone>")
    assert_within(pickle.loads(stored)(x := floats()), stock(x))
    assert not watched.calls


def test_casts_are_not_needed(cpu):
    ours, stock = twins(norm_class(*FAMILIES["with casts"])())
    x = torch.randn(2, 4, 5, 5).bfloat16()
    assert_within(got := ours(x), stock(x))
    assert got.dtype is torch.bfloat16


EXTRAS = [
    "self.seen.append(1)",
    "x = x * 2",
    "_ = self.seen.append(1)",
    "x = x.flip(1)",
    "assert x.ndim",
]
EXTRAS += ["if self.training: x = x + 1", "self.seen += [1]"]
SWAPS = [("self.eps", "1.0"), ("self.bias", "self.weight"), (" + ", " - "), ("rsqrt", "sqrt")]
SWAPS += [("float()", "half().float()"), ("x.dtype", "torch.float64"), ("self.num_groups", "1")]
SWAPS += [("return ", "return 1 + "), ("(1, -1, 1, 1)", "(-1, 1, 1, 1)")]


def test_random_classes_that_do_anything_more_are_left_with_a_reason(watched):
    left = 0
    for seed in range(120):
        rng = random.Random(seed)
        start, original = FAMILIES[rng.choice([*FAMILIES])]
        lines, place = [*original], rng.randrange(len(original))
        if rng.random() < 0.5:
            lines.insert(place, rng.choice(EXTRAS))
        else:
            lines[place] = lines[place].replace(*rng.choice(SWAPS))
        stock = network(norm_class(start, lines))
        ours, x = bnkernels.convert(copy.deepcopy(stock), fuse=True), floats()
        row = bnkernels.summary(ours).to_dict()["layers"]["1"]
        # Another literal for the frozen layer's eps is still a frozen layer.
        is_same = lines == original or "epsilon = 1.0" in lines
        assert row["converted"] == is_same and (is_same or "Norm" in row["reason"]), lines
        assert_within(ours(x), stock(x))
        assert ours[1].seen == stock[1].seen
        left += not is_same
    assert left > 60 and watched.calls


def test_a_name_is_no_proof():
    other = types.SimpleNamespace(group_norm=lambda x, *_: x)
    text = f"{GROUP_CLASS}\n    def forward(self, x):\n        return {GROUP_NORM.format('x')}"
    cls = run_cell(text, F=other)["Norm"]
    assert type(bnkernels.convert(cls())) is cls
