"""tools/on_mock_card: its command line, and that it is as strict as a card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cards import ON_THE_MOCK

ROOT = Path(__file__).resolve().parents[2]
on_the_mock = pytest.mark.skipif(not ON_THE_MOCK, reason="tests tools/on_mock_card from the inside")


def _run(folder, *command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    variables = {"PATH": path, "HOME": str(Path.home()), **variables}
    command = [ROOT / "tools/on_mock_card", *command]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_a_torch_for_the_cpu_alone_is_named_as_the_cause(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    result = _run(tmp_path, "true", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1 and "is no CUDA build" in result.stderr


@pytest.mark.parametrize("command", [[], ["--no-values"], ["--help"]], ids=str)
def test_no_command_gets_the_usage(tmp_path, command):
    result = _run(tmp_path, *command)
    assert result.returncode == 2 and "usage" in result.stderr


@on_the_mock
def test_a_cuda_program_of_any_size_runs_from_any_folder_without_values(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("is_the_users = True")
    (tmp_path / "program.py").write_text("""
import bnkernels, mock_card, sitecustomize, torch
assert sitecustomize.is_the_users
layer, x = bnkernels.BatchNorm2d(64).cuda(), torch.empty(2048, 64, 128, 128, device="cuda")
before = mock_card.launches.value, mock_card.waits.value
y = layer(x)
assert (mock_card.launches.value - 1, mock_card.waits.value) == before
print(torch.cuda.memory_allocated() >> 30, torch.cuda.get_device_name(1))
raise SystemExit(7)
""")
    result = _run(tmp_path, "--no-values", "python", "program.py", PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (7, "16 the mock card\n"), result.stderr


@on_the_mock
def test_cuda_traffic_is_counted_in_torchs_kernels_in_inductors_and_in_ours(tmp_path):
    (tmp_path / "program.py").write_text("""
import bnkernels, torch
from mock_card.traffic import counting
x, conv = torch.empty(8, 64, 32, 32, device="cuda"), torch.nn.Conv2d(64, 64, 1, bias=False).cuda()
norms = torch.nn.BatchNorm2d(64).cuda(), bnkernels.BatchNorm2d(64).cuda()
chain = lambda x: x.sin().cos() + x
for step in (conv, *norms, chain, torch.compile(chain)):
    step(x)
    with counting() as traffic:
        step(x)
    print(round(traffic.moved / x.nbytes, 1))
""")
    result = _run(tmp_path, "--no-values", "python", "program.py")
    assert result.stdout.split() == ["0.0", "3.0", "3.0", "7.0", "2.0"], result.stderr


@on_the_mock
@pytest.mark.parametrize("script", ["kernels.py", "model.py"])
def test_no_benchmark_times_a_cuda_kernel_there(tmp_path, script):
    command = [sys.executable, ROOT / "bench" / script, "--device", "cuda", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "the mock card" in result.stderr


@on_the_mock
def test_a_cuda_stream_is_late_until_it_is_waited_for():
    x, stream = torch.zeros(3, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x.add_(1)
    assert x.sum() == 0 and not stream.query()
    torch.cuda.current_stream().wait_stream(stream)
    assert x.sum() == 3
    with torch.cuda.stream(stream):
        x.add_(1)
    while not stream.query():
        pass
    assert x.sum() == 6


@on_the_mock
def test_a_cuda_graph_runs_only_when_it_is_replayed():
    x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.mul_(2) + 1
    assert x.sum() == 3
    graph.replay(), graph.replay()
    assert y.tolist() == [5] * 3


@on_the_mock
def test_a_wait_during_a_cuda_capture_is_an_error():
    """In a process of its own, since torch does not recover from a failed capture."""
    code = """
import torch
x = torch.ones(3, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    x.sum().item()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode and "not permitted when stream is capturing" in result.stderr


@on_the_mock
def test_random_values_follow_the_cuda_generator_alone():
    of_the_cpu, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(9, device="cuda"), torch.rand(9, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(9, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), of_the_cpu)
