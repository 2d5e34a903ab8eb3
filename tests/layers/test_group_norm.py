"""`GroupNorm` and `group_norm`: their arguments and errors, and each workflow."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from backends import served_by
from bnkernels import reference
from bnkernels._dispatch import choose, problem_of
from bnkernels._dispatch.alternatives import settings_of
from bnkernels._measuring import plan_files
from bnkernels._ops.normalise import by_route
from bnkernels._runtime import native
from bnkernels._runtime.tuned import Tuned
from oracle import LAYOUTS, assert_within, check, draw, in_groups, in_layout
from packages import needs_torchscript
from rebuilding import assert_identical, forwards


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(6, 6, 3, padding=1), nn.Conv2d(6, 6, 1)
        self.norm, self.last = nn.GroupNorm(2, 6), nn.GroupNorm(3, 6, eps=1e-3)

    def forward(self, x):
        y = self.second(F.silu(self.norm(self.first(x))))
        return F.relu(self.last(y) + x)


def twins(**options):
    stock = nn.Sequential(
        nn.Conv2d(3, 6, 1), nn.GroupNorm(1, 6), nn.ReLU(), Block(), nn.Conv2d(6, 2, 1)
    )
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    return bnkernels.convert(copy.deepcopy(stock.double()), **options), stock


def images(batch=3):
    return torch.randn(batch, 3, 5, 5, dtype=torch.float64)


def assert_train_alike(ours, stock, x, forward=None):
    outputs = [(forward or ours)(x), stock(x)]
    grads = [
        torch.autograd.grad(y.sin().sum(), [*m.parameters()])
        for y, m in zip(outputs, (ours, stock))
    ]
    torch.testing.assert_close(*zip(outputs, grads))


def test_the_layer_is_stocks(cpu):
    ours, stock = bnkernels.GroupNorm(2, 6, 1e-3, activation="silu"), nn.GroupNorm(2, 6, 1e-3)
    nn.init.normal_(stock.weight), nn.init.normal_(stock.bias)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, nn.GroupNorm)
    assert repr(ours) == f"bnkernels.{repr(stock)[:-1]}, activation='silu')"
    for shape, training in itertools.product(
        [(4, 6), (1, 6, 7), (2, 6, 2, 1, 2, 3)], (True, False)
    ):
        x, residual = torch.randn(2, *shape)
        with torch.no_grad():
            torch.testing.assert_close(
                ours.train(training)(x, residual), F.silu(stock(x) + residual)
            )


@pytest.mark.parametrize("shape", [(2, 6, 9), (2, 6, 3, 4), (2, 6, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_is_kept_and_nothing_is_copied(cpu, shape, layout):
    data = draw(shape, layout=layout, residual=True)
    with torch.profiler.profile() as profile:
        y = bnkernels.group_norm(x := data.x.requires_grad_(), 2, residual=data.residual)
        (grad,) = torch.autograd.grad(y, x, data.grad)
    assert y.stride() == grad.stride() == x.stride()
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_an_empty_batch_and_an_eps_that_is_not_positive(cpu):
    weight = torch.ones(0, 6, requires_grad=True)
    bnkernels.group_norm(torch.ones(0, 6, 2), 2, weight, torch.ones(6)).sum().backward()
    assert weight.grad.shape == (0, 6)
    x = torch.randn(2, 6, 3)
    for eps in (0, -0.01):
        torch.testing.assert_close(bnkernels.group_norm(x, 2, eps=eps), F.group_norm(x, 2, eps=eps))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"num_groups": 4}, RuntimeError, "divisible by num_groups, but got 6 channels"),
        ({"num_groups": 0}, RuntimeError, "greater than 0"),
        ({"num_groups": 2**70}, RuntimeError, "divisible by num_groups"),
        ({"num_groups": 2.0}, TypeError, "must be an integer"),
        ({"input": torch.ones(6)}, ValueError, "at least 2 dimensions"),
        ({"input": torch.ones(1, 2)}, ValueError, "more than 1 value"),
        ({"input": torch.ones(3, 6, 2).long()}, NotImplementedError, "float32"),
        ({"input": [1.0]}, TypeError, "must be a Tensor"),
        ({"weight": torch.ones(2)}, RuntimeError, "weight should contain 6 elements"),
        ({"weight": torch.ones(6, 1, 1)}, RuntimeError, "weight should contain 6 elements"),
        ({"weight": torch.ones(2, 6)}, RuntimeError, r"has shape \(2, 6\)"),
        ({"weight": torch.ones(3, 6), "bias": torch.ones(1, 6)}, RuntimeError, "bias should"),
        ({"bias": torch.ones(3, 6).half()}, RuntimeError, "bias has dtype"),
        ({"residual": torch.ones(3, 6)}, RuntimeError, "residual has shape"),
        ({"eps": torch.nan}, ValueError, "eps must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(watched, changes, error, words):
    with pytest.raises(error, match=words):
        bnkernels.group_norm(**{"input": torch.ones(3, 6, 2), "num_groups": 2} | changes)
    assert not watched.calls


def test_a_mask_is_refused_and_batch_norm_takes_no_rows():
    x = torch.ones(3, 6, 2)
    with pytest.raises(ValueError, match="takes no mask"):
        bnkernels.GroupNorm(2, 6)(x, mask=torch.ones(3, 2, dtype=torch.bool))
    with pytest.raises(RuntimeError, match="weight should contain 6 elements"):
        bnkernels.batch_norm(x, None, None, torch.ones(3, 6), training=True, ghost_size=1)


@pytest.mark.filterwarnings("ignore:bnkernels")
@pytest.mark.parametrize("activation", [None, "leaky_relu", "silu"])
@pytest.mark.parametrize("rows", [(), (2,)], ids=["shared", "rows"])
def test_derivatives(cpu, activation, rows):
    shapes = (2, 6, 3), (*rows, 6), (*rows, 6)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(x, weight, bias):
        return bnkernels.group_norm(x, 2, weight, bias, activation=activation)

    def first(*leaves):
        return torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=True)

    assert gradcheck(function, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)
    assert gradgradcheck(first, leaves, fast_mode=True)


@pytest.mark.parametrize("rows", [(), (3,)], ids=["shared", "rows"])
def test_without_the_kernels_and_under_a_dispatch_mode(rows):
    data = draw((3, 6, 4, 4), by_sample=True, residual=True, num_groups=2)
    data.weight = torch.randn(*rows, 6)
    with served_by(None) as backend:
        check(data, activation="relu6")
    assert not backend.calls
    with served_by("portable") as backend, FlopCounterMode(display=False):
        check(data, activation="relu6")
    assert len(backend.calls) == 2


@pytest.mark.parametrize("rows", [(), (3,)], ids=["shared", "rows"])
def test_the_numpy_reference(rows):
    shapes = (3, 6, 4), (*rows, 6), (*rows, 6), (3, 6, 4)
    *leaves, grad = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes)
    y = in_groups(leaves[0], 2, *leaves[1:])
    x, weight, bias, g = (t.detach().numpy() for t in (*leaves, grad))
    output, *statistics = reference.forward(x, weight, bias, num_groups=2)
    got = output, *reference.backward(g, x, weight, *statistics, num_groups=2)
    for own, want in zip(got, (y, *torch.autograd.grad(y, leaves, grad)), strict=True):
        assert_within(torch.from_numpy(own), want)


def test_convert_fuses_recomputes_and_reverts(cpu):
    ours, stock = twins(fuse=True, recompute=True)
    assert_train_alike(ours, stock, images())
    kinds = {(call.activation, call.has_residual) for call in cpu.calls if not call.backward}
    assert kinds == {("relu", False), ("silu", False), ("relu", True)}
    assert forwards(cpu) >= 6
    layers = bnkernels.summary(ours, images()).to_dict()["layers"].values()
    assert [(row["fused"], row["served_by"]) for row in layers] == [
        (fused, "bnkernels") for fused in ("relu", "silu", "an add and relu")
    ]
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    assert_train_alike(torch.load(file, weights_only=False), stock, images())
    assert [*map(type, bnkernels.revert(ours).modules())] == [*map(type, stock.modules())]


def test_recomputing_changes_no_bit(cpu):
    ours, stock = twins(fuse=True, recompute=True)
    x = in_layout(images(), "nhwc")
    for model in (ours, bnkernels.convert(stock, fuse=True)):
        model(x).sin().sum().backward()
    assert_identical(ours, stock)


def test_the_options_of_batch_norm_leave_it_alone(cpu):
    for options in ({"sync": True}, {"ghost_size": 2}):
        ours, stock = twins(**options)
        bnkernels.freeze(ours)
        assert type(ours[1]) is bnkernels.GroupNorm and ours[1].weight.requires_grad
        assert_train_alike(ours, stock, images(4))


def test_a_subclass_is_taken_unless_it_has_its_own_forward(cpu):
    class Named(nn.GroupNorm):
        def __init__(self):
            super().__init__(2, 6)

    class InFloat32(nn.GroupNorm):
        def forward(self, x):
            return super().forward(x.float())

    model = bnkernels.convert(nn.Sequential(Named(), nn.SiLU(), InFloat32(2, 6)), fuse=True)
    model(torch.randn(2, 6, 3))
    assert [call.activation for call in cpu.calls] == ["silu"] and type(model[2]) is InFloat32
    assert type(bnkernels.revert(model)[0]) is Named


def test_a_reverted_layer_keeps_its_activation(cpu):
    layer, (x, residual) = bnkernels.GroupNorm(2, 6, activation="relu"), torch.randn(2, 3, 6, 4)
    want = layer(x, residual)
    torch.testing.assert_close(bnkernels.revert(layer)(x, residual), want)
    assert len(cpu.calls) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint(cpu, reentrant):
    models, x = twins(fuse=True), images().requires_grad_()
    for model in models:
        checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compiled_for_any_batch(cpu, compiler, recompute):
    torch.compiler.reset()
    ours, stock = twins(fuse=True, recompute=recompute)
    compiled = torch.compile(ours, backend=compiler, fullgraph=True, dynamic=True)
    for batch in (4, 7):
        cpu.calls.clear()
        assert_train_alike(ours, stock, images(batch), compiled)
        assert sum(call.backward for call in cpu.calls) == 3
        assert (forwards(cpu) > 3) == recompute


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_with_rows_and_a_transposed_input(cpu, recompute):
    def function(x, weight, bias, norm=bnkernels.group_norm):
        return norm(x.transpose(1, 2), 2, weight, bias).sin()

    torch.compiler.reset()
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 6), (3, 6), (6,))]
    with bnkernels.recompute() if recompute else torch.enable_grad():
        got = torch.compile(function, backend="aot_eager", fullgraph=True)(*leaves)
    results = [
        (y, *torch.autograd.grad(y.sum(), leaves)) for y in (got, function(*leaves, in_groups))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), id="export"),
        pytest.param(lambda model, _: torch.fx.symbolic_trace(model), id="fx"),
        pytest.param(
            lambda model, _: torch.jit.script(model), id="script", marks=needs_torchscript
        ),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x), id="trace", marks=needs_torchscript
        ),
    ],
)
def test_a_recorded_model_holds_the_stock_operator(watched, record):
    (ours, stock), x = twins(fuse=True, recompute=True), images()
    recorded = record(ours, x)
    watched.calls.clear()
    torch.testing.assert_close(recorded(x), stock(x))
    assert not watched.calls


def test_compare_and_tune(cpu, brief_and_untuned):
    model, x = twins()[1].float(), images().float()
    report = bnkernels.compare(model, x).to_dict()
    assert len(report["layers"]["fused"]) == 3
    assert "other plans for 12 kinds of call" in str(bnkernels.tune(model, x))


def test_a_plans_file_tells_group_norm_from_instance_norm(brief_and_untuned, tmp_path):
    backend = native.backends[torch.device("cpu")]
    problem = problem_of((2, 6, 16, 16), 4, False, 1)._replace(group_channels=3)
    settings = settings_of(choose(problem, backend.describe())) | {"tile_channels": 2}
    plan_files.install(backend.identity(), {problem: Tuned(settings, 1.5)})
    plan_files.write(path := tmp_path / "plans.json", backend.identity())
    plan_files.install(backend.identity(), {})
    bnkernels.load_plans(path)
    assert "was tuned here" in bnkernels.explain((2, 6, 16, 16), num_groups=2).reason
    assert "was tuned here" not in bnkernels.explain((2, 6, 16, 16), ghost_size=1).reason
    check(draw((2, 6, 8, 8), num_groups=2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("parameters", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("main_backend", ["cuda"], indirect=True)
def test_cuda_autocast_keeps_the_inputs_type_and_layout(main_backend, dtype, parameters):
    layer = bnkernels.GroupNorm(2, 6, device="cuda", dtype=parameters)
    x = draw((2, 6, 4, 4), dtype, "nhwc", "cuda").x
    with torch.autocast("cuda", torch.bfloat16):
        y = layer(x)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert_within(y, in_groups(x.cpu().double(), 2))


class Branches(nn.Module):
    """As in diffusers' ResnetBlock2D, one activation follows a norm in each of several branches."""

    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.GroupNorm(2, 6), nn.SiLU()

    def forward(self, x, branch):
        if branch == 0:
            x = self.norm(x + 1)
        elif branch == 1:
            x = self.norm(x)
            x = x * 2
        elif branch == 2:
            x = self.norm(-x)
        else:
            x = self.norm(x)
        return self.activation(x)


