"""`summary` and `compare` on models that do unusual things."""

import copy
import threading

import pytest
import torch
from torch import nn

import bnkernels
from bnkernels._measuring.advice import advise
from bnkernels._runtime import native
from cells import with_forward
from models import images, network

pytestmark = pytest.mark.usefixtures("brief_and_untuned")


def _text(report):
    return " ".join(str(report).split())


def _layers(*arguments):
    return bnkernels.summary(*arguments).to_dict()["layers"]


def _in_place(model):
    model.compile()
    return model


@pytest.mark.parametrize("compile", [torch.compile, _in_place])
def test_a_compiled_model(cpu, compile):
    model = compile(bnkernels.convert(network(), fuse=True, recompute=True))
    report = bnkernels.summary(model, images())
    assert report.to_dict()["recompute"] == ["the model"] and "runs under recompute()" in _text(
        report
    )
    assert {row["served_by"] for row in report.to_dict()["layers"].values()} == {"bnkernels"}
    for row in _layers(model.eval(), images()).values():
        assert row["served_by"] == "PyTorch" and "torch.compile" in row["reason"]


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        self.direct, self.threaded, self.idle = (nn.BatchNorm2d(3).double() for _ in range(3))

    def forward(self, x):
        worker = threading.Thread(target=self.threaded, args=(x,))
        worker.start(), worker.join()
        return self.direct.forward(x)


def test_a_layer_that_is_called_directly_or_in_a_thread(main_backend):
    model, x = Indirect().to(main_backend.device), images().to(main_backend.device)
    for server in ("PyTorch", "bnkernels"):
        served = [row["served_by"] for row in _layers(model, x).values()]
        assert served == [server, server, "not called"]
        bnkernels.convert(model)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return F.elu(self.bn(x))", "the elu after it is no activation that the kernels have"),
        ("return self.elu(self.bn(x))", "the ELU after it is no activation that the kernels have"),
        ("if x.ndim:\n return self.bn(x)\nreturn x", "is returned, and no caller fuses it"),
        ("return self.bn(x) * 2", "its result goes into `self.bn(x) * 2`"),
    ],
)
def test_the_true_reason_for_not_fusing(body, reason):
    inner = with_forward(body)
    inner.elu = nn.ELU()
    model = bnkernels.convert(nn.Sequential(inner, nn.ReLU()), fuse=True)
    assert reason in _layers(model)["0.bn"]["reason"]


def test_the_kinds_that_we_do_not_serve_share_one_line():
    others = [nn.LayerNorm(3) for _ in range(10)]
    text = str(bnkernels.summary(nn.Sequential(*others, nn.RMSNorm(3), nn.BatchNorm1d(3))))
    (line,) = (line for line in text.splitlines() if "LayerNorm" in line)
    assert "10 LayerNorm, 1 RMSNorm" in line


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn = bnkernels.BatchNorm1d(3)

    def forward(self, x):
        return self.bn(x, mask=x[:, 0] > 0)


def test_a_model_that_needs_a_mask_is_not_told_to_stay_with_stock(cpu, monkeypatch):
    monkeypatch.setattr("bnkernels._measuring.advice._beats", lambda *_: False)
    monkeypatch.setattr("bnkernels._measuring.advice.WORTH_SAVING", 0)
    model, x = Masked(), torch.randn(8, 3, 5)
    model(x)
    assert "Stay with stock" not in _text(bnkernels.compare(model, x))
    assert "Stay with stock" in _text(bnkernels.compare(nn.BatchNorm1d(3), x))


def test_dropout_after_a_channels_last_instance_norm(cpu):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.InstanceNorm2d(4), nn.Dropout()).double()
    report = bnkernels.compare(model, images().contiguous(memory_format=torch.channels_last))
    row = report.to_dict()["contenders"]["converted"]["training"]
    assert row["difference"]["outputs"] < 1e-12
    assert "Dropout draws its random numbers by the layout" in _text(report)
    assert "Dropout draws" not in _text(bnkernels.compare(model, images()))


@pytest.mark.parametrize("measure", [bnkernels.summary, bnkernels.compare])
def test_a_model_that_keeps_a_result_of_its_last_forward(cpu, measure):
    model = network()
    nn.utils.spectral_norm(model[0])
    model.heads = [model(images())]
    assert "3.bn1" in str(measure(bnkernels.convert(model, fuse=True), images()))
    assert model.heads[0].grad_fn and model[0].weight.grad_fn


