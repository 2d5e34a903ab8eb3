"""`ghost_size` on the layers and in `convert`, beside a loop of stock calls."""

import copy
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import bnkernels
from models import assert_trains_alike, in_ghosts
from oracle import assert_within


def _rows(batch):
    return torch.randn(batch, 3, dtype=torch.float64) + torch.arange(batch)[:, None]


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("tracks", [True, False])
def test_any_batch_matches_a_loop(cpu, momentum, tracks):
    options = {"momentum": momentum, "track_running_stats": tracks, "dtype": torch.float64}
    ours = bnkernels.BatchNorm1d(3, ghost_size=4, **options)
    loop = in_ghosts(nn.BatchNorm1d(3, **options), 4)
    for batch, training in itertools.product(range(2, 18), (True, False)):
        x = _rows(batch)
        assert_within(ours.train(training)(x), loop.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), loop.state_dict())


def test_it_shows_and_can_be_changed(cpu):
    layer, x = bnkernels.BatchNorm1d(3, ghost_size=np.int64(4)).double(), _rows(12)
    assert repr(layer).endswith("ghost_size=4)") and type(layer.ghost_size) is int
    assert "ghost batches of 4" in str(bnkernels.summary(nn.Sequential(layer)))
    for layer.ghost_size in (4, 6, None, 2**40):
        loop = in_ghosts(nn.BatchNorm1d(3).double(), layer.ghost_size or 12)
        assert_within(layer(x), loop(x))


@pytest.mark.parametrize("size", [0, -2, 2.0, True, "4", torch.tensor(4), 2**63], ids=repr)
def test_a_size_that_is_no_positive_integer(size):
    model, layer = nn.Sequential(nn.BatchNorm1d(3)), bnkernels.BatchNorm1d(3, ghost_size=2)
    for call in (
        lambda: bnkernels.BatchNorm1d(3, ghost_size=size),
        lambda: setattr(layer, "ghost_size", size),
        lambda: bnkernels.batch_norm(_rows(8), None, None, training=True, ghost_size=size),
        lambda: bnkernels.convert(model, ghost_size=size),
        lambda: bnkernels.explain((8, 3), ghost_size=size),
    ):
        with pytest.raises(ValueError, match="ghost_size must be a positive integer"):
            call()
    assert type(model[0]) is nn.BatchNorm1d and layer.ghost_size == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (None, {"sync": True, "ghost_size": 2}),
        ({"sync": True}, {"ghost_size": 2}),
        ({"ghost_size": 2}, {"sync": True}),
    ],
    ids=str,
)
def test_it_excludes_sync(first, second):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3))
    if first:
        bnkernels.convert(model[1], **first)
    before = repr(model)
    with pytest.raises(ValueError, match="ghost_size cannot be used with sync"):
        bnkernels.convert(model, **second)
    assert repr(model) == before
    with pytest.raises(ValueError, match="ghost_size cannot be used with sync"):
        bnkernels.SyncBatchNorm(3).ghost_size = 2


@pytest.mark.parametrize("shape", [(8, 3), (8, 3, 1)], ids=str)
def test_a_segment_with_one_value_for_each_channel(shape):
    layer = bnkernels.BatchNorm1d(3, ghost_size=1)
    with pytest.raises(ValueError, match="with ghost_size=1, each sample has statistics"):
        layer(torch.randn(shape))
    assert layer.num_batches_tracked == 0 and not layer.running_mean.any()
    assert layer.eval()(torch.randn(shape)).shape == shape


def _models(**options):
    norm = nn.BatchNorm1d(3, momentum=None)
    stock = nn.Sequential(nn.Linear(3, 3, bias=False), norm, nn.ReLU()).double()
    ours = bnkernels.convert(copy.deepcopy(stock), ghost_size=4, **options)
    return ours, in_ghosts(stock, 4)


@pytest.mark.parametrize("fuse", [False, True])
def test_convert(cpu, fuse):
    assert_trains_alike(*_models(fuse=fuse), lambda: _rows(14))
    assert {call.relu for call in cpu.calls} == {fuse}


def test_a_lazy_layer(cpu):
    ours = bnkernels.convert(nn.LazyBatchNorm1d(dtype=torch.float64), ghost_size=4)
    x, loop = _rows(14), in_ghosts(nn.BatchNorm1d(3).double(), 4)
    for _ in range(2):
        assert_within(ours(x), loop(x))


@pytest.mark.parametrize("fuse", [False, True])
def test_revert_keeps_the_behaviour_with_stock_operations(watched, fuse):
    ours, stock = _models(fuse=fuse)
    torch.save(bnkernels.revert(ours), file := io.BytesIO())
    reverted = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_trains_alike(reverted, stock, lambda: _rows(14))
    assert not watched.calls and "ghost_size=4" in repr(reverted)
    assert_trains_alike(bnkernels.convert(reverted), stock, lambda: _rows(14))
    assert watched.calls


def test_revert_keeps_an_activation_and_a_residual_too(cpu):
    layer, x = bnkernels.BatchNorm1d(3, activation="relu", ghost_size=4).double(), _rows(9)
    want = layer(x, x.sin())
    assert_within(bnkernels.revert(layer)(x, x.sin()), want)
    assert len(cpu.calls) == 1


def test_a_frozen_layer_uses_its_running_statistics(cpu):
    ours, stock = _models()
    x = _rows(14)
    assert_within(bnkernels.freeze(ours).train()(x), stock.eval()(x))
