"""A small residual network, and the comparison of a converted model with its stock twin."""

import collections
import copy
import functools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import bnkernels
from oracle import assert_within
from packages import by_torchscript


class Block(nn.Module):
    def __init__(self, before, after, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            norm(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 1, bias=False), norm(after)
        self.relu = nn.ReLU(inplace=True)
        self.down = (
            nn.Sequential(nn.Conv2d(before, after, 1, bias=False), norm(after))
            if before != after
            else None
        )

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        if self.down is not None:
            x = self.down(x)
        out += x
        return self.relu(out)


def network(dtype=torch.float64, norm=nn.BatchNorm2d):
    """Of its 4 batch norms, 3 can be fused."""
    stem = nn.Conv2d(3, 4, 1, bias=False), norm(4), nn.ReLU(inplace=True)
    model = nn.Sequential(*stem, Block(4, 6, norm)).to(dtype)
    for module in model.modules():
        if getattr(module, "affine", False):
            nn.init.normal_(module.weight), nn.init.normal_(module.bias)
    return model


def images(batch=4, dtype=torch.float64):
    return torch.randn(batch, 3, 5, 5, dtype=dtype) + 0.5


def twins(stock=None, **options):
    stock = network() if stock is None else stock
    return bnkernels.convert(copy.deepcopy(stock), **options), stock


def parameter_groups(model):
    """No decay for batch norm, chosen by type, and a scaled rate, chosen by name."""
    undecayed = {
        p for m in model.modules() if isinstance(m, nn.BatchNorm2d) for p in m.parameters()
    }
    return [
        {
            "params": [p],
            "weight_decay": 0 if p in undecayed else 0.1,
            "lr": 0.2 if ".bn" in name else 0.05,
        }
        for name, p in model.named_parameters()
    ]


def assert_same_state(ours, stock, bound=None):
    """Gradients are judged together, since some are zero but for rounding."""
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(
        ours.state_dict(), stock.state_dict(), rtol=bound or 1e-9, atol=bound or 1e-9
    )
    grads = [[p.grad for p in model.parameters()] for model in (ours, stock)]
    assert [g is None for g in grads[0]] == [g is None for g in grads[1]]
    if any(g is not None for g in grads[0]):
        assert_within(
            *(torch.cat([g.flatten() for g in each if g is not None]) for each in grads), bound
        )


def assert_trains_alike(ours, stock, inputs=images, run=None, bound=None, steps=3, lr=0.01):
    """Some optimizer steps, then eval. `run` stands in for our model, such as a compiled one."""
    run = ours if run is None else run
    optimizers = [
        torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9) for model in (ours, stock)
    ]
    for step in range(steps + 1):
        x, outputs = inputs(), []
        for model, optimizer in zip((run, stock), optimizers):
            torch.manual_seed(step)
            optimizer.zero_grad()
            outputs.append(model.train(step < steps)(x.clone()))
            outputs[-1].sin().mean().backward()
            optimizer.step()
        assert_within(*outputs, bound)
        assert_same_state(ours, stock, bound)
    run.train(), stock.train()


def _by_a_loop(size, norm, x):
    """The running statistics move once, by the average of what each segment would have done."""
    forward = type(norm).forward
    if not norm.training:
        return forward(norm, x)
    own, outputs, moved = norm._buffers, [], []
    for segment in x.tensor_split([*range(size, len(x) - size + 1, size)]):
        moved.append(copy.deepcopy(own))
        norm._buffers = moved[-1]
        outputs.append(forward(norm, segment))
    norm._buffers = own
    for name, buffer in norm.named_buffers():
        buffer.copy_(sum(len(y) * each[name] for y, each in zip(outputs, moved)) / len(x))
    return torch.cat(outputs)


def in_ghosts(model, size):
    """Makes each of its stock batch norms a loop over ghost batches."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.forward = functools.partial(_by_a_loop, size, module)
    return model


def each_recorder(exported):
    """Gives a test each `tool` that records a graph. `exported` takes `strict` too."""
    loose, strict = (functools.partial(exported, strict=flag) for flag in (False, True))
    exports = (
        pytest.param(loose, id="export"),
        pytest.param(strict, id="strict", marks=pytest.mark.slow),
    )
    trace = by_torchscript(lambda model, x: torch.jit.trace(model, x), "trace")
    return pytest.mark.parametrize("tool", [trace, *exports])


# For each format: how a model is saved in it, and the source of a call that loads it.
FORMATS = {
    "export": (
        lambda model, x, path: torch.export.save(torch.export.export(model, (x,)), path),
        "torch.export.load({!r}).module()",
    ),
    "fx": (
        lambda model, _, path: torch.save(torch.fx.symbolic_trace(model), path),
        "torch.load({!r}, weights_only=False)",
    ),
    "script": (lambda model, _, path: torch.jit.script(model).save(path), "torch.jit.load({!r})"),
    "trace": (lambda model, x, path: torch.jit.trace(model, x).save(path), "torch.jit.load({!r})"),
}


def assert_loads_without_bnkernels(model, x, formats, folder):
    torch.save((x, model(x)), folder / "data.pt")
    lines = ["import sys, torch", "sys.modules['bnkernels'] = None  # importing it now fails"]
    lines.append("x, want = torch.load('data.pt')")
    for name in formats:
        save, load = FORMATS[name]
        save(model, x, folder / f"{name}.pt2")
        lines.append(f"torch.testing.assert_close({load.format(f'{name}.pt2')}(x), want)")
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=folder, check=True)


def run_by_torch(step):
    """Counts the operators that torch runs in a step. "bias" counts the convolutions with one, and
    "whole add" the adds of 4-D tensors."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as run:
        step()
    # The mock card runs each operator a second time, within the first, for its values.
    events = (e for e in run.events() if e.name != getattr(e.cpu_parent, "name", None))
    names = [event.name.removeprefix("aten::").rstrip("_") for event in events]
    biased = (e for e in run.events() if e.name == "aten::convolution" and e.input_shapes[2])
    adds = (e for e in run.events() if e.name == "aten::add" and len(e.input_shapes[0]) == 4)
    return collections.Counter(names + ["bias" for _ in biased] + ["whole add" for _ in adds])
