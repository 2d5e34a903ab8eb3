"""A GPU module that cannot serve a card is found out before it is loaded."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import bnkernels
from bnkernels._dispatch import CARDS
from bnkernels._runtime import gpu_build, native
from oracle import assert_within

CUDA = {"gpu": "cuda", "targets": ["80-real", "90-real", "90-virtual"]}
HIP = {"gpu": "hip", "hip_version": 6, "targets": ["gfx90a:xnack-", "gfx942", "gfx11-generic"]}


@pytest.fixture
def probe(monkeypatch):
    """The back end for a made-up card and build, and the calls that reached the module."""

    def probe(build, card, runtime=None):
        asked = []
        module = SimpleNamespace(
            backend=native._cpu.backend, describe=lambda i: asked.append(i) or CARDS["sm_90"]
        )
        major, minor = card if isinstance(card, tuple) else (9, 0)
        properties = SimpleNamespace(gcnArchName=card, major=major, minor=minor)
        monkeypatch.setitem(sys.modules, "bnkernels._gpu", module)
        monkeypatch.setattr(gpu_build, "report", lambda: build)
        monkeypatch.setattr(torch.version, "hip", runtime)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        return native._find(torch.device("cuda", 1)), asked

    return probe


@pytest.mark.parametrize(
    "case",
    [
        (CUDA, (8, 0)),
        (CUDA, (8, 9)),
        (CUDA, (12, 0)),
        (HIP, "gfx942:sramecc+:xnack-", "6.4.43482-0f2d60242"),
        (HIP, "gfx90a:sramecc+:xnack-", "6.2.41133"),
        (HIP, "gfx1151", "6.4.0"),
    ],
)
def test_a_card_with_code_is_served(probe, case):
    backend, asked = probe(*case)
    assert isinstance(backend, native.GpuBackend) and asked == [1]


@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ((CUDA, (7, 5)), "TORCH_CUDA_ARCH_LIST=7.5"),
        (({**CUDA, "targets": ["86-real", "120-virtual"]}, (8, 0)), "TORCH_CUDA_ARCH_LIST=8.0"),
        (({**CUDA, "targets": ["86-real", "120-virtual"]}, (9, 0)), "TORCH_CUDA_ARCH_LIST=9.0"),
        ((HIP, "gfx1201", "6.4.0"), "PYTORCH_ROCM_ARCH=gfx1201"),
        ((HIP, "gfx90a:sramecc+:xnack+", "6.4.0"), "PYTORCH_ROCM_ARCH=gfx90a"),
        ((HIP, "gfx942", "7.0.51831"), "ROCM_PATH set to a ROCm 7 toolkit"),
        ((CUDA, "gfx942", "7.0.51831"), "BNKERNELS_GPU=hip"),
    ],
)
def test_otherwise_pytorch_serves_it_after_one_warning_with_the_fix(probe, monkeypatch, case, fix):
    reason, asked = probe(*case)
    assert not asked
    monkeypatch.setitem(native.backends, torch.device("cpu"), reason)
    x, layer = torch.randn(4, 3), bnkernels.BatchNorm1d(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(x)
        assert_within(layer(x), torch.nn.BatchNorm1d(3)(x))
    assert len(caught) == 1 and fix in str(caught[0].message)