@pytest.mark.parametrize("measure", [bnkernels.summary, bnkernels.compare, bnkernels.tune])
def test_a_step_with_a_scheduler_an_average_and_another_parameter(cpu, measure):
    model, other = bnkernels.convert(network()), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    average, other.grad = torch.optim.swa_utils.AveragedModel(network()), torch.tensor(3.0)

    def step(model, x):
        optimizer.step(), scheduler.step(), average.update_parameters(model)
        if torch.is_grad_enabled():
            other.square().backward()
        return model(x).sum()

    def state():
        numbers = optimizer.param_groups[0]["lr"], scheduler.last_epoch
        return copy.deepcopy([numbers, average.state_dict(), other.grad])

    before = state()
    measure(model, images(), step=step)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_a_model_with_only_norms_of_its_own_has_none_that_we_serve():
    assert "none that we serve" in str(bnkernels.summary(nn.Linear(2, 2)))


@pytest.mark.parametrize("measure", [bnkernels.summary, bnkernels.compare, bnkernels.tune])
def test_a_models_keyword_gets_the_advice_to_pass_a_step(measure):
    with pytest.raises(TypeError, match=r"pass step=lambda model, x: model\(pixel_values=x\)"):
        measure(nn.BatchNorm1d(2), pixel_values=torch.ones(2, 2))


def test_like_rows_of_a_large_model_are_counted():
    parts = (
        part for _ in range(150) for part in (nn.BatchNorm1d(2), nn.ReLU(), nn.GroupNorm(1, 2))
    )
    report = bnkernels.summary(bnkernels.convert(nn.Sequential(*parts), fuse=True))
    assert len(str(report).splitlines()) < 20 and "0 and 149 more" in str(report)
    assert len(report.to_dict()["layers"]) == 300


@pytest.mark.parametrize("kind", ["Batch", "Instance", "Group"])
def test_a_hand_over_names_the_layers_kind(watched, kind):
    layer = bnkernels.GroupNorm(1, 2) if kind == "Group" else getattr(bnkernels, f"{kind}Norm1d")(2)
    x, words = torch.randn(3, 2, 5, requires_grad=True), f"computes this {kind.lower()} norm"
    with pytest.warns(match=words):
        torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    native.backends[torch.device("cpu")] = "a test says so"
    with pytest.warns(match=words):
        layer(x)


def test_compare_shows_the_peak_and_advises_by_it(cpu, brief_and_untuned):
    """Most of this step's peak is a tensor that nothing keeps."""
    layers = [part for _ in range(3) for part in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU())]

    def step(model, x):
        return model(x).sum() + x.new_zeros(10**7)[0]

    report = bnkernels.compare(nn.Sequential(*layers), torch.randn(4, 4, 16, 16), step=step)
    rows = report.to_dict()["contenders"]
    kept, peak = (
        rows["recomputed"][key] / rows["stock"][key] for key in ("kept_bytes", "peak_bytes")
    )
    assert kept < 0.7 and peak > 0.99 and "Peak" in str(report)
    assert "recompute" not in str(report.to_dict()["advice"])


@pytest.mark.parametrize(("seconds", "has_it"), [(1.3, False), (1.0, True)])
def test_the_advised_code_has_recompute_only_if_it_costs_no_time(seconds, has_it):
    times = {
        "stock": [2] * 7,
        "converted": [1.5] * 7,
        "fused": [1] * 7,
        "recomputed": [seconds] * 7,
    }
    peaks = {"stock": 100, "converted": 100, "fused": 80, "recomputed": 40}
    advice = advise({"training": times, "inference": {}}, peaks, False, True)
    assert ("recompute=True" in advice.code) == has_it == ("costs time" not in advice.text)
    assert "50%" in advice.text


@pytest.mark.parametrize("is_wrong", [False, True])
def test_compare_says_first_that_outputs_are_far_from_stocks(cpu, brief_and_untuned, is_wrong):
    """bfloat16 rounds enough to make a deep network's outputs differ, which is no fault."""

    class Deep(nn.Sequential):
        def forward(self, x):
            is_ours = isinstance(self[1], bnkernels.BatchNorm1d)
            return super().forward(x) * (1.5 if is_wrong and is_ours else 1)

    dtype = torch.float32 if is_wrong else torch.bfloat16
    model = Deep(
        *(part for _ in range(12) for part in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU()))
    )
    report = bnkernels.compare(model.to(dtype), torch.randn(32, 8, dtype=dtype))
    facts, first = report.to_dict(), str(report).split("\n\n")[1]
    assert facts["contenders"]["fused"]["training"]["difference"]["outputs"] > 1e-2
    assert first.startswith("The outputs differ") == is_wrong == ("Advice" not in str(report))
    assert not (is_wrong and (facts["advice"]["use"] or facts["advice"]["code"]))