def test_each_branch_of_an_elif_is_fused(cpu):
    ours, stock, x = bnkernels.convert(Branches(), fuse=True), Branches(), torch.randn(2, 6, 3)
    for branch in range(4):
        torch.testing.assert_close(ours(x, branch), stock(x, branch))
    assert [call.activation for call in cpu.calls] == ["silu", None, "silu", "silu"]


def test_rows_and_groups_that_follow_the_input_are_exported_for_any_batch():
    class Modulated(nn.Module):
        def forward(self, x, weight, bias):
            return bnkernels.group_norm(x, x.shape[1] // 2, weight, bias)

    x, weight, bias = torch.randn(3, 6, 4), torch.randn(3, 6), torch.randn(6)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        Modulated(), (x, weight, bias), dynamic_shapes=(batch, batch, None)
    )
    x, weight = torch.randn(6, 6, 4), torch.randn(6, 6)
    torch.testing.assert_close(program.module()(x, weight, bias), in_groups(x, 3, weight, bias))


def test_an_ordinary_call_takes_the_fast_path_with_the_slow_ones_bits(cpu, monkeypatch):
    layer = bnkernels.GroupNorm(2, 6, 0.1, activation="leaky_relu", negative_slope=0.3)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    x, residual = torch.randn(2, 3, 6, 200)
    slow = by_route(layer._call(None), x, residual, layer._norm_kind)
    monkeypatch.setattr("bnkernels._layers.functional.by_route", None)
    fast = layer(x, residual)
    assert torch.equal(fast, slow) and fast.grad_fn.state.call[2:] == slow.grad_fn.state.call[2:]


@pytest.mark.slow
@pytest.mark.parametrize("kept", [[True, False, True], [False] * 3])
def test_a_batch_whose_size_depends_on_values_compiles_in_one_graph(kept):
    torch.compiler.reset()
    stock, x, keep = nn.GroupNorm(2, 4), torch.randn(3, 4, 16, 16), torch.tensor(kept)
    ours = bnkernels.convert(copy.deepcopy(stock))
    run = torch.compile(lambda x, keep: ours(x[keep]), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(x, keep), stock(x[keep]))
