"""The layers take the odd states that stock's take, and distrust what a hook gives back."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from models import assert_same_state, assert_trains_alike, images, network, twins
from oracle import LAYOUTS, assert_within, in_layout

ROUTES = {"eager": contextlib.nullcontext, "observed": lambda: FlopCounterMode(display=False)}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


@routes
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize(
    "counter",
    [torch.tensor(2), torch.tensor(2.5), torch.tensor([2]).int(), torch.tensor(2.0).bfloat16()],
    ids=str,
)
def test_a_counter_of_any_type_counts_and_advances_its_version(cpu, route, momentum, counter):
    stock = nn.BatchNorm2d(3, momentum=momentum).double()
    stock.num_batches_tracked = counter.clone()
    ours, stock = twins(stock)
    version = ours.num_batches_tracked._version
    with route():
        assert_trains_alike(ours, stock)
    assert ours.num_batches_tracked._version >= version + 3


def test_a_model_that_was_cast_by_type(main_backend):
    ours, stock = twins(network(), fuse=True)
    for model in (ours, stock):
        model.type(torch.FloatTensor).to(main_backend.device)
    inputs = lambda: images(dtype=torch.float32).to(main_backend.device)  # noqa: E731
    assert_trains_alike(ours, stock, inputs, bound=1e-4)


def test_a_counter_that_cannot_count_is_refused_first(watched):
    layer = bnkernels.BatchNorm1d(3)
    layer.num_batches_tracked = torch.tensor(False)
    with pytest.raises(RuntimeError, match=r"num_batches_tracked.*bool"):
        layer(torch.randn(4, 3))
    assert not watched.calls and not layer.running_mean.any()


@routes
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
@pytest.mark.parametrize(("channels", "shape"), [(3, (1, 3, 1, 1)), (3, (3, 1)), (1, ())])
def test_extra_axes(cpu, route, name, channels, shape):
    ours, plain = (bnkernels.BatchNorm2d(channels).double() for _ in range(2))
    getattr(ours, name).data = getattr(ours, name).data.view(shape)
    x = images()[:, :channels]
    with route():
        for training in (True, False):
            got, want = (layer.train(training)(x) for layer in (ours, plain))
            got.sin().sum().backward(), want.sin().sum().backward()
            assert torch.equal(got, want)
    assert ours.weight.grad.shape == ours.weight.shape and getattr(ours, name).shape == shape
    for got, want in zip(*([m.weight.grad, m.bias.grad, *m.buffers()] for m in (ours, plain))):
        assert torch.equal(got.flatten(), want.flatten())


def _strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


HOOKS = {
    "cast and cast back": lambda t: t.double().float(),
    "strided": _strided,
    "contiguous": lambda t: t.contiguous(),
    "channels-last": lambda t: in_layout(t, "nhwc") if t.ndim == 4 else t,
}


@routes
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives")
def test_saved_tensors_may_come_back_in_another_form(cpu, route, hook, layout):
    x = in_layout(torch.randn(4, 3, 6, 6), layout)
    for create_graph in (False, True):
        grads = []
        for model in twins(nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()), fuse=True):
            with route(), saved_tensors_hooks(lambda t: t.detach(), HOOKS[hook]):
                y = model(leaf := x.clone().requires_grad_())
            leaves = leaf, *model.parameters()
            grads.append(torch.autograd.grad(y, leaves, x.cos(), create_graph=create_graph))
        for got, want in zip(*grads):
            assert_within(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_hook_that_rounds_everything_does_not_scramble_the_bits(main_backend, dtype):
    x, grads = torch.randn(4, 3, 6, 6, device=main_backend.device), []
    stock = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).to(x.device)
    for model in twins(stock, fuse=True):
        with saved_tensors_hooks(lambda t: (t.to(dtype), t.dtype), lambda p: p[0].to(p[1])):
            y = model(x)
        for keep in (True, False):
            grads += torch.autograd.grad(y, model[0].bias, (y > 0.1) * x.cos(), retain_graph=keep)
        assert model is stock or y.grad_fn.state.bits is None
    assert_within(torch.stack(grads[:2]), torch.stack(grads[2:]))


def test_bits_that_come_back_short_are_named(cpu):
    y = bnkernels.BatchNorm1d(3, activation="relu")(torch.randn(64, 3))
    y.grad_fn._raw_saved_tensors[2].register_hooks(lambda t: t[:-1], lambda t: t)
    with pytest.raises(RuntimeError, match="bits came back as"):
        y.sum().backward()


SPOILS = {"shorter": lambda t: t[:-1], "moved": lambda t: t.to("meta")}


@pytest.mark.parametrize(("index", "name"), list(enumerate(["input", "weight"])))
@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives")
def test_one_that_cannot_be_used_is_named(cpu, index, name, spoil, create_graph):
    numbers = itertools.count()
    with saved_tensors_hooks(
        lambda t: SPOILS[spoil](t) if next(numbers) == index else t, lambda t: t
    ):
        y = (layer := bnkernels.BatchNorm1d(3, activation="relu"))(torch.randn(64, 3))
    with pytest.raises(RuntimeError, match=name):
        torch.autograd.grad(y.sum(), layer.weight, create_graph=create_graph)


@pytest.mark.parametrize("observed", ["forward", "backward"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("training", [True, False])
def test_a_checkpoint_may_recompute_on_the_other_route(main_backend, observed, layout, training):
    models = twins(network().to(main_backend.device).train(training), fuse=True)
    x = in_layout(images(), layout).to(main_backend.device)
    around = {
        name: ROUTES["observed" if name == observed else "eager"]
        for name in ("forward", "backward")
    }
    with around["forward"]():
        y = checkpoint(models[0], x, use_reentrant=False)
    with around["backward"]():
        y.sin().sum().backward()
    models[1](x).sin().sum().backward()
    assert_same_state(*models)
