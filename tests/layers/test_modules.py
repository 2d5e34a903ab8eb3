import io
import itertools

import pytest
import torch
from torch import nn

import bnkernels
from oracle import assert_within

SHAPES = {"BatchNorm1d": (6, 3, 5), "BatchNorm2d": (6, 3, 4, 5), "BatchNorm3d": (4, 3, 2, 3, 4)}


def _pair(name="BatchNorm2d", device="cpu", **options):
    return [
        getattr(where, name)(3, device=device, dtype=torch.float64, **options)
        for where in (bnkernels, nn)
    ]


def _assert_same_steps(ours, stock, shape=SHAPES["BatchNorm2d"], device="cpu"):
    for training in (True, True, False):
        x = torch.randn(shape, dtype=torch.float64, device=device) + 1
        assert_within(ours.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("name", SHAPES)
def test_follows_stock_with_any_options(main_backend, name):
    for momentum, affine, track in itertools.product([0.3, None], [True, False], [True, False]):
        layers = _pair(
            name, main_backend.device, momentum=momentum, affine=affine, track_running_stats=track
        )
        assert isinstance(layers[0], getattr(nn, name))
        assert repr(layers[0]) == f"bnkernels.{layers[1]}"
        _assert_same_steps(*layers, SHAPES[name], main_backend.device)


@pytest.mark.parametrize(
    "change",
    [
        {"track_running_stats": False},
        {"running_mean": None, "running_var": None},
        {"num_batches_tracked": None},
        {"num_batches_tracked": None, "momentum": None},
        {"momentum": 1},
        {"eps": 0.5},
        {"bias": None},
    ],
    ids=str,
)
def test_attributes_are_read_on_every_call(cpu, change):
    layers = _pair()
    _assert_same_steps(*layers)
    for layer, (name, value) in itertools.product(layers, change.items()):
        setattr(layer, name, value)
    _assert_same_steps(*layers)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has bias= from 2.13")
def test_without_a_bias(cpu):
    _assert_same_steps(*_pair(bias=False))


def test_an_empty_batch_is_counted_as_stock_counts_it():
    layers = _pair()
    for layer in layers:
        layer(torch.empty(0, 3, 2, 2, dtype=torch.float64))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_load_both_ways(cpu, order):
    source, target = layers = _pair()[::order]
    source(torch.randn(4, 3, 2, 2, dtype=torch.float64))
    nn.init.normal_(source.weight)
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    _assert_same_steps(*layers)


def test_a_state_dict_from_before_the_counter_loads():
    old = {
        name: value + 1
        for name, value in nn.BatchNorm2d(3).state_dict().items()
        if "num" not in name
    }
    layer = bnkernels.BatchNorm2d(3)
    layer.load_state_dict(old)
    assert (layer.running_var == 2).all() and layer.num_batches_tracked == 0


def test_options_reach_the_kernel_and_the_repr(cpu):
    layer = bnkernels.BatchNorm2d(3, activation="relu", variant="spatial_reduction")
    x = torch.randn(4, 3, 5, 5)
    assert_within(layer(x, -x), (nn.BatchNorm2d(3)(x) - x).relu())
    assert cpu.calls[0].splits > 1 and repr(layer).endswith(
        "activation='relu', variant='spatial_reduction')"
    )
