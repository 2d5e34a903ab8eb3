"""A remembered verdict is used for as long as its module stays the same, and no longer."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import bnkernels
from bnkernels._runtime.verdicts import remembered
from models import assert_trains_alike, images, twins


class Own(nn.ReLU):
    pass


def _asking(module, *constants, verdict=lambda *_: True, **options):
    """A function that asks often enough for the verdict to be kept, and counts the decisions."""
    decisions = []
    ask = remembered(lambda *given: decisions.append(0) or verdict(*given), **options)

    def count():
        decisions.clear()
        for _ in range(5):
            ask(module, *constants)
        return len(decisions)

    assert count() > 0
    return count


CHANGES = {
    "an attribute": lambda m, _: setattr(m, "inplace", True),
    "through its dictionary": lambda m, _: vars(m).update(other=1),
    "a new dictionary": lambda m, _: setattr(m, "__dict__", dict(vars(m))),
    "a hook": lambda m, _: m.register_forward_hook(print),
    "a parameter": lambda m, _: m._parameters.update(weight=None),
    "a child": lambda m, _: m.add_module("child", nn.Identity()),
    "its class": lambda m, _: setattr(m, "__class__", nn.ReLU),
    "a method": lambda _, patch: patch.setattr(Own, "forward", print),
    "a base's method": lambda _, patch: patch.setattr(nn.Module, "__call__", print),
    "a function": lambda _, patch: patch.setattr(F, "relu", print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_is_decided_again_after_a_change_and_only_then(monkeypatch, change):
    decisions = _asking(module := Own())
    assert decisions() == 0
    CHANGES[change](module, monkeypatch)
    assert [decisions() > 0, decisions()] == [True, 0]


def test_an_assignment_in_a_hot_loop_is_seen():
    """Python specialises it, and then writes straight into the object."""

    class Plain:
        pass

    read, owner = remembered(getattr), Plain()
    for number in range(300):
        owner.value = number
        assert [read(owner, "value") for _ in range(4)] == [number] * 4


def test_what_could_change_unseen_is_not_kept():
    assert _asking(Own(), only_if=lambda _: False)() == 5
    assert _asking(Own(), verdict=lambda _: [])() == 5
    assert _asking(Own(), [])() == 5


def test_a_new_module_at_the_address_of_an_old_one():
    read = remembered(getattr)
    for number in range(50):
        module = nn.LeakyReLU(float(number))
        assert [read(module, "negative_slope") for _ in range(4)] == [number] * 4


def test_it_keeps_no_module_and_no_tensor_alive(cpu):
    model = twins(fuse=True, recompute=True)[0]
    weight_norm(model[0])  # whose new class refers to it
    for _ in range(4):
        model(images()).sum().backward()
    layer = next(m for m in model.modules() if isinstance(m, bnkernels.BatchNorm2d))
    mean, layer.running_mean = weakref.ref(layer.running_mean), layer.running_mean.clone()
    parts = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
    assert mean() is None
    del model, layer
    gc.collect()
    gc.collect()  # a class goes only after its instances
    assert not any(part() is not None for part in parts)


def _number_in_a_tensor(layer):
    layer.eps = torch.tensor(0.5, dtype=torch.float64)
    return lambda: layer.eps.mul_(2)


def _number_in_a_property(layer):
    values = [0.5]
    layer.__class__ = type("Own", (type(layer),), {"momentum": property(lambda _: values[-1])})
    return lambda: values.append(0.9)


def _new_weight(layer):
    return lambda: setattr(layer, "weight", nn.Parameter(layer.weight.detach() * 3))


@pytest.mark.parametrize("prepare", [_number_in_a_tensor, _number_in_a_property, _new_weight])
@pytest.mark.parametrize("stock", [nn.BatchNorm2d(3), nn.InstanceNorm2d(3, 1e-5, 0.1, True, True)])
def test_a_layer_follows_a_change_after_many_calls(cpu, stock, prepare):
    layers = twins(copy.deepcopy(stock).double())
    x = images()
    for layer in layers:
        change = prepare(layer)
        for _ in range(4):
            layer(x)
        change()
    assert_trains_alike(*layers)
