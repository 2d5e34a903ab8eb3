import contextlib
import functools
import logging
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx, config, metrics
from torch._inductor.utils import fresh_cache, run_and_get_code

import bnkernels
from bnkernels._call import Call, State
from bnkernels._ops import operators
from bnkernels._runtime import launch
from models import Block, assert_same_state, assert_trains_alike, images, network, twins
from oracle import LAYOUTS, assert_within, draw, draw_mask, expected, in_layout, name_of


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
def test_inductor_compiles_a_whole_graph_around_our_kernels(cpu):
    ours, stock = twins(network(torch.float32), fuse=True)
    compiled = torch.compile(ours, fullgraph=True)
    assert_trains_alike(ours, stock, lambda: images(dtype=torch.float32), compiled, 1e-4)
    assert (len(cpu.calls), sum(call.relu for call in cpu.calls)) == (3 * 2 * 4, 3 * 2 * 3)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.slow
def test_dynamic_shapes_compile_once(main_backend, fuse):
    device = main_backend.device
    ours, stock = twins(network().to(device), fuse=fuse)
    sizes = iter([(7, 5), (8, 9), (2, 12), (9, 5)])

    def inputs():
        batch, side = next(sizes)
        return torch.randn(batch, 3, side, side, dtype=torch.float64, device=device)

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=2):  # training and eval; a third is an error
        assert_trains_alike(ours, stock, inputs, compiled)
    assert len(main_backend.calls) == 3 * 2 * 4  # eval is stock's


def test_a_cumulative_average_compiles(cpu):
    ours, stock = twins(nn.BatchNorm2d(3, momentum=None).double())
    assert_trains_alike(ours, stock, run=torch.compile(ours, backend="aot_eager", fullgraph=True))


