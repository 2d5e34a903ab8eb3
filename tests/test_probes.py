"""Each test breaks one thing that we assume of torch, and gets a right result and one warning."""

import contextlib
import copy
import ctypes
import pickle
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils import checkpoint

import bnkernels
from bnkernels import _torch
from bnkernels._conversion.fusion import plain
from bnkernels._probes import PROBES
from bnkernels._runtime import native
from cards import needs_a_card
from models import assert_same_state, assert_trains_alike, images, network, twins
from rebuilding import Use, memory_of


@pytest.fixture
def failing(monkeypatch):
    """A block in which that probe runs anew. It must fail, and one warning must name it."""

    @contextlib.contextmanager
    def block(name):
        vars(PROBES[name]).pop("failure", None)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                yield
        finally:
            vars(PROBES[name]).pop("failure", None)
        (warning,) = (str(each.message) for each in caught if "bnkernels" in str(each.message))
        assert f"fails the probe {name!r}" in warning

    return block


def test_this_torch_passes_them_all():
    failures = {name: probe.failure for name, probe in PROBES.items() if not probe.on_gpu}
    assert len(failures) == 8 and not any(failures.values()), failures


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_they_hold_whatever_the_callers_modes_and_defaults(request, dtype):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    for probe in (probe for probe in PROBES.values() if not probe.on_gpu):
        vars(probe).pop("failure", None)
        with torch.inference_mode(), torch.device("meta"), torch._subclasses.FakeTensorMode():
            assert probe.failure == ""


