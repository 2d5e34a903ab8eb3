"""Random forwards, changed at random after fusing, behave as the originals do."""

import collections
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bnkernels._conversion.fusion import biases, deferred, sequences
from bnkernels._conversion.fusion.rewrite import rewrite
from cells import assert_fusing_is_unseen, with_forward
from models import images

COUNT = 5 * int(os.environ.get("BNKERNELS_TEST_EXAMPLES", 60))
PLAIN = ["x", "x", "z", "self.conv(x)", "self.down(x)", "self.bn2(z)", "self.same(x)", "pair[1]"]
PLAIN += ["(x if self.flag and self.extra is None else z)", "self.shortcut(x)"]
ODD = ["self.centre", "x * self.centre", "self.table['missing']", "self.wrong(x)", "self.missing"]
ODD += ["view", "x * view", "view.expand_as(x)", "x[:1]", "x.float()", "1", "self.bn(z)", "maybe"]
ODD += ["x.relu_()", "self.relu_(x)", "y", "x * self.bn.running_var[0].item()", "x * (1 / 0)"]
ODD += [
    "-z * 2",
    "z * self.table['half']",
    "F.pad(x[:, :, 1:], (0, 0, 1, 0))",
    "pair[2]",
    "pair[0]",
]
ADDS = ["{y} + {r}", "{r} + {y}", "torch.add({y}, {r})", "self.merge({r}, {y})", "{y}.add_({r})"]
RELUS = ["self.relu({y})", "self.relu_({y})", "F.relu({y}, inplace=self.flag)", "torch.relu({y})"]
RELUS += ["self.act({y})", "({y}).relu()", "({y}).relu_()", "self.acts[0]({y})"]
RELUS += ["self.starts({y})"]
DROPPED = ["self.relu_(y)", "y.relu_()", "F.relu(y, True)", "torch.relu_(y)", "self.relu(y)"]
INPUTS = ["x", "z", "self.conv(x)", "self.up(x)", "h", "h"]
NORMS = ["bn"] * 4 + ["ends", "pair", "pair", "branch", "group", "foreign"]
# What may happen to a convolution's result `h` on its way to a norm, and after it.
BEFORE_NORMS = [
    "h = h + x.mean((2, 3), True)",
    "if self.flag:\n h = h + z[:, :, :1, :1]",
    "h = h + z",
]
BEFORE_NORMS += [
    "self.spoil()",
    "self.look()",
    "if self.extra:\n z = z * h",
    "if self.extra:\n h += 1",
]
BEFORE_NORMS += [
    "if not self.flag:\n h.mul_(2)",
    "if not self.flag:\n h = self.bn2(h)",
    "z = h * z",
]
TESTS = ["self.flag", "not self.flag", "self.relu is not None", "self.extra is None", "self.look()"]
OPTIONAL_NORMS = ["if {test}:\n y = {y}", "y = {y} if {test} else z"]
OPTIONAL_NORMS += ["if {test}:\n y = self.bn2(x)\nelif self.flag:\n y = {y}"]
OPTIONAL_NORMS += ["if {test}:\n y = self.bn2(x) + self.conv(x)\nelse:\n y = {y}"]
OPTIONAL_NORMS += ["y = {y} if {test} else self.same(self.bn2(z))"]
OPTIONAL_NORMS += [
    "if {test}:\n y = {y}\nelif self.flag:\n y = self.bn2(x)\n y = y * 2\nelse:\n y = self.bn2(z)",
    "y = {y} if {test} else self.bn2(x) if self.extra is None else self.bn2(z)",
]
OPTIONAL_ACTIVATIONS = ["if {test}:\n {last}", "if {test}:\n y = y * 2\nelse:\n {last}"]
OPTIONAL_ACTIVATIONS += ["if {test}:\n {last}\nelse:\n y = F.silu(y)", "{last} if {test} else y"]
AROUND = [
    ("try:", "except Exception:\n y = x"),
    ("try:", "finally:\n self.look()"),
    ("with suppress(Exception):", ""),
    ("for _ in range(2):", ""),
    ("if self.flag:", ""),
]
CHANGES = [
    lambda m: m.eval(),
    lambda m: m.bn.eval(),
    lambda m: setattr(m, "merge", torch.mul),
    lambda m: setattr(m, "act", torch.tanh),
    lambda m: setattr(m, "flag", False),
    lambda m: setattr(m, "extra", nn.Softsign()),
    lambda m: setattr(m, "same", nn.ReLU(inplace=True)),
    lambda m: setattr(m.relu_, "inplace", False),
    lambda m: setattr(m.bn, "weight", nn.Parameter(torch.ones(4))),
    lambda m: setattr(m.down[1], "running_var", m.bn.running_var[:]),
    lambda m: delattr(m, "relu"),
    lambda m: m.relu.register_forward_pre_hook(m.look),
    lambda m: m.same.register_forward_hook(m.look),
    lambda m: m.down[0].register_forward_hook(m.look),
    lambda m: m.bn.register_forward_hook(m.look),
    lambda m: m.ends[1].register_forward_hook(m.look),
    lambda m: m.starts[0].register_forward_pre_hook(m.look),
    lambda m: setattr(m.idle, "p", 0.5),
    lambda m: setattr(m, "relu", None),
    lambda m: m.ends.append(nn.Softsign()),
    lambda m: m.conv.register_forward_hook(m.record),
    lambda m: m.up[0].register_forward_hook(m.record),
    lambda m: m.bn.register_forward_pre_hook(lambda _, inputs: m.record(_, (), inputs[0])),
    lambda m: setattr(m.conv, "bias", None),
    lambda m: setattr(m.conv, "bias", nn.Parameter(torch.ones(1).double())),
    lambda m: setattr(m.conv, "_conv_forward", lambda *given: F.conv2d(*given).tanh()),
    lambda m: nn.utils.parametrize.register_parametrization(m.conv, "bias", nn.Tanh()),
    lambda m: setattr(m, "bn", nn.Softsign()),
    lambda m: m.pair.register_forward_hook(m.record),
    lambda m: m.branch.register_forward_hook(m.record),
    lambda m: m.shortcut.register_forward_hook(m.look),
    lambda m: m.shortcut.after.register_forward_hook(m.look),
    lambda m: m.pair.conv.register_forward_hook(lambda *_: setattr(m.pair, "after", nn.Tanh())),
    lambda m: setattr(m.pair, "forward", torch.tanh),
    lambda m: setattr(m.branch, "skips", True),
    lambda m: m.foreign.activation.register_forward_hook(m.record),
    lambda m: setattr(m.foreign, "activation", nn.ReLU()),
]


