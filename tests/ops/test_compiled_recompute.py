"""Under torch.compile, `recompute` has the compiler repeat each layer's writing pass."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import bnkernels
from bnkernels._ops.recompute.output import SPACING
from models import Block, assert_same_state, assert_trains_alike, images, twins
from rebuilding import assert_identical, forwards

pytestmark = pytest.mark.slow
LAYERS = 8


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def network(norm=nn.BatchNorm2d):
    stem = nn.Conv2d(3, 4, 1, bias=False), norm(4), nn.SiLU()
    return nn.Sequential(
        *stem, Block(4, 6, norm), Block(6, 6, norm), Block(6, 6, norm), nn.Conv2d(6, 2, 1)
    ).double()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def rebuilds(backend, forward, x):
    loss = forward(x).sin().sum()
    backend.calls.clear()
    loss.backward()
    assert all(call.writes or call.backward for call in backend.calls), (
        "a summing pass was repeated"
    )
    return forwards(backend)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_it_trains_as_stock_does_and_saves_no_output(cpu, compiler):
    ours, stock = twins(network(), fuse=True, recompute=True)
    run = compiled(ours, backend=compiler)
    assert_trains_alike(ours, stock, run=run)
    assert rebuilds(cpu, run, images()) == LAYERS
    saved = []
    with saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(images(7))
    large = [t for t in saved if t.is_floating_point() and t.shape[-2:] == (5, 5)]
    assert len(large) == LAYERS + 1  # their inputs, and the images


def test_the_gpu_kernels(main_backend):
    plain = bnkernels.convert(network().float().to(main_backend.device), fuse=True)
    ours = bnkernels.convert(copy.deepcopy(plain), recompute=True)
    x = images(dtype=torch.float32).to(main_backend.device)
    assert [rebuilds(main_backend, compiled(each), x) for each in (plain, ours)] == [0, LAYERS]
    assert_identical(plain, ours)


@pytest.mark.parametrize("name", ["batch norm", "instance norm", "ghost batches"])
def test_one_graph_serves_every_shape(cpu, name):
    norm = (
        (lambda c: nn.InstanceNorm2d(c, affine=True)) if name == "instance norm" else nn.BatchNorm2d
    )
    size = 2 if name == "ghost batches" else None
    ours, eager = (bnkernels.convert(m, fuse=True, ghost_size=size) for m in twins(network(norm)))
    run = compiled(bnkernels.convert(ours, recompute=True), dynamic=True)
    for number, shape in enumerate([(8, 3, 5, 7), (9, 3, 9, 11), (13, 3, 7, 12)]):
        x = torch.randn(shape, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert rebuilds(cpu, run, x) == LAYERS
        rebuilds(cpu, eager, x)
        assert_same_state(ours, eager)


def test_a_mask(cpu):
    plain, x, mask = (
        bnkernels.BatchNorm2d(3, activation="relu").double(),
        images(),
        images()[:, 0] > 0,
    )
    ours = bnkernels.convert(copy.deepcopy(plain), recompute=True)
    counts = [
        rebuilds(cpu, compiled(lambda x, m=m: m(x, m(x, None, mask), mask).sin()), x)
        for m in (plain, ours)
    ]
    assert counts == [0, 2]
    assert_identical(plain, ours)


def test_a_block_inside_the_compiled_code_covers_only_itself(cpu):
    model = bnkernels.convert(network(), fuse=True)

    def forward(x):
        with bnkernels.recompute():
            y = model[2](model[1](model[0](x)))
        return model[3](y)

    assert rebuilds(cpu, compiled(forward), images()) == 1


def test_a_block_around_it_applies_to_that_call_alone(cpu):
    run = compiled(bnkernels.convert(network(), fuse=True))
    inside = bnkernels.recompute()(run)
    assert [rebuilds(cpu, f, images()) for f in (run, inside, run, inside)] == [0, LAYERS] * 2


def test_a_checkpoint_in_between_hides_the_block_in_both_its_runs(cpu):
    run = compiled(bnkernels.convert(network(), fuse=True))
    step = bnkernels.recompute()(lambda x: checkpoint(run, x, use_reentrant=False))
    assert rebuilds(cpu, step, images()) == LAYERS  # the checkpoint's own repeat


def test_inside_a_checkpoint_that_is_compiled_with_it(cpu):
    def norm(channels):
        return nn.BatchNorm2d(channels, track_running_stats=False)

    ours, stock = twins(network(norm), fuse=True, recompute=True)
    run, x = compiled(lambda x: checkpoint(ours, x, use_reentrant=False)), images()
    for model in (run, stock):
        model(x).sin().sum().backward()
    assert_same_state(ours, stock)


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            network(),
            nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1)).double(),
        )

    def forward(self, x):
        y = self.first(x)
        torch._dynamo.graph_break()
        return self.second(y)


@pytest.mark.parametrize("how", ["the option", "a block"])
def test_a_graph_break(cpu, how):
    (ours, stock), x = twins(Breaks(), fuse=True, recompute=how == "the option"), images()

    def forward(x):
        with bnkernels.recompute():
            return ours(x)

    run = compiled(forward if how == "a block" else ours, fullgraph=False)
    assert rebuilds(cpu, run, x) == LAYERS + 1
    stock(x).sin().sum().backward()
    assert_same_state(ours, stock)
    assert rebuilds(cpu, compiled(bnkernels.convert(network(), fuse=True)), x) == 0


def test_a_decorator_and_a_block_that_was_made_earlier(cpu):
    model, block = bnkernels.convert(network(), fuse=True), bnkernels.recompute()

    def forward(x):
        with block:  # at which the compiler breaks the graph
            return model(x)

    assert rebuilds(cpu, compiled(forward, fullgraph=False), images()) == LAYERS
    assert rebuilds(cpu, compiled(block(lambda x: model(x))), images()) == LAYERS


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_stock_operators_alone(strict):
    model = bnkernels.convert(network(), fuse=True, recompute=True)
    assert "bnkernels" not in str(torch.export.export(model, (images(),), strict=strict).graph)


def test_a_long_chain_keeps_every_few_outputs_and_rebuilds_the_rest_once(cpu):
    layer = bnkernels.BatchNorm2d(3, track_running_stats=False).double()

    def chain(x, y=None):
        for _ in range(2 * SPACING + 3):
            y = layer(x if y is None else y @ y, y)
        return y @ y

    x = images().requires_grad_()
    run = compiled(bnkernels.recompute()(chain), backend="aot_eager_decomp_partition")
    assert rebuilds(cpu, run, x) == 2 * SPACING + 1
    assert torch.equal(x.grad, torch.autograd.grad(chain(x).sin().sum(), x)[0])
