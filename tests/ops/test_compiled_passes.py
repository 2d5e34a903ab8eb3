"""A compiled layer causes no pass over memory, and no launch, that its own kernels can spare."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.utils import fresh_cache, run_and_get_code
from torch.utils.checkpoint import checkpoint

import bnkernels
from bnkernels._ops import operators
from cards import needs_a_card
from models import assert_same_state, images, twins
from oracle import LAYOUTS, assert_within, in_layout

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_backwards(function, **options):
    """The compiled function, and a list that gets the graph of each of its backwards."""
    graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph,
        bw_compiler=lambda graph, _: graphs.append(graph) or graph,
    )
    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


def whole_passes(graph):
    """The names of the operations that read or make a 4-D tensor, apart from views and ours."""
    calls = (node for node in graph.graph.nodes if hasattr(node.target, "_schema"))
    return [
        node.target._opname
        for node in calls
        if node.target.namespace != "bnkernels" and not node.target.is_view
        if any(getattr(n.meta["val"], "ndim", 0) == 4 for n in (node, *node.all_input_nodes))
    ]


def gradients(function, *leaves):
    y = function(*leaves)
    weights = torch.arange(y.numel(), device=y.device).view(y.shape).to(y).sin()
    return torch.autograd.grad(y, leaves, weights)


DEVICES = ["cpu", pytest.param("cuda", marks=needs_a_card)]


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_piecewise_linear_activation_costs_the_backward_no_pass(device, dynamic, layout):
    options = [("relu", 0), ("relu6", 0), ("leaky_relu", 0.2), ("leaky_relu", -0.3)]
    layers = (bnkernels.BatchNorm2d(8, activation=a, negative_slope=s) for a, s in options)
    model = nn.Sequential(*layers).to(device, torch.float64)
    run, graphs = with_backwards(model, dynamic=dynamic)
    for shape in [(3, 8, 5, 7), (5, 8, 9, 4)][: 1 + dynamic]:
        x = in_layout(torch.randn(shape).to(device, torch.float64), layout).requires_grad_()
        assert_within(gradients(run, x)[0], gradients(model, x)[0])
    assert [whole_passes(graph) for graph in graphs] == [[]]


@pytest.mark.filterwarnings("ignore:.*boxed")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(("name", "slope"), [(None, 0), ("relu", 0), ("leaky_relu", -0.3)])
def test_no_gradient_is_copied_for_a_residual(device, recomputes, name, slope):
    first, layer = (
        bnkernels.BatchNorm2d(3, activation=each, negative_slope=slope).to(device, torch.float64)
        for each in (None, name)
    )

    def block(x, other):
        return layer(x, first(other)).sin()

    run, graphs = with_backwards(bnkernels.recompute()(block) if recomputes else block)
    leaves = [images().to(device).requires_grad_() for _ in "xr"]
    for got, want in zip(gradients(run, *leaves), gradients(block, *leaves)):
        assert_within(got, want)
    ours = graphs[0].graph.find_nodes(
        op="call_function", target=torch.ops.bnkernels.backward.default
    )
    has_bits = name == "leaky_relu" or (name == "relu" and device == "cpu")
    assert [operators.parsed(node.args[-1]).needed[1] for node in ours] == [has_bits, False]


def _network():
    parts = [nn.Conv2d(3, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU6()]
    return nn.Sequential(*parts, nn.Conv2d(64, 64, 1, bias=False))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recompute", [False, True])
def test_inductor_adds_no_loop_for_the_activation_or_the_running_statistics(cpu, layout, recompute):
    """Its only loops change the layout of the model's own input, output and weights."""

    def loops_of(model):
        torch.compiler.reset()
        with fresh_cache():
            step = lambda: torch.compile(model, fullgraph=True)(x).backward(grad)  # noqa: E731
            code = "".join(run_and_get_code(step)[1])
        return code.count("async_compile.cpp_pybinding"), code

    ours, stock = twins(_network(), fuse=True, recompute=recompute)
    x, grad = (in_layout(torch.randn(4, c, 8, 8), layout) for c in (3, 64))
    loops, code = loops_of(ours)
    assert loops == loops_of(copy.deepcopy(stock)[::3])[0]
    # Both directions name the layout that Inductor chose.
    assert set(re.findall(r'"relu6"[^}]*}, (\w+)', code)) == {"true"}
    stock(x).backward(grad)
    assert_same_state(ours, stock, 1e-3)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_layer_that_is_called_twice_moves_twice(cpu, compiler):
    ours, stock = twins(nn.BatchNorm2d(3).double())
    twice, x = lambda layer: layer(layer(x).sin()) * layer.running_mean.sum(), images()
    with config.patch(fx_graph_cache=False):
        assert_within(torch.compile(twice, backend=compiler, fullgraph=True)(ours), twice(stock))
    assert_same_state(ours, stock)


def test_a_momentum_that_changes_compiles_once_more(cpu):
    ours, stock = twins(nn.BatchNorm2d(3).double())
    run = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for step, momentum in enumerate([0.5, 0.4, 0.3, 0.2]):
        ours.momentum = stock.momentum = momentum
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            run(x := images()), stock(x)
    assert_same_state(ours, stock)


@pytest.mark.parametrize("how", ["a checkpoint", "a budget"])
def test_a_backward_that_repeats_a_layer_needs_no_running_statistics(cpu, how):
    ours, stock = twins(_network().double(), fuse=True)
    forward = (
        (lambda x: checkpoint(ours, x, use_reentrant=False)) if how == "a checkpoint" else ours
    )
    with mock.patch(
        "torch._functorch.config.activation_memory_budget", 1 if forward is not ours else 0.1
    ):
        run = torch.compile(forward, backend="aot_eager_decomp_partition")
        batches = images(), images()
        for model in (run, stock):
            sum(model(x).sin().sum() for x in batches).backward()
    assert_same_state(ours, stock)
