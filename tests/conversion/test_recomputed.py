"""convert(recompute=True)."""

import copy
import inspect
import io
import pickle
import pkgutil
import threading

import pytest
import torch
from torch import nn

import bnkernels
from bnkernels import _torch
from models import assert_same_state, assert_trains_alike, images, network, twins
from oracle import assert_within
from packages import needs_torchscript
from processes import in_processes
from rebuilding import assert_identical, forwards


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.hooks = network(), []

    def forward(self, x: torch.Tensor, scale: float = 1.0):
        if not (torch.jit.is_scripting() or torch.compiler.is_compiling()):
            self.look()
        return self.body(x) * (scale if self.training else 2.0)

    @torch.jit.unused
    def look(self):
        self.hooks.append(_torch.top_hooks(False) is not None)

    def another(self):
        return type(self)()  # so it cannot be given a generated class


def _rebuilds(backend, model):
    loss = model(images()).sum()
    backend.calls.clear()
    loss.backward()
    return forwards(backend)


def test_it_is_the_block_around_each_forward(cpu):
    stock, x = Net(), images()
    ours, by_hand = (twins(stock, fuse=True, recompute=r)[0] for r in (True, False))
    with bnkernels.recompute():
        by_hand(x).sum().backward()
    ours(x).sum().backward()
    assert_identical(ours, by_hand)
    assert _rebuilds(cpu, ours) == _rebuilds(cpu, ours.forward) == 2
    assert _rebuilds(cpu, by_hand) == 0 and type(ours) is Net
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)


def _safely_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    with torch.serialization.safe_globals([*map(pkgutil.resolve_name, names)]):
        return torch.load(file, weights_only=True)


def _replica(model):
    """As DataParallel makes them."""
    replica = model._replicate_for_data_parallel()
    replica._parameters = dict(model._parameters)
    replica._modules = {name: child and _replica(child) for name, child in model._modules.items()}
    return replica


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _safely_loaded, _replica],
)
def test_a_copy_recomputes_and_runs_its_own_forward(cpu, duplicate):
    ours, stock = twins(Net(), fuse=True, recompute=True)
    other, x = duplicate(ours), images()
    other.training = stock.training = False
    assert_within(other(x), stock(x))
    assert _rebuilds(cpu, other) == 2 and ours.training


def test_converting_again_keeps_it_and_reverting_ends_it(cpu):
    ours, stock = twins(recompute=True)
    bnkernels.convert(bnkernels.convert(ours, fuse=True), recompute=True)
    assert _rebuilds(cpu, copy.deepcopy(ours)) == 2
    assert_trains_alike(ours, stock)
    assert b"bnkernels" not in pickle.dumps(bnkernels.revert(ours))


def test_a_forward_on_the_instance_is_kept(cpu):
    model = Net()
    model.forward = earlier = lambda x: Net.forward(model, x, 3.0)
    bnkernels.convert(model, fuse=True, recompute=True)
    assert _rebuilds(cpu, model) == 2
    assert bnkernels.revert(model).forward is earlier


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_hook(cpu, error):
    def fail(*_):
        raise error

    model = bnkernels.convert(network(), fuse=True, recompute=True)
    model[3].conv2.register_forward_hook(fail)
    with pytest.raises(error):
        model(images())
    assert _torch.top_hooks(False) is None


def test_it_does_nothing_without_gradients_and_under_torch_func(cpu):
    (ours, stock), x = twins(Net().eval(), fuse=True, recompute=True), images()
    ours(x)
    for around in (torch.no_grad, torch.inference_mode):
        with around():
            ours(x)
    with pytest.warns(match="torch.func"):
        grads = [torch.func.grad(lambda x, m=m: m(x).sin().sum())(x) for m in (ours, stock)]
    assert_within(*grads)
    assert ours.hooks == [True, False, False, False]


@pytest.mark.parametrize("part", ["the model", "a part"])
@pytest.mark.slow
def test_it_breaks_no_graph_and_other_tools_see_the_forward(cpu, part):
    ours, stock = twins(Net(), fuse=True, recompute=part == "the model")
    bnkernels.convert(ours.body, recompute=part == "a part")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_trains_alike(ours, stock, run=compiled)
    x, want = images(), stock.eval()
    exported = torch.export.export(ours.eval(), (x,)).module()
    assert_within(exported(x), want(x))
    assert_within(torch.fx.symbolic_trace(nn.Sequential(ours.body))(x), want.body(x))
    assert _rebuilds(cpu, compiled.train()) == 4


@needs_torchscript
@pytest.mark.parametrize("part", ["the model", "a part"])
def test_torchscript_sees_the_forward(part):
    (ours, stock), x = twins(Net().eval(), fuse=True, recompute=part == "the model"), images()
    bnkernels.convert(ours.body, recompute=part == "a part")
    for made in (torch.jit.script(ours), torch.jit.trace(ours, x)):
        assert_within(made(x), stock(x))


def test_each_thread_has_its_own_block(cpu):
    model, losses = bnkernels.convert(Net().eval(), fuse=True, recompute=True), []
    replicas = [_replica(model) for _ in range(3)]
    threads = [threading.Thread(target=lambda r=r: losses.append(r(images()))) for r in replicas]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(losses) == 3 and model.hooks == [True] * 3
    assert _rebuilds(cpu, nn.DataParallel(model)) == 2


def _under_ddp(rank):
    (ours, stock), x = twins(Net(), fuse=True, recompute=True, sync=True), images(8)
    parallel = nn.parallel.DistributedDataParallel(ours)
    parallel(x.chunk(2)[rank]).sin().mean().backward()
    stock(x).sin().mean().backward()
    assert_same_state(ours, stock)
    assert ours.hooks == [True]


@pytest.mark.slow
def test_under_ddp():
    in_processes(2, _under_ddp)


def test_a_module_without_a_forward_is_refused():
    layers = nn.ModuleList([nn.BatchNorm2d(3)])
    with pytest.raises(ValueError, match="ModuleList has none"):
        bnkernels.convert(layers, recompute=True)
    assert type(layers[0]) is nn.BatchNorm2d


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scale = network(), 1

    def forward(self, x):
        return self.scale * self.body(x)


def test_the_forward_of_a_shallow_copy_never_runs_the_original(cpu):
    model, x = bnkernels.convert(Scaled(), fuse=True, recompute=True), images()
    want, twin = model.forward(x), copy.copy(model)
    twin.scale = 2
    with pytest.raises(RuntimeError, match="shallow copy"):
        twin.forward(x)
    assert_within(twin.forward(x), 2 * want)
    assert_within(model.forward(x), want)


def test_the_forward_can_be_bound_again_as_accelerate_does(cpu):
    ours, stock = twins(fuse=True, recompute=True)
    assert ours.forward.__self__ is ours
    ours.forward = ours.forward.__func__.__get__(ours)
    ours(images()).sum().backward()
    assert forwards(cpu) > 4, "nothing was rebuilt"
    ours.load_state_dict(stock.state_dict())
    assert_trains_alike(ours, stock)
