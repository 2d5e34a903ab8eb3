"""Native code reads the tensors itself, so it meets what DLPack hides or refuses."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bnkernels
from bnkernels import _cpu, _dispatch
from oracle import check, compare, draw, expected, ours

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested")


def _with_storage_of(kept):
    def spoil(tensor):
        """A view from the middle of its storage, as FSDP makes, whose address survives."""
        view = tensor.new_zeros(tensor.numel() + 2)[2:].view(tensor.shape)
        view.untyped_storage().resize_(kept(view.untyped_storage().nbytes()))
        return view

    return spoil


SPOILT = {
    "freed": (_with_storage_of(lambda _: 0), RuntimeError, "has no memory"),
    "one byte short": (_with_storage_of(lambda n: n - 1), RuntimeError, "storage was resized"),
    "meta": (lambda t: t.to("meta"), RuntimeError, "meta"),
    "sparse": (lambda t: t.to_sparse(), RuntimeError, "sparse"),
    "nested": (
        lambda t: torch.nested.nested_tensor([t.reshape(-1)]),
        NotImplementedError,
        "nested",
    ),
}
STATE = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]


def _spoilt_cases(names):
    # PyTorch computes a sparse input, and advances a counter on any device.
    fine = ("input", "sparse"), ("num_batches_tracked", "meta")
    return [(name, how) for name in names for how in SPOILT if (name, how) not in fine]


@pytest.mark.parametrize(("name", "how"), _spoilt_cases(["input", "residual", *STATE]))
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tensor_without_usable_memory_is_named_and_nothing_changes(watched, name, how, mode):
    spoil, exception, message = SPOILT[how]
    layer = bnkernels.BatchNorm1d(3)
    arguments = {"input": torch.randn(4, 3), "residual": torch.randn(4, 3)}
    buffers, before = dict(layer.named_buffers()), copy.deepcopy(dict(layer.named_buffers()))
    table = next(t for t in (arguments, layer._parameters, layer._buffers) if name in t)
    table[name] = spoil(table[name].detach())
    with mode(), pytest.raises(exception, match=f"{name}.*{message}"):
        layer(**arguments)
    assert not watched.calls
    torch.testing.assert_close(buffers, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "how"), _spoilt_cases(["grad_output", "weight", "mean", "invstd", "grad_weight"])
)
def test_the_same_in_the_bare_backward(watched, name, how):
    spoil, exception, message = SPOILT[how]
    arguments = {name: torch.ones(3) for name in ("weight", "mean", "invstd", "grad_weight")}
    arguments |= {"grad_output": torch.ones(4, 3), "input": torch.ones(4, 3)}
    arguments[name], buffer = spoil(arguments[name]), torch.ones(3)
    with pytest.raises(exception, match=f"{name}.*{message}"):
        bnkernels.batch_norm_backward(**arguments, grad_bias=buffer)
    assert not watched.calls and (buffer == 1).all()


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize(("index", "name"), list(enumerate(["input", "weight", "bits"])))
def test_storage_that_shrinks_before_the_backward(watched, index, name, size):
    y = bnkernels.BatchNorm1d(3, activation="relu")(torch.randn(64, 3))
    y.grad_fn.saved_tensors[index].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match=f"{name}.*storage was"):
        y.sum().backward()
    assert len(watched.calls) == 1


@pytest.mark.parametrize("name", STATE[2:])
def test_a_negated_buffer_is_refused(watched, name):
    layer = bnkernels.BatchNorm1d(3)
    setattr(layer, name, torch._neg_view(getattr(layer, name)))
    with pytest.raises(RuntimeError, match=f"{name} is a negated view"):
        layer(torch.randn(4, 3))
    assert not watched.calls


def test_saved_tensors_may_come_back_as_negated_views(main_backend):
    def unpack(tensor):
        return torch._neg_view(-tensor) if tensor.is_floating_point() else tensor

    data = draw((6, 5, 4, 4), device=main_backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
        got = ours(data)
    compare(got, expected(data))


@pytest.mark.parametrize("count", [20_000, pytest.param(10**6, marks=pytest.mark.slow)])
def test_many_shapes_do_not_grow_the_plan_cache_past_its_bound(cpu, count):
    launcher, most = cpu.native.launcher, 0
    for batch in range(2, count + 2):
        launcher.prepare(_dispatch.problem_of((batch, 3), 4, False), torch.float32, "auto")
        most = max(most, launcher.plans_kept())
    assert most == _cpu.MOST_PLANS and _dispatch.choose.cache_info().currsize <= 4096
    check(draw((4, 3)))


def test_the_dispatcher_is_asked_once_for_a_shape_that_stays_in_use(cpu, monkeypatch):
    asked, choose = [], _dispatch.choose
    monkeypatch.setattr(_dispatch, "choose", lambda *a: asked.append(a[0].channels) or choose(*a))
    layer, x = bnkernels.BatchNorm1d(7), torch.randn(4, 7)
    for batch in range(2, 2 * _cpu.MOST_PLANS):
        cpu.native.launcher.prepare(
            _dispatch.problem_of((batch, 3), 4, False), torch.float32, "auto"
        )
        if batch % 500 == 0:
            layer(x).sum().backward()
    assert asked.count(7) == 2  # each direction


def test_threads_call_at_once_while_plans_come_and_go(cpu):
    def work(channels):
        layer = bnkernels.BatchNorm1d(channels)
        for batch in range(2, 1500):
            x = torch.arange(float(batch))[:, None].repeat(1, channels)
            assert abs(layer(x)[-1, -1].item() - (3 * (batch - 1) / (batch + 1)) ** 0.5) < 1e-4
        return layer.num_batches_tracked.item()

    with torch.no_grad(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 5))) == [1498] * 4


@pytest.mark.parametrize("shape", [(8, 2048), (8, 64, 6, 6)])
def test_a_thread_with_a_small_stack(cpu, shape):
    layer, x = bnkernels.SyncBatchNorm(shape[1]).double(), torch.randn(shape, dtype=torch.float64)
    usual = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            got = pool.submit(layer, x).result()
    finally:
        threading.stack_size(usual)
    torch.testing.assert_close(got, nn.functional.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_both_ways_of_allocating_make_the_same_tensors(cpu, monkeypatch, dtype, layout):
    x = torch.randn(4, 3, 1, 5).to(dtype, memory_format=layout).requires_grad_()
    weight, bias = torch.ones(6, dtype=dtype)[::2].requires_grad_(), torch.ones(3).requires_grad_()

    def made():
        y = bnkernels.batch_norm(x, None, None, weight, bias, True, activation="relu")
        return [y.detach(), *torch.autograd.grad(y, [x, weight, bias], x.detach())]

    directly, seen, empty_like = made(), [], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda like: seen.append(like) or empty_like(like))
    torch.testing.assert_close(directly, made(), rtol=0, atol=0, check_stride=True)
    assert len(seen) == 2 and all(t.untyped_storage().resizable() for t in directly)
