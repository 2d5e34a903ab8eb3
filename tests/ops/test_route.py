"""One function decides every call's route, and the native fast path never disagrees with it."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from bnkernels._call import Call
from bnkernels._layers import layer as layer_module
from bnkernels._ops import fast_path, route
from bnkernels._runtime import native
from models import assert_trains_alike, twins


class Tagged(torch.Tensor):
    pass


@contextlib.contextmanager
def _without_kernels():
    with mock.patch.dict(native.backends, {torch.device("cpu"): "a test says so"}):
        yield


def _same(tensor):
    return tensor


# What surrounds the call, what becomes of its input and of its weight, and any other route.
CASES = {
    "plain": (contextlib.nullcontext, _same, _same, None),
    "parameters": (contextlib.nullcontext, nn.Parameter, nn.Parameter, None),
    "inference mode": (torch.inference_mode, _same, _same, None),
    "empty": (contextlib.nullcontext, lambda t: t[:0], _same, route.EMPTY),
    "meta": (contextlib.nullcontext, lambda t: t.to("meta"), _same, route.STOCK),
    "sparse": (contextlib.nullcontext, torch.Tensor.to_sparse, _same, route.HANDED_OVER),
    "input's class": (contextlib.nullcontext, Tagged, _same, route.WRAPPED),
    "weight's class": (contextlib.nullcontext, _same, Tagged, route.WRAPPED),
    "no kernels": (_without_kernels, _same, _same, route.HANDED_OVER),
    "dispatch mode": (lambda: FlopCounterMode(display=False), _same, _same, route.KERNELS),
    "forward mode": (forward_ad.dual_level, _same, _same, route.TRANSFORMED),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fast_path_takes_exactly_the_calls_with_no_detour(watched, case):
    around, of_input, of_weight, kind = CASES[case]
    x, weight = of_input(torch.randn(4, 3)), of_weight(torch.ones(3))
    with around():
        decided = route.route_of((x, weight))
        taken = fast_path.run(Call(weight), x, None)
    assert decided.name == (kind or route.KERNELS)
    assert (taken is not None) == (kind is None) == bool(watched.calls)


def test_an_ordinary_step_is_one_native_run_in_each_direction(cpu, monkeypatch):
    monkeypatch.setattr(layer_module, "normalise", None)  # and so any Python after `forward`
    for layer in (bnkernels.BatchNorm2d(3), bnkernels.SyncBatchNorm(3).eval()):
        cpu.calls.clear()
        layer(torch.randn(4, 3, 2, 2)).backward(torch.randn(4, 3, 2, 2))
        assert [call.backward for call in cpu.calls] == [False, True]


def test_a_layer_is_read_as_stock_reads_it_after_each_change(cpu):
    """Each state lasts for enough calls to be remembered."""
    ours, stock = twins(nn.BatchNorm1d(3).double())
    absences = [[], ["running_mean", "running_var"], ["num_batches_tracked"], ["weight"]]
    x = torch.randn(6, 3, dtype=torch.float64)
    for training, tracks, momentum, absent in itertools.product(
        (True, False), (True, False), (0.3, None), absences
    ):
        results = []
        for layer in (ours, stock):
            layer.training, layer.track_running_stats, layer.momentum = training, tracks, momentum
            before = {name: getattr(layer, name) for name in absent}
            for name in absent:
                setattr(layer, name, None)
            results.append([*(layer(x * n) for n in (1, 2, 3)), layer.state_dict()])
            for name, tensor in before.items():
                setattr(layer, name, tensor)
        torch.testing.assert_close(*results)
    assert len(cpu.calls) == 32 * 3


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def _as_buffer(layer):
    weight = layer.weight.detach()
    del layer.weight
    layer.register_buffer("weight", weight * 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.custom_from_mask(layer, "weight", torch.tensor([1, 0, 1])),
        lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
        lambda layer: vars(layer).update(weight=torch.full([3], 5.0, dtype=torch.float64)),
        lambda layer: setattr(
            layer, "__class__", type("Own", (type(layer),), {"weight": property(lambda s: s.bias)})
        ),
        _as_buffer,
    ],
    ids=["pruned", "parametrized", "attribute", "property", "buffer"],
)
def test_a_weight_that_is_no_plain_parameter(cpu, change):
    layers = twins(nn.BatchNorm2d(3).double())
    for layer in layers:
        nn.init.constant_(layer.bias, 0.5)
        change(layer)
    assert_trains_alike(*layers)