@pytest.fixture
def _filled_memory():
    """The kernel may leave the end of the bits unwritten, and opcheck compares two runs."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shape", [(4, 3, 5, 5), (4, 3, 1, 1), (1, 3, 4, 1)], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("training", "activation"), [(True, None), (True, "relu"), (True, "silu"), (False, None)]
)
@pytest.mark.slow
@pytest.mark.usefixtures("_filled_memory")
def test_opcheck(cpu, shape, layout, training, activation):
    fused = activation == "relu"
    data = draw(shape, layout=layout, residual=fused)
    leaves = [
        None if t is None else t.requires_grad_()
        for t in (data.x, data.residual, data.weight, data.bias)
    ]
    mask = draw_mask(data.x) if shape[2] == 5 else None
    options = {"mask": mask, "training": training, "activation": activation}
    call = Call(*leaves[2:], data.running_mean, data.running_var, **options)
    if mask is not None:
        torch.library.opcheck(torch.ops.bnkernels.copy_of.default, [mask[:1].expand_as(mask)])
    running = (None, None) if training else (data.running_mean, data.running_var)
    last = layout == "nhwc" if fused else None
    arguments = *leaves, mask, *running, None, None, 1000 * fused, operators.as_text(call, last)
    torch.library.opcheck(torch.ops.bnkernels.forward.default, arguments)
    _, statistics, bits = torch.ops.bnkernels.forward(*arguments)
    saved = data.x.detach(), data.weight.detach(), mask, statistics, bits if fused else None
    settings = operators.as_text(call, last, None, [True, fused, True, training, False])
    torch.library.opcheck(
        torch.ops.bnkernels.backward.default, (data.grad, *saved, None, None, settings)
    )


def test_a_transform_inside_a_compiled_function():
    def gradient(x):
        return torch.func.grad(
            lambda x: bnkernels.batch_norm(x, None, None, training=True).sin().sum()
        )(x)

    x = images()
    with pytest.warns(UserWarning, match="torch.func"):
        got = torch.compile(gradient, backend="aot_eager", fullgraph=True)(x)
    assert_within(got, gradient(x))


@contextlib.contextmanager
def _nothing_copied():
    with (
        mock.patch.object(launch, "_dense", wraps=launch._dense) as copies,
        mock.patch.object(launch, "backward", wraps=launch.backward) as backwards,
    ):
        yield
    assert backwards.called and not copies.called
    for _, grad, (x, *_), *_ in (call.args for call in backwards.call_args_list):
        assert grad.stride() == x.stride()  # or native code would have copied it


def _kernels_of(run):
    """The names of the loops that Inductor generates, and the rest of its code."""
    code = "\n".join(run_and_get_code(run)[1])
    return set(re.findall(r"cpp_fused\w*", code)), code


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False, True])
def test_inductor_chooses_the_layout_and_nothing_is_copied_for_it(cpu, caplog, fuse):
    caplog.set_level(logging.INFO, compile_fx.inductor_metrics_log.name)  # which makes it count
    stock = nn.Sequential(nn.Conv2d(3, 64, 1), Block(64, 64), Block(64, 64), nn.Conv2d(64, 3, 1))
    x, moved = torch.randn(8, 3, 32, 32), []
    models = twins(stock, fuse=fuse)
    with _nothing_copied(), fresh_cache():
        for model in models:
            metrics.reset()
            torch.compile(model, fullgraph=True)(x).square().mean().backward()
            moved.append(metrics.num_bytes_accessed)
    assert_same_state(*models, 1e-3)
    assert len(cpu.calls) == 8
    assert 0 < moved[0] < moved[1]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inductor_pads_no_tensor_that_it_makes_for_our_kernels(cpu, layout):
    """It pads on GPUs, and is here told to do so on the CPU too."""
    layer, x = bnkernels.BatchNorm2d(6), in_layout(torch.randn(4, 6, 35, 35), layout)
    step = lambda x: layer(x.sin(), x.cos()).sin().sum()  # noqa: E731
    with _nothing_copied(), fresh_cache():
        with config.patch(disable_padding_cpu=False):
            (got,) = torch.autograd.grad(torch.compile(step, fullgraph=True)(x.requires_grad_()), x)
        assert len(cpu.calls) == 2
    assert_within(got, torch.autograd.grad(step(x), x)[0])


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False, True])
def test_in_eval_inductor_folds_the_layer_away(watched, fuse):
    stock = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    x = images(dtype=torch.float32)
    stock(x)
    with torch.no_grad(), config.patch(freezing=True):
        compiled = [torch.compile(model.eval()) for model in twins(stock, fuse=fuse)]
        (ours, code), (theirs, _) = (_kernels_of(functools.partial(m, x)) for m in compiled)
        assert_within(compiled[0](x), stock(x))
    assert ours == theirs and "bnkernels" not in code and not watched.calls


def test_compiled_eval_says_that_it_is_stocks_and_takes_our_mixed_types(watched, caplog):
    layer, x = bnkernels.BatchNorm2d(3, activation="relu").eval(), images()
    with caplog.at_level(logging.INFO, "bnkernels"):
        got = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, x.sin())
    assert not watched.calls and "torch.compile, in eval, records PyTorch's own" in caplog.text
    assert_within(got, layer(x, x.sin()))


@pytest.mark.parametrize("first", LAYOUTS)
@pytest.mark.parametrize("second", LAYOUTS)
@pytest.mark.parametrize("last", [False, True])
def test_each_direction_may_be_handed_any_layout(main_backend, first, second, last):
    data = draw((6, 5, 7, 7), layout=first, device=main_backend.device)
    call = Call(data.weight, data.bias, activation="relu")
    y, statistics, bits = operators.run_forward(call, data.x, None, 9999, last)
    x, state = in_layout(data.x, second), State(call, None, statistics, last)
    got = operators.backward(state, data.grad, (x, data.weight, bits), [True] + [False] * 4)[0]
    assert_within(got, expected(data, passed=y > 0)["grad_input"])
    assert got.stride() == x.stride()
