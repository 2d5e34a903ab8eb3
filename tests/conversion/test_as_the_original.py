"""A converted layer obeys what its original would."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import bnkernels
from models import assert_trains_alike, images, network
from oracle import assert_within


class Subclass(nn.BatchNorm2d):
    pass


def _doubling(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    "place",
    [
        (nn.BatchNorm2d, "forward"),
        (_BatchNorm, "forward"),
        (Subclass, "forward"),
        (F, "batch_norm"),
    ],
    ids=["class", "base", "subclass", "function"],
)
def test_a_patch_runs(watched, monkeypatch, caplog, place, fuse, converts_first):
    stock = network()
    stock[1].__class__ = Subclass if place[0] is Subclass else nn.BatchNorm2d
    torch.compiler.reset()
    ours = copy.deepcopy(stock)
    if converts_first:
        bnkernels.convert(ours, fuse=fuse)
    with monkeypatch.context() as patches, caplog.at_level(logging.WARNING, "bnkernels"):
        patches.setattr(*place, _doubling(getattr(*place)))
        if not converts_first:
            bnkernels.convert(ours, fuse=fuse)
        assert_trains_alike(ours, stock)
        x = images()
        if place[0] is not Subclass:  # whose forward torch.fx would trace, and fail in
            assert_within(torch.fx.symbolic_trace(ours)(x), stock(x))
        if place[0] is not F:  # the compiler knows that function by its name
            assert_within(torch.compile(ours, backend="eager", fullgraph=True)(x), stock(x))
    assert "was replaced" in caplog.text or "has its own forward" in caplog.text
    assert bool(watched.calls) == (place[0] is Subclass)
    assert_trains_alike(ours, stock)
    assert watched.calls


@pytest.mark.parametrize("make", [bnkernels.BatchNorm2d, lambda c: bnkernels.convert(Subclass(c))])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("activation", nn.ReLU()),
        ("activation", F.relu),
        ("activation", "tanh"),
        ("negative_slope", float("nan")),
        ("negative_slope", nn.Parameter(torch.ones(3))),
        ("variant", nn.Identity()),
    ],
)
def test_a_bad_option_gets_the_constructors_error(make, name, value):
    with pytest.raises((ValueError, TypeError)) as wanted:
        bnkernels.BatchNorm2d(3, **{name: value})
    layer = make(3)
    with pytest.raises(wanted.type) as got:
        setattr(layer, name, value)
    assert str(got.value) == str(wanted.value) and getattr(layer, name) is not value


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("cls", [Subclass, nn.LazyBatchNorm2d])
def test_a_reverted_subclass_stays_synchronised(watched, cls, activation):
    layer, x = cls(3) if cls is Subclass else cls(), images(dtype=torch.float32)
    bnkernels.convert(layer, sync=True).activation = activation
    want = F.batch_norm(x, None, None, training=True)
    layer = copy.deepcopy(bnkernels.revert(layer)) if cls is Subclass else bnkernels.revert(layer)
    assert_within(layer(x), want.relu() if activation else want)
    assert isinstance(layer, nn.SyncBatchNorm) and isinstance(layer, Subclass) == (cls is Subclass)
    assert not watched.calls
    assert not isinstance(bnkernels.convert(layer), bnkernels.SyncBatchNorm)


def test_eager_quantisation_says_to_revert_first():
    quantisation = pytest.importorskip("torch.ao.quantization")

    def quantised(model):
        model.eval().qconfig = quantisation.default_qconfig
        (model := quantisation.prepare(model))(x)
        return quantisation.convert(model)(x)

    model, x = nn.Sequential(quantisation.QuantStub(), nn.BatchNorm2d(3)), images().float()
    with pytest.raises(NotImplementedError, match=r"revert\(model\) before quantising"):
        quantised(bnkernels.convert(model))
    assert quantised(bnkernels.revert(bnkernels.freeze(model))).is_quantized
