"""Tensor subclasses that only carry metadata run our kernels. Any other goes to PyTorch."""

import contextlib
import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bnkernels
from cells import with_forward
from models import assert_same_state, images, twins
from oracle import assert_within
from packages import needs
from rebuilding import check_rebuilt, forwards


class Tagged(torch.Tensor):
    pass


class Counting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def _meta_tensor(x, name="input"):
    data = importlib.import_module("monai.data")
    samples = [data.MetaTensor(each, meta={"name": f"{name} {i}"}) for i, each in enumerate(x)]
    return data.list_data_collate(samples)


def _image(x, _=None):
    return importlib.import_module("torchvision.tv_tensors").Image(x)


KINDS = {"own": lambda x, _=None: x.as_subclass(Tagged), "monai": _meta_tensor, "tv": _image}


EACH_KIND = ["own", pytest.param("monai", marks=needs("monai"))]
EACH_KIND += [pytest.param("tv", marks=needs("torchvision"))]


def _plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def _assert_same(got, want):
    assert type(got) is type(want)
    assert repr(vars(got)) == repr(vars(want))
    assert_within(_plain(got), _plain(want))


@pytest.mark.parametrize("kind", EACH_KIND)
def test_a_model_is_fused_and_recomputed(cpu, kind):
    (ours, stock), x = twins(fuse=True, recompute=True), images()
    copy.deepcopy(ours)(x).sum().backward()
    of_plain = [*cpu.calls]
    cpu.calls.clear()
    outputs = [model(KINDS[kind](x)) for model in (ours, stock)]
    for output in outputs:
        output.sin().sum().backward()
    _assert_same(*outputs)
    assert_same_state(ours, stock)
    assert cpu.calls == of_plain and forwards(cpu) > 4


@pytest.mark.parametrize("kind", EACH_KIND)
def test_an_output_is_freed_and_rebuilt(main_backend, kind):
    layer = bnkernels.BatchNorm2d(3, activation="silu").to(main_backend.device)
    x = KINDS[kind](images(dtype=torch.float32)).to(main_backend.device)
    check_rebuilt(lambda: layer(x))


class Adds(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.block = with_forward(f"x, r = x\ny = self.bn(x)\n{spelling}\nreturn self.relu(y)")

    def forward(self, *pair):
        return self.block(pair)


@pytest.mark.parametrize("spelling", ["y = y + r", "y = r + y", "y += r", "y.add_(r)"])
@pytest.mark.parametrize("wraps", [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("kind", EACH_KIND)
def test_an_add_gives_the_type_and_metadata_that_stock_does(cpu, kind, wraps, spelling):
    pair = [KINDS[kind](images(), n) if w else images() for n, w in zip(("x", "r"), wraps)]
    _assert_same(*(model(*pair) for model in twins(Adds(spelling), fuse=True)))
    assert cpu.calls[0].has_residual


@needs("torchvision")
def test_torchvisions_tensors_stay_wrapped_if_it_is_told_so(cpu):
    with importlib.import_module("torchvision.tv_tensors").set_return_type("TVTensor"):
        x = _image(images())
        got, want = (model(x) for model in twins(fuse=True))
    assert type(got) is type(want) is type(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_whose_repeat_sees_plain_tensors(cpu, reentrant):
    (ours, stock), x = twins(fuse=True), images().as_subclass(Tagged).requires_grad_()
    checkpoint(ours, x, use_reentrant=reentrant).sin().sum().backward()
    stock(x).sin().sum().backward()
    assert_same_state(ours, stock)


def test_parameters_buffers_and_gradients_of_a_subclass(cpu):
    class Marked(nn.Parameter):
        pass

    layers = twins(nn.BatchNorm2d(3).double())
    x, grad, outputs = images(), images().as_subclass(Tagged), []
    for layer in layers:
        layer.weight, layer.running_var = (
            Marked(layer.weight.data),
            layer.running_var.as_subclass(Tagged),
        )
        outputs.append(layer(x))
        torch.autograd.backward(_plain(outputs[-1]), grad)
    _assert_same(*outputs)
    assert_same_state(*layers)
    assert [call.backward for call in cpu.calls] == [False, True]


@pytest.mark.parametrize(
    "around", [torch.inference_mode, lambda: torch.device("cpu"), contextlib.nullcontext]
)
def test_the_functions(cpu, around):
    x = images().as_subclass(Tagged)
    want = F.batch_norm(x, None, None, training=True)
    with around():
        got = bnkernels.batch_norm(x, None, None, training=True)
        bare, mean, invstd = bnkernels.batch_norm_forward(x, None, None)
        assert type(bnkernels.batch_norm_backward(x, x, None, mean, invstd)[0]) is Tagged
    _assert_same(got, want), _assert_same(bare, want)
    assert len(cpu.calls) == 3


def test_a_subclass_that_adds_in_its_own_way_is_served_but_not_fused(cpu):
    class Doubling(torch.Tensor):
        def __iadd__(self, other):
            return self + 2 * other

    x = images().as_subclass(Doubling)
    _assert_same(*(model(x) for model in twins(fuse=True)))
    assert [call.activation for call in cpu.calls] == [None] * 4


def test_any_other_goes_to_pytorch_and_the_warning_has_the_way_out(watched):
    x = torch.randn(6, 5)
    with pytest.warns(UserWarning, match=r"Counting is a subclass.*as_subclass\(torch.Tensor\)"):
        y = bnkernels.batch_norm(x.as_subclass(Counting), None, None, training=True)
    assert type(y) is Counting and torch.equal(y, F.batch_norm(x, None, None, training=True))
    assert not watched.calls


def test_under_the_compiler_a_subclass_goes_to_pytorch(watched):
    x = images().as_subclass(Tagged)
    ours, stock = twins(fuse=True)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="Tagged is a subclass of Tensor, under torch.compile"):
        _assert_same(torch.compile(ours, backend="eager", fullgraph=True)(x), stock(x))
