"""`compare`. No test here depends on how long anything really takes."""

import copy
import functools
import json
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import bnkernels
from bnkernels._measuring import racing
from bnkernels._measuring.advice import advise
from bnkernels._runtime import native
from models import images, network

pytestmark = pytest.mark.usefixtures("brief_and_untuned")


def test_the_report(cpu, capsys):
    report = bnkernels.compare(network(), images())
    facts, text = json.loads(json.dumps(report.to_dict())), str(report)
    rows = facts["contenders"]
    assert [*rows] == ["stock", "converted", "fused", "recomputed"]
    for name in ("converted", "fused", "recomputed"):
        training = rows[name]["training"]
        assert training["ms"] > 0 and training["verdict"] in text
        assert all(0 < gap < 1e-12 for gap in training["difference"].values())
    assert rows["fused"]["inference"]["difference"]["outputs"] < 1e-12
    assert rows["recomputed"]["kept_bytes"] < 0.85 * rows["stock"]["kept_bytes"]
    assert 0 < facts["batch_norm_share"] < 1
    assert [*facts["layers"]["fused"]] == ["1", "3.bn1", "3.bn2"]
    assert [*facts["layers"]["unfused"]] == ["3.down.1"]
    assert "models.py:" in facts["layers"]["unfused"]["3.down.1"]
    assert (
        facts["advice"]["text"] in " ".join(text.split())
        and max(map(len, text.splitlines())) <= 100
    )
    assert report._repr_html_().count("<table>") == 2
    output = capsys.readouterr()
    assert "timing" in output.err and not output.out


