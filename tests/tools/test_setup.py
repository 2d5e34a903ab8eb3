"""How setup.py finds a toolkit and chooses the cards, with stand-ins for the tools. `.ci/builds`
compiles and links through the same layout of ROCm."""

import importlib.metadata
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
pytest.importorskip("pybind11")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def toolkit(tmp_path):
    """As pip lays it out: the hipcc on the path cannot import its package."""
    toolkit = tmp_path / "venv/lib/python3.12/site-packages/_rocm_sdk_core"
    script(tmp_path / "venv/bin/hipcc", "echo No module named rocm_sdk_core >&2; exit 1")
    script(toolkit / "bin/hipcc", "echo '#define HIP_VERSION_MAJOR 7'")
    script(toolkit / "bin/rocm_agent_enumerator", "echo gfx000; echo gfx1201")
    script(tmp_path / "venv/bin/cmake", f'echo "$@" >> {tmp_path}/cmake.log')
    return toolkit


@pytest.fixture
def build(tmp_path):
    def build(**variables):
        # No toolkit of this machine's is to be found.
        hides = "import os, runpy, shutil; w = shutil.which; shutil.which = lambda c, **k: "
        hides += "None if c == 'nvcc' else w(c, **k); runpy.run_path('setup.py')"
        command = [sys.executable, "-c", hides, "-q", "build_ext", "-b", tmp_path, "-t", tmp_path]
        variables["PATH"] = f"{tmp_path}/venv/bin{os.pathsep}{os.defpath}"
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        report = tmp_path / "bnkernels/_build.json"
        return result, json.loads(report.read_text()) if report.exists() else None

    return build


@pytest.mark.parametrize("variables", [{}, {"BNKERNELS_GPU": "hip", "HIPCXX": "hipcc"}])
def test_rocm_from_pip(toolkit, build, tmp_path, variables):
    assert build(**variables)[1] == {"gpu": "hip", "targets": ["gfx1201"], "hip_version": 7}
    options = (tmp_path / "cmake.log").read_text().split()
    wanted = f"COMPILER={toolkit}/bin/hipcc", f"TOOLKIT={toolkit}", "VERSION=7"
    assert {f"-DBNKERNELS_HIP_{option}" for option in wanted} <= {*options}


@pytest.fixture(params=["at once", "in the build"])
def broken(request, toolkit, tmp_path):
    fails = "echo 'fatal error: no device library' >&2; exit 1"
    if request.param == "at once":
        script(toolkit / "bin/hipcc", fails)
    else:
        script(tmp_path / "venv/bin/cmake", f'case "$*" in *GPU=hip*) {fails};; esac')


def test_a_toolkit_that_was_only_found_gives_its_message_and_the_cpu_module(broken, build):
    result, report = build()
    assert result.returncode == 0 and "no device library" in result.stderr
    assert report["gpu"] == "none" and "no device library" in report["why"]


def test_one_that_was_asked_for_fails_with_its_message(broken, build):
    result, report = build(BNKERNELS_GPU="hip")
    assert result.returncode == 1 and "no device library" in result.stderr and report is None


@pytest.mark.parametrize(
    "variables",
    [{"PYTORCH_ROCM_ARCH": "gfx942;amdgcnspirv"}, {"HIPFLAGS": "--offload-arch=amdgcnspirv"}],
)
def test_code_for_any_card_is_refused(toolkit, build, variables):
    result, report = build(BNKERNELS_GPU="hip", **variables)
    assert result.returncode == 1 and "amdgcnspirv is no target" in result.stderr and report is None


IN_A_CONTAINER = {"NVIDIA_PYTORCH_VERSION": "25.12"}


@pytest.mark.parametrize(
    ("visible", "variables", "wanted"),
    [
        ("9.0", IN_A_CONTAINER, [90]),
        ("", IN_A_CONTAINER, [75, 80, 86, 90, 100, 120]),
        ("9.0", IN_A_CONTAINER | {"TORCH_CUDA_ARCH_LIST": "8.0 9.0"}, [80, 90]),
        ("9.0", {}, [75, 80, 86, 90, 100, 120]),
    ],
)
def test_the_list_of_nvidias_containers(toolkit, build, tmp_path, visible, variables, wanted):
    script(tmp_path / "venv/bin/nvidia-smi", f"echo {visible}")
    variables = {"TORCH_CUDA_ARCH_LIST": "7.5 8.0 8.6 9.0 10.0 12.0+PTX"} | variables
    _, report = build(CUDACXX="nvcc", MAX_JOBS="16", **variables)
    assert report["targets"] == [*(f"{n}-real" for n in wanted), f"{wanted[-1]}-virtual"]
    assert "-DBNKERNELS_CUDA_THREADS=4" in (tmp_path / "cmake.log").read_text()


@pytest.mark.parametrize(
    ("visible", "asked", "wanted"),
    [
        ("9.0", "native", [90]),
        ("", "Ampere+Tegra;Hopper+PTX", [87, 90]),
        ("", "Volta Turing", [75]),
        ("6.1 8.0", "", [80]),
        ("12.0", "", [90]),
    ],
)
def test_any_name_of_torchs_and_cards_that_nvcc_lacks(
    toolkit, build, tmp_path, visible, asked, wanted
):
    script(tmp_path / "venv/bin/nvidia-smi", f"printf '%s\\n' {visible}")
    script(tmp_path / "nvcc", "printf 'compute_%s\\n' 75 80 87 90")
    _, report = build(CUDACXX=str(tmp_path / "nvcc"), TORCH_CUDA_ARCH_LIST=asked)
    assert report["targets"] == [*(f"{n}-real" for n in wanted), f"{wanted[-1]}-virtual"]


@pytest.mark.parametrize(("glibc", "nvcc"), [("2.9", "13.0"), ("2.41", "13.0"), ("2.42", "13.2")])
def test_the_nvcc_that_is_fetched_suits_glibc(monkeypatch, glibc, nvcc):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    monkeypatch.setattr("setuptools.setup", lambda **_: None)
    (package,) = runpy.run_path(str(ROOT / "setup.py"))["NVCC_PACKAGES"]
    assert package.endswith(f"=={nvcc}.*")


def test_the_torch_of_nvidias_containers_is_not_replaced():
    requirements = map(Requirement, importlib.metadata.requires("bnkernels"))
    (versions,) = (each.specifier for each in requirements if each.name == "torch")
    assert "2.10.0a0+b4e4ee81d3.nv25.12" in versions and "2.9.1" not in versions
