"""Compiled with `recompute=True`, a residual may be written to once it was added."""

import copy
import random

import pytest
import torch
from torch import nn

import bnkernels
from models import assert_same_state
from oracle import assert_within
from rebuilding import forwards

pytestmark = pytest.mark.slow
SHAPE = 4, 3, 8, 8
NORMS = nn.BatchNorm2d, lambda c: nn.GroupNorm(1, c), lambda c: nn.InstanceNorm2d(c, affine=True)


class Block(nn.Module):
    def __init__(self, norm, activates):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), norm(3)
        self.act = nn.ReLU() if activates else nn.Identity()

    def forward(self, x, residual):
        y = self.norm(self.conv(x))
        if residual is not None:
            y = y + residual
        return self.act(y)


class Graph(nn.Module):
    """Each block adds a buffer, an argument or an earlier output, or something made of one."""

    def __init__(self, generator):
        super().__init__()
        self.register_buffer("state", torch.randn(SHAPE))
        self.register_buffer("wide", torch.randn(2, *SHAPE))
        self.blocks = nn.ModuleList(
            Block(generator.choice(NORMS), generator.random() < 0.5) for _ in range(5)
        )
        sources = "none", "state", "view", "argument", "scaled", "last", "last", "last", "changed"
        self.sources = [generator.choice(sources) for _ in self.blocks]
        self.writes = [
            generator.choice([None, None, "state", "wide", "given"]) for _ in self.blocks
        ]
        self.last = nn.Conv2d(3, 3, 1)

    def forward(self, x, given):
        tensors, outputs = {"state": self.state, "wide": self.wide, "given": given}, []
        for block, source, written in zip(self.blocks, self.sources, self.writes):
            last = outputs[-1] if outputs else None
            if source == "changed" and outputs:
                last = last.clone().add_(self.state)
            choices = {"state": self.state, "view": self.wide[1], "argument": given}
            residual = None if source == "none" else given * 2 if source == "scaled" else last
            outputs.append(y := block(x, choices.get(source, residual)))
            x = y.sin()
            if written:
                tensors[written].copy_(y.detach())
        return self.last(y), outputs


def _step(model, buffers_of, x, given):
    given = given.clone()
    y, _ = model(x, given)
    loss = y.sin().sum()
    for tensor in (given, buffers_of.state, buffers_of.wide):
        tensor.mul_(-3)
    loss.backward()
    return y


@pytest.mark.parametrize(
    ("seed", "compiler"), [*((seed, "aot_eager") for seed in range(6)), (6, "inductor")]
)
def test_random_graphs_give_eager_stocks_gradients(cpu, seed, compiler):
    torch.compiler.reset()
    stock = Graph(random.Random(seed)).double()
    ours = bnkernels.convert(copy.deepcopy(stock), fuse=True, recompute=True)
    run = torch.compile(ours, backend=compiler, fullgraph=True)
    for _ in range(2):
        x, given = torch.randn(2, *SHAPE, dtype=torch.float64)
        assert_within(_step(run, ours, x, given), _step(stock, stock, x, given))
        assert_same_state(ours, stock)


def _with_a_changed_output(layer, x, state):
    y = layer(x)
    y += state
    return layer(x.sin(), y).sin(), None


def _with_a_kept_output(layer, x, state):
    y = layer(x, state)
    return layer(x.sin(), y).sin(), y


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("forward", [_with_a_changed_output, _with_a_kept_output])
def test_an_output_that_may_differ_in_the_backward_serves_no_other(cpu, forward, compiler):
    torch.compiler.reset()
    layer, grads = bnkernels.BatchNorm2d(3, track_running_stats=False).double(), []
    x, state = torch.randn(2, *SHAPE, dtype=torch.float64)
    run = bnkernels.recompute()(torch.compile(forward, backend=compiler, fullgraph=True))
    for each in (forward, run):
        y, returned = each(layer, x, own := state.clone())
        own.zero_(), returned is None or returned.detach().zero_()
        grads.append(torch.autograd.grad(y.sum(), [*layer.parameters()]))
    torch.testing.assert_close(*grads)


def test_only_the_first_output_after_another_residual_is_kept(cpu):
    torch.compiler.reset()
    layer = bnkernels.BatchNorm2d(3, activation="relu", track_running_stats=False)

    def forward(x, y):
        with bnkernels.recompute():
            for _ in range(4):
                x = (y := layer(x, y)).sin()
        return x.sum()

    loss = torch.compile(forward, backend="aot_eager", fullgraph=True)(*torch.randn(2, *SHAPE))
    cpu.calls.clear()
    loss.backward()
    assert forwards(cpu) == 3