def _chain(rng):
    """Statements that take `y` from a batch norm, by way of some distractions, to a ReLU."""
    lines, y = [], f"self.{rng.choice(NORMS)}({rng.choice(INPUTS)})"
    if y.endswith("(h)"):
        lines += [rng.choice(["h = self.conv(x)"] * 3 + ["h = self.up(x)"])]
        lines += rng.sample(BEFORE_NORMS, rng.choice([0, 1, 2]))
    if rng.random() < 0.25:
        # A fresh `y`: changing an earlier ReLU's output in place is an error only in stock.
        optional = rng.choice(OPTIONAL_NORMS).format(y=y, test=rng.choice(TESTS))
        lines, y = [*lines, "y = x * 3", optional], "y"

    def operand():
        return rng.choice(PLAIN if rng.random() < 0.75 else ODD)

    def pause():
        nonlocal y
        lines.extend([f"y = {y}"] * (y != "y"))
        y = "y"
        asides = [f"z = {operand()}", f"if self.flag:\n z = {operand()}", "self.look()"]
        asides += ["if self.extra is not None:\n y = self.extra(y)", "y = self.same(y)"]
        asides += ["y = self.idle(y)", "y = self.drop(y)"]
        lines.extend(rng.sample(asides, rng.choice([0, 0, 1, 2])))

    if rng.random() < 0.6:
        pause()
    if rng.random() < 0.7:
        if y == "y" and rng.random() < 0.4:
            lines.append(rng.choice(["", "if self.flag:\n "]) + f"y += {operand()}")
        else:
            y = f"({rng.choice(ADDS).format(y=y, r=operand())})"
    if rng.random() < 0.4:
        pause()
    dropped = y == "y" and rng.random() < 0.3
    last = rng.choice(DROPPED) if dropped else f"y = {rng.choice(RELUS).format(y=y)}"
    if y == "y" and rng.random() < 0.4:
        forms = OPTIONAL_ACTIVATIONS[: -1 if dropped else None]
        last = rng.choice(forms).format(last=last, test=rng.choice(TESTS))
    return [*lines, last]


def _forward(rng):
    lines = [
        "y, z, h = x * 3, x.sin(), x.cos()",
        "view = self.bn.running_mean.detach().view(1, 3, 1, 1)",
    ]
    lines += ["pair = view, z", "if not self.flag:\n maybe = z"]
    for _ in range(rng.choice([1, 1, 2])):
        chain = "\n".join(_chain(rng))
        if rng.random() < 0.25:
            before, after = rng.choice(AROUND)
            chain = "\n".join([before, " " + chain.replace("\n", "\n "), after])
        lines += [chain, "x = x + y"]
    return "\n".join([*lines, rng.choice(["return x + z"] * 4 + ["return x + h"])])


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("steps", "cls"),
    [
        ("native", torch.Tensor),
        pytest.param("python", torch.Tensor, marks=pytest.mark.slow),
        pytest.param("native", Tagged, marks=pytest.mark.slow),
    ],
)
def test_outputs_gradients_buffers_and_exceptions(cpu, monkeypatch, steps, cls):
    if steps == "python":  # which torch.compile traces
        monkeypatch.setitem(rewrite.__globals__, "native_steps", deferred.Deferred)
        monkeypatch.setattr(sequences, "run_natively", sequences.run)
    outcomes = collections.Counter()
    monkeypatch.setattr(biases, "convolve", convolve := mock.Mock(wraps=biases.convolve))
    for seed in range(COUNT):
        rng = random.Random(seed)
        body, changes = _forward(rng), rng.sample(CHANGES, rng.choice([0, 1, 2, 3]))
        try:
            error = assert_fusing_is_unseen(
                with_forward(body),
                images().as_subclass(cls),
                lambda m, each=changes: [
                    cpu.calls.clear(),
                    convolve.reset_mock(),
                    *(_try(c, m) for c in each),
                ],
            )
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}:\n{body}") from failure
        fused = any(call.relu for call in cpu.calls)
        outcomes["raised" if error else "fused" if fused else "unfused"] += 1
        outcomes["with a bias"] += convolve.called and not error
    assert len(outcomes) == 4 and min(outcomes.values()) > COUNT / 10, outcomes


def _try(change, model):
    if getattr(model, "relu", None):  # or an earlier change has removed it
        change(model)
