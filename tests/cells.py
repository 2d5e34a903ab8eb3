"""Defines modules from text, as a notebook does, so that pytest does not rewrite their code."""

import ast
import contextlib
import copy
import itertools
import linecache
import textwrap

import torch
import torch.nn.functional as F
from torch import nn

import bnkernels

_numbers = itertools.count()


def run_cell(text, **names):
    """Returns the names that it defines. Each statement is compiled by itself."""
    text, file = textwrap.dedent(text), f"<cell-{next(_numbers)}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names = {"__name__": "cell", "torch": torch, "nn": nn, "F": F, **names}
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), file, "exec"), names)
    return names


# Modules that end with a norm, and other people's norms.
LIBRARY = run_cell(
    """
    class Pair(nn.Module):
        def __init__(self, norm, after=None):
            super().__init__()
            self.conv, self.norm, self.after = nn.Conv2d(3, 3, 1), norm, after

        def forward(self, x):
            y = self.norm(self.conv(x))
            if self.after is not None:
                y = self.after(y)
            return y

    class Branch(Pair):
        def __init__(self, norm):
            super().__init__(norm)
            self.first, self.skips, self.calls = nn.BatchNorm2d(3), False, 0

        def forward(self, x):
            self.calls += 1
            if self.skips:
                return x * self.calls
            x = F.relu(self.first(x)) * self.calls
            return self.norm(self.conv(x))

    class GroupThen(nn.GroupNorm):
        def __init__(self, activation):
            super().__init__(1, 3)
            self.activation = activation

        def forward(self, h):
            h = nn.functional.group_norm(h, self.num_groups, self.weight, self.bias, self.eps)
            return self.activation(h)
""",
    __name__=__name__,  # torch.compile imports the module of a function that it traces
)


class Parts(nn.Module):
    """Much that a forward could use to notice a delay. Whatever looks, writes to `seen`."""

    def __init__(self):
        super().__init__()
        self.bn, self.bn2 = nn.BatchNorm2d(3), nn.BatchNorm2d(3, momentum=None)
        self.conv, self.wrong = nn.Conv2d(3, 3, 1), nn.Conv2d(5, 3, 1)
        self.down = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.relu, self.relu_, self.same = nn.ReLU(), nn.ReLU(inplace=True), nn.Identity()
        self.idle, self.drop = nn.Dropout(0.0), nn.Dropout2d(0.5)
        self.ends = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sequential(self.bn))
        self.starts = nn.Sequential(nn.Sequential(nn.Dropout(0), nn.ReLU()), nn.Conv2d(3, 3, 1))
        self.acts = nn.ModuleList([nn.ReLU()])
        self.merge, self.act, self.extra, self.flag, self.scale = torch.add, F.relu, None, True, 0.5
        self.pair, self.branch = (LIBRARY[name](self.bn) for name in ("Pair", "Branch"))
        self.shortcut = LIBRARY["Pair"](nn.BatchNorm2d(3), nn.Identity())
        self.group, self.foreign = nn.GroupNorm(1, 3), LIBRARY["GroupThen"](nn.Identity())
        self.up = nn.Sequential(nn.ConvTranspose2d(3, 3, 1), nn.Identity())
        self.table, self.seen = {"half": 0.5}, []
        for norm in (self.bn, self.bn2):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

    def look(self, *_):
        self.seen.append(int(self.bn.num_batches_tracked))

    def record(self, _, inputs, output):
        """A hook that sees values."""
        self.seen.append(round(output.detach().square().sum().item(), 5))

    def spoil(self):
        self.conv.bias.data += 1

    @property
    def centre(self):
        self.look()
        return self.bn.running_mean.view(1, 3, 1, 1).clone()


def with_forward(body):
    text = "class Net(Parts):\n    def forward(self, x):\n"
    text += textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8) + "\n"
    return run_cell(text, Parts=Parts, suppress=contextlib.suppress)["Net"]().double()


def _outcome(model, x):
    x, results = x.clone().requires_grad_(), {}
    torch.manual_seed(0)  # for the dropout
    try:
        y = model(x * 1)
        if y.requires_grad:
            y.sin().sum().backward()
        results["output"], error = y.detach(), None
        model.seen.append(type(y))
    except Exception as caught:
        error = type(caught), str(caught)
    results |= {name: p.grad for name, p in [("x", x), *model.named_parameters()]}
    return error, model.seen, results | dict(model.named_buffers())


def assert_fusing_is_unseen(model, x, change=None):
    """`change` is made to both afterwards. Returns the error that both raised, if any."""
    outcomes = []
    for fuse in (False, True):
        twin = bnkernels.convert(copy.deepcopy(model), fuse=fuse)
        if change:
            for _ in range(2):  # every verdict is then remembered, and must not outlast the change
                with contextlib.suppress(Exception), torch.no_grad():
                    torch.manual_seed(0)
                    twin(x * 1)
            change(twin)
        outcomes.append(_outcome(twin, x))
    (error, seen, want), (fused_error, fused_seen, got) = outcomes
    assert (fused_error, fused_seen) == (error, seen)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-9)
    return error