@pytest.mark.slow
def test_a_new_layout_of_a_tensors_object_does_not_break_the_import():
    code = """
import torch, warnings
from unittest import mock
with mock.patch.object(torch.Tensor, "_cdata", property(lambda _: 12345)):
    import bnkernels
from torch import nn
x, stock = torch.randn(4, 3), nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())
want = stock(x)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        torch.testing.assert_close(bnkernels.convert(stock, fuse=True)(x), want)
(warning,) = caught
assert "probe 'tensor layout'" in str(warning.message) and "laid out anew" in str(warning.message)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_c_function_with_another_meaning(failing, monkeypatch):
    functions = _torch.C_FUNCTIONS
    monkeypatch.setitem(functions, "storage_size", functions["data_ptr"])
    monkeypatch.delitem(native.backends, torch.device("cpu"), raising=False)
    with failing("tensor layout"):
        assert_trains_alike(*twins(fuse=True))
    del native.backends[torch.device("cpu")]


def test_a_node_that_saves_its_tensors_otherwise(failing, monkeypatch):
    ignored = property(lambda _: None, lambda *_: None)
    monkeypatch.setattr(torch.autograd.function.BackwardCFunction, "to_save", ignored, False)
    monkeypatch.delitem(native.backends, torch.device("cpu"), raising=False)
    with failing("autograd node"):
        assert_trains_alike(*twins(fuse=True))
    del native.backends[torch.device("cpu")]


def _another_closure(monkeypatch):
    twin = type(
        "Frame", (), {k: v for k, v in vars(checkpoint._CheckpointFrame).items() if callable(v)}
    )
    monkeypatch.setattr(checkpoint, "_CheckpointFrame", twin)


def _another_frame(monkeypatch):
    old = checkpoint.CheckpointFunction.backward
    new = types.FunctionType(old.__code__.replace(co_name="run_again"), old.__globals__)
    monkeypatch.setattr(checkpoint.CheckpointFunction, "backward", staticmethod(new))


@pytest.mark.parametrize("change", [_another_closure, _another_frame])
def test_checkpoints_that_cannot_be_found(cpu, failing, monkeypatch, change):
    def nested(x, reentrant):
        with save_on_cpu():
            return checkpoint.checkpoint(ours, x, use_reentrant=reentrant)

    change(monkeypatch)
    (ours, stock), x = twins(), images().requires_grad_()
    with failing("checkpoints"):
        for reentrant in (False, True):
            checkpoint.checkpoint(
                nested, x, reentrant, use_reentrant=reentrant
            ).sin().sum().backward()
            stock(x).sin().sum().backward()
    assert_same_state(ours, stock)


def _saved_after(write):
    """What the backward gets back of an output, and what it should."""
    unpacked = []
    with bnkernels.recompute():
        y = bnkernels.BatchNorm1d(3)(torch.randn(4, 3))
        loss = Use.apply(y, unpacked.append)
        bnkernels.BatchNorm1d(3)(torch.randn(4, 3))
        write(y.detach())
        want = y.detach().clone()
        del y
    loss.backward()
    return unpacked[0], want


def test_a_write_that_leaves_the_copy_on_write_state(cpu, failing, monkeypatch):
    def numpy(tensor):
        memory = (ctypes.c_float * tensor.numel()).from_address(torch._C._data_address(tensor))
        return np.asarray(memory)

    monkeypatch.setattr(torch.Tensor, "numpy", numpy)
    with failing("copy-on-write"):
        assert torch.equal(*_saved_after(lambda y: y.numpy().fill(3)))


def test_a_storage_that_does_not_count_its_tensors(cpu, failing, monkeypatch):
    monkeypatch.setattr(_torch, "uses_at", lambda _: 1)
    with failing("storage identity"):
        assert torch.equal(*_saved_after(lambda y: y.data.fill_(3)))


def test_nodes_that_are_numbered_otherwise(failing, monkeypatch):
    monkeypatch.setattr(_torch, "next_number", lambda: -1)
    with failing("node numbers"), bnkernels.recompute():
        y = torch.ones(3, requires_grad=True).exp()  # which saves its own output
        memory = memory_of(y)
    del y
    assert memory() is None


@needs_a_card
def test_a_cuda_allocator_that_cannot_be_mended(failing, monkeypatch):
    monkeypatch.setattr(_torch, "gpu_allocator", lambda: [0] * 5)
    with failing("record_stream"), bnkernels.recompute():
        y = bnkernels.BatchNorm1d(3).cuda()(torch.randn(4, 3, device="cuda"))
        loss, memory = Use.apply(y, id), memory_of(y)
        assert not _torch.is_copy_on_write(y)
    del y
    assert memory() is not None
    loss.backward()


@pytest.mark.parametrize("was_pickled", [False, True])
def test_a_forward_that_is_called_from_elsewhere(cpu, failing, monkeypatch, was_pickled):
    stored, x = pickle.dumps(bnkernels.convert(network(), recompute=True)), images()
    monkeypatch.setattr(nn.Module, "_call_impl", lambda module, *given: module.forward(*given))
    with failing("module frames"):
        model = (
            pickle.loads(stored) if was_pickled else bnkernels.convert(network(), recompute=True)
        )
        model(x)
        replica = copy.copy(model)
        replica._modules = {"0": nn.Identity()}
        assert replica(x) is x


def test_a_train_that_is_called_from_elsewhere(failing, monkeypatch):
    def train(module, mode=True):
        module.training = mode
        return [child.train(mode) for child in module.children()] and module

    monkeypatch.setattr(nn.Module, "train", train)
    model = bnkernels.freeze(network())
    with failing("module frames"):
        flags = {module: module.training for module in model.modules()}
        model.eval()
        for module, flag in flags.items():  # as Lightning ends a validation
            module.training = flag
    assert all(module.training for module in bnkernels.unfreeze(model).modules())


def test_a_new_kind_of_hook(cpu, failing, monkeypatch, request):
    class Pair(nn.Sequential):
        pass

    def register(module, hook):
        vars(module)["_newer_hook"] = hook

    def call(module, x, usual=nn.Module._call_impl):
        return vars(module).get("_newer_hook", lambda y: y)(usual(module, x))

    monkeypatch.setattr(plain, "_CALL", (nn.Module.__call__, call))  # as if it were torch's own
    request.addfinalizer(_torch.UNSEEN_HOOKS.clear)
    monkeypatch.setattr(nn.Module, "register_forward_late_hook", register, raising=False)
    monkeypatch.setattr(nn.Module, "_call_impl", call)
    stock = Pair(nn.BatchNorm2d(3), nn.ReLU()).double()
    stock[0].register_forward_late_hook(torch.neg)
    with failing("module hooks"):
        assert_trains_alike(*twins(stock, fuse=True))