class Restless(nn.Module):
    """Changes its input and itself, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.body, self.drop, self.calls = network(), nn.Dropout(), 0

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            x.mul_(1 + random.random() * np.random.rand() / 100)
        return self.drop(self.body(x))


@pytest.mark.parametrize("measure", [bnkernels.compare, bnkernels.tune])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_leaves_everything_as_it_was(cpu, measure, mode):
    model, x = bnkernels.convert(Restless(), fuse=True), images().requires_grad_()
    model(x).sum().backward()
    model.eval()

    def state():
        tensors = [x, x.grad, *model.buffers(), *(p.grad for p in model.parameters())]
        modules = [(type(m), m.training, len(m._forward_hooks)) for m in model.modules()]
        drawn = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        return [t.tolist() for t in tensors], modules, repr(drawn), model.calls

    before = state()
    with mode():
        facts = measure(model, x).to_dict()
    assert state() == before
    if measure is bnkernels.compare:  # every contender drew the same numbers
        assert facts["contenders"]["fused"]["training"]["difference"]["gradients"] < 1e-12


either = pytest.mark.parametrize("measure", [bnkernels.compare, bnkernels.tune])


def _state_of(*modules):
    tensors = [t for m in modules for t in (*m.buffers(), *m.parameters())]
    return [t.tolist() for t in tensors], [t.grad is None or t.grad.tolist() for t in tensors]


@either
def test_a_lambda_that_reaches_the_originals_batch_norm_is_refused(measure):
    model = Packed(None)
    model.bn = nn.BatchNorm2d(6).double()
    model.pack, before = lambda x: model.bn(x), _state_of(model)
    with pytest.raises(ValueError, match=r"called bn of your own model.*lambda"):
        measure(model, images())
    assert _state_of(model) == before


@either
def test_whatever_else_a_step_reaches_stays_as_it_was(cpu, measure):
    model, teacher, scale = Packed(None), network(), torch.ones((), requires_grad=True)
    model.bn, model.last = nn.BatchNorm2d(6).double(), nn.PReLU().double()
    model.pack = lambda x: model.last(model.bn.forward(x))
    optimizer = torch.optim.SGD([*model.parameters(), *teacher.parameters()], 1e-3, 0.9)
    model(images()).sum().backward()

    def step(model, x):
        optimizer.step(), optimizer.zero_grad()
        return scale * (model(x) - teacher(x)).square().mean()

    before = _state_of(model, teacher)
    measure(model, images(), step=step)
    assert _state_of(model, teacher) == before and scale.grad is None and not optimizer.state


@either
def test_every_call_gets_its_own_batch(cpu, measure):
    x = images().requires_grad_() * 1
    batch = {"label": 2, "sample": Result(x)}

    def step(model, batch):
        assert torch.equal(batch["sample"].logits, x)
        return model(batch["sample"].logits.detach().mul_(batch.pop("label"))).sin().sum()

    before = x.tolist()
    assert "could not run" not in str(measure(network(), batch, step=step))
    assert x.tolist() == before and "label" in batch
    with pytest.raises(RuntimeError, match=r"its own inputs.*lock"):
        measure(network(), x, threading.Lock())


def _kept(x, **options):
    rows = bnkernels.compare(network(), x, **options).to_dict()["contenders"]
    return rows["stock"]["kept_bytes"]


def test_the_memory_kept_of_a_tensor_subclass(cpu):
    class Tagged(torch.Tensor):
        pass

    assert _kept(images().as_subclass(Tagged)) == _kept(images())


def test_a_step_that_takes_its_own_backward(cpu):
    def step(model, x, backward):
        loss = model(x).sum()
        return (loss.backward(), loss.detach())[1] if backward and model.training else loss

    assert len({_kept(images(), step=functools.partial(step, backward=b)) for b in (0, 1)}) == 1


def test_a_converted_model_is_raced_against_stock_layers(cpu):
    model = nn.Sequential(nn.Linear(3, 4), bnkernels.BatchNorm1d(4, activation="silu"))
    facts = bnkernels.compare(model, torch.randn(16, 3)).to_dict()
    kept = {name: row["kept_bytes"] for name, row in facts["contenders"].items()}
    assert [*facts["layers"]["fused"].values()] == ["silu"] and kept["fused"] < kept["stock"]


@dataclass
class Result:
    logits: torch.Tensor
    note: str = ""


class Packed(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.pack = network(), pack

    def forward(self, x, *, scale=1):
        return self.pack(scale * self.body(x))


@pytest.mark.parametrize(
    "pack", [lambda y: (y.argmax(1), None, y), lambda y: {"a": [y], "b": {"c": y[0]}}, Result]
)
def test_outputs_in_containers(cpu, pack):
    row = bnkernels.compare(Packed(pack), images()).to_dict()["contenders"]["fused"]
    assert 0 < row["training"]["difference"]["outputs"] < 1e-12


def test_keywords_by_way_of_step_which_need_not_work_in_eval(cpu):
    x = images()
    model = Packed(lambda y: y.sin())

    def step(model):
        if not model.training:
            raise KeyError("loss")
        return model(x=x, scale=2).mean()

    report = bnkernels.compare(model, step=step)
    assert report.to_dict()["contenders"]["fused"]["training"]["difference"]["gradients"] < 1e-12
    assert "In inference, stock could not run: KeyError" in str(report)


def test_buffers_that_a_forward_moves_are_the_same_for_every_contender(cpu):
    model = network()
    nn.utils.parametrizations.spectral_norm(model[3].conv2)
    model[3].conv2.parametrizations.weight[0]._u.normal_()
    model[3].conv2.parametrizations.weight[0]._v.normal_()
    row = bnkernels.compare(model, images()).to_dict()["contenders"]["fused"]
    assert row["training"]["difference"]["outputs"] < 1e-12


def test_a_model_with_nothing_to_train(cpu):
    report = bnkernels.compare(network().requires_grad_(False), images())
    assert "Training step" not in str(report) and "Inference" in str(report)


def test_it_names_the_layers_that_pytorch_serves(watched):
    class Own(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x)

    model = nn.Sequential(Own(3), nn.BatchNorm2d(3)).double()
    native.backends[torch.device("cpu")] = "a test says so"
    with pytest.warns(match="a test says so"):
        layers = bnkernels.compare(model, images()).to_dict()["layers"]
    own = f"Own has its own forward ({__file__}:{Own.forward.__code__.co_firstlineno})"
    assert layers["pytorch"] == {"0": own, "1": "a test says so"}


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), None])
def test_a_contender_that_runs_out_of_memory_is_reported(cpu, error, after):
    calls = []

    def step(model, x):
        if type(model[1]) is nn.BatchNorm2d and model.training:
            calls.append(1)
            if len(calls) > after:
                if error is None:
                    torch.empty(2**60, dtype=torch.uint8)
                raise error
        return model(x).sin().sum()

    report = bnkernels.compare(network(), images(), step=step)
    facts = report.to_dict()
    assert "In training, stock could not run: out of memory" in str(report)
    assert (
        facts["contenders"]["fused"]["training"]["ms"] > 0 and "convert" in facts["advice"]["code"]
    )


@pytest.mark.parametrize("measure", [bnkernels.compare, bnkernels.tune])
def test_bad_input(measure):
    model, x = network(), images()
    locked = copy.deepcopy(model)
    locked.lock = threading.Lock()
    for error, words, arguments, keywords in [
        (TypeError, "must be a torch.nn.Module", (x, x), {}),
        (TypeError, "step must be a function", (model, x), {"step": 3}),
        (ValueError, "give the model's inputs", (model,), {}),
        (ValueError, "Linear has no batch norm", (nn.Linear(2, 2), x), {}),
        (RuntimeError, "copy.deepcopy failed.*lock", (locked, x), {}),
        (ValueError, "run it once first", (nn.LazyBatchNorm2d(), x), {}),
        (ValueError, "meta device", (network().to("meta"), x), {}),
        (ValueError, "must return a loss", (model, x), {"step": lambda m, x: m(x)}),
        (ValueError, "no floating tensor", (Packed(lambda y: y.argmax()), x), {}),
        (ValueError, "no norm", (model, x), {"step": lambda m, x: m[0](x).sum()}),
        (RuntimeError, "to have 3 channels", (model, x[:, :2]), {}),
    ]:
        with pytest.raises(error, match=words):
            measure(*arguments, **keywords)


@pytest.mark.slow
def test_with_the_compiler(cpu):
    rows = bnkernels.compare(network(), images(), compile=True).to_dict()["contenders"]
    for name in ("stock, compiled", "fused, compiled"):
        assert (
            rows[name]["training"]["difference"]["gradients"] < 1e-10 and rows[name]["kept_bytes"]
        )
        assert rows[name]["inference"]["difference"]["outputs"] < 1e-10
    recomputed = rows["recomputed, compiled"]
    assert (
        recomputed["training"]["difference"]["gradients"] < 1e-10 and "inference" not in recomputed
    )
    assert recomputed["kept_bytes"] < 0.8 * rows["fused, compiled"]["kept_bytes"]


def test_advice_to_compile_has_recompute_if_that_saves_memory():
    seconds = {"stock": 1, "fused": 1, "stock, compiled": 0.9, "fused, compiled": 0.7}
    times = {"training": {name: [value] * 9 for name, value in seconds.items()}, "inference": {}}
    for kept, option in ((50, ", recompute=True"), (95, "")):
        advice = advise(times, {"fused, compiled": 100, "recomputed, compiled": kept}, False, True)
        assert advice.code == f"model = torch.compile(bnkernels.convert(model, fuse=True{option}))"


def test_a_difference_within_the_spread_is_none():
    steady, noisy = [1.0] * 9, [0.7, 0.9, 1.1] * 3
    assert racing.speed_up(steady, [0.9] * 9).is_gain and racing.speed_up([0.9] * 9, steady).is_loss
    for ratio in (racing.speed_up(steady, noisy), racing.speed_up(steady, [0.99] * 9)):
        assert not ratio.is_gain and not ratio.is_loss


@pytest.mark.parametrize(
    ("seconds", "kept", "use", "words"),
    [
        ({"stock": 1, "converted": 1, "fused": 1, "recomputed": 1}, 95, "stock", "Stay"),
        ({"stock": 1, "converted": 1, "fused": 1.2, "recomputed": 1.3}, 100, "stock", "Stay"),
        ({"stock": 1, "converted": 1.2, "fused": 1.2, "recomputed": 1.3}, 50, "stock", "Stay"),
        ({"stock": 1, "converted": 1, "fused": 0.8, "recomputed": 1}, 95, "fused", "fuse=True)"),
        ({"stock": 1, "converted": 0.97, "fused": 1, "recomputed": 1}, 50, "fused", "recompute"),
        ({"stock": 1, "converted": 0.8, "fused": 1}, 100, "converted", "convert(model)"),
        ({"recomputed": 1}, 50, "recomputed", "fuse=True, recompute=True"),
        (
            {"stock": 1, "fused": 0.9, "stock, compiled": 0.7},
            100,
            "stock, compiled",
            "compile(model)",
        ),
        ({"stock": 1, "fused": 0.9, "fused, compiled": 0.7}, 100, "fused, compiled", "compile(bnk"),
        ({}, 100, "", "smaller batch"),
    ],
)
def test_the_advice(seconds, kept, use, words):
    times = {"training": {name: [time] * 5 for name, time in seconds.items()}, "inference": {}}
    advice = advise(times, {"stock": 100, "fused": 100, "recomputed": kept}, False, True)
    assert advice.use == use and words in advice.text + advice.code
    unfused = advise(times, {"stock": 100, "converted": 100, "recomputed": kept}, False, False)
    assert unfused.use != "fused" and "fuse" not in (unfused.text + unfused.code).lower()


def test_it_does_not_advise_fusing_where_nothing_fuses(cpu):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)).double()
    facts = bnkernels.compare(model, images()).to_dict()
    assert not facts["layers"]["fused"] and "fuse" not in str(facts["advice"]).lower()
