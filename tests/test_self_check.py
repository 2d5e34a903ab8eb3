import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import bnkernels
import bnkernels.__main__ as command
from backends import using
from bnkernels._measuring import self_check
from bnkernels._probes import PROBES
from bnkernels._runtime import gpu_build, native


def _python(*arguments, **settings):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True
    )


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bnkernels"])
    monkeypatch.setattr(self_check, "RACED", [])
    monkeypatch.setattr(self_check, "PATTERN_SHAPES", {"columns": [((64, 4, 3, 3), False)]})


@pytest.mark.slow
def test_passes_and_races():
    result = _python("-m", "bnkernels")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "right on: cpu" in result.stdout and "×" in result.stdout


def test_it_prints_each_probes_result(quick, monkeypatch, capsys):
    monkeypatch.setitem(vars(PROBES["checkpoints"]), "failure", "a test says so")
    assert command.main() == 0
    output = capsys.readouterr().out
    assert "checkpoints      FAILED: a test says so" in output and "copy-on-write    ok" in output


@pytest.mark.parametrize("factor", [1.001, torch.nan])
def test_a_wrong_result_fails_it(quick, monkeypatch, capsys, factor):
    monkeypatch.setattr(
        self_check, "batch_norm", lambda *a, **k: bnkernels.batch_norm(*a, **k) * factor
    )
    assert command.main() == 1 and "WRONG" in capsys.readouterr().out


def test_says_why_a_visible_gpu_is_not_served(quick, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(native, "backends", native._Backends())
    monkeypatch.setattr(gpu_build, "report", lambda: {"gpu": "none", "why": "no nvcc"})
    monkeypatch.setattr(native, "name_of", native.name_of.__wrapped__)
    assert command.main() == 0
    output = capsys.readouterr().out
    assert (
        "cuda:0 (a card): NOT CHECKED" in output
        and "no nvcc; reinstall with BNKERNELS_GPU=" in output
    )
    sys.argv.append("--require-gpu")
    assert command.main() == 1 and "PyTorch serves cuda:0" in capsys.readouterr().out


def test_the_json_report_and_a_gpu_that_is_missing(quick, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    sys.argv += ["--json", "--require-gpu"]
    assert command.main() == 1
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert "torch sees none" in output.err and not report["ok"]
    assert report["bnkernels"] == bnkernels.__version__ == "0.5.0"
    checks = {row["check"]: row["ok"] for row in report["devices"][0]["checks"]}
    assert (
        all(checks.values())
        and {"columns", "eval", "relu", "mish", "padding masks"} <= checks.keys()
    )


def test_a_call_that_raises_is_reported(quick, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "batch_norm", mock.Mock(side_effect=RuntimeError("a fault")))
    assert command.main() == 1 and "channel_parallel: a fault" in capsys.readouterr().out


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_its_shapes_take_the_patterns_that_they_are_named_for(card):
    for name, tensors in self_check.PATTERN_SHAPES.items():
        for shape, last in tensors:
            layout = torch.channels_last if last else torch.contiguous_format
            plan = bnkernels.explain(shape, torch.float16, card, layout)
            assert name == ("single elements" if plan.narrow else plan.pattern)


@pytest.mark.slow
def test_an_emulated_card_passes():
    with using("sm_90") as backend:
        assert all(row["ok"] for row in self_check.checks(torch.device("cpu")))
    assert {call.activation for call in backend.calls} == {None, *self_check.DEFINITIONS}


def test_a_kernel_that_a_graph_fails_to_capture_is_caught(cpu, monkeypatch):
    """CPU kernels run at once, as a GPU's would if they ignored the capturing stream."""
    stand_ins = dict.fromkeys(("CUDAGraph", "Stream", "synchronize"), mock.DEFAULT)
    monkeypatch.setattr("bnkernels._torch.spin_card", id)
    anywhere = lambda *_, **__: contextlib.nullcontext()  # noqa: E731
    calls, device = [self_check._LARGE._replace(shape=(8, 4, 6, 6))], torch.device("cpu")
    with mock.patch.multiple(torch.cuda, **stand_ins, graph=anywhere, stream=anywhere):
        assert self_check._row("", calls, device, self_check._on_a_side_stream)["ok"]
        assert not self_check._row("", calls, device, self_check._in_a_graph)["ok"]


def test_disabling_hands_every_call_to_pytorch():
    code = "import torch, bnkernels; print(bnkernels.BatchNorm1d(2)(torch.randn(4, 2)).grad_fn)"
    result = _python("-c", code, BNKERNELS_DISABLE="1")
    assert "NativeBatchNormBackward" in result.stdout and "BNKERNELS_DISABLE=1" in result.stderr


def test_a_misspelt_setting_is_refused():
    assert (
        "BNKERNELS_DISABLE is 'yes'"
        in _python("-c", "import bnkernels", BNKERNELS_DISABLE="yes").stderr
    )
