"""`recompute()` rebuilds outputs that had a residual, through chains of any length."""

import contextlib
import copy
import gc
import itertools
import sys

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import bnkernels
from models import Block
from rebuilding import Use, assert_identical, block, forwards, memory_of, not_counting_checks

SHAPE = 6, 4, 5, 5


@pytest.fixture(autouse=True)
def _no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


def inputs():
    return torch.randn(SHAPE, requires_grad=True) + 1


def copying_hooks():
    return saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


def run_chain(length, start, order=lambda outputs: outputs, each=lambda i, y: None):
    """Each output is saved once, in that order. Returns the loss, the memories of the outputs that
    are still there, and a check of what the backward was given."""
    layer, outputs, got = bnkernels.BatchNorm2d(4, activation="relu"), [], {}
    with bnkernels.recompute():
        y = start(layer)
        for i in range(length):
            outputs.append((i, y := layer(inputs(), y)))
        want = {i: y.detach().clone() for i, y in outputs}
        loss = sum(
            Use.apply(y, lambda t, i=i: got.update({i: t.clone()})) for i, y in order(outputs)
        )
        memories = [memory_of(y) for _, y in outputs]
        for i, y in outputs:
            each(i, y)
        del y, outputs[:]
    kept = [i for i, memory in enumerate(memories) if memory() is not None]
    return (
        loss,
        kept,
        lambda: torch.testing.assert_close(got, {i: want[i] for i in got}, rtol=0, atol=0),
    )


def from_ours(layer):
    return layer(inputs())


def test_a_chain_that_starts_at_one_of_our_outputs_keeps_nothing(cpu):
    loss, kept, check = run_chain(5, from_ours)
    loss.backward()
    assert kept == [] and forwards(cpu) == 6 + 6  # each is written, and rebuilt once
    check()


@pytest.mark.parametrize(
    "start",
    [
        lambda _: inputs(),
        lambda _: torch.randn(100, *SHAPE[1:])[:6],
        lambda _: inputs().double(),
        lambda _: torch.ones(()).expand(SHAPE),
        lambda layer: from_ours(layer).detach(),
        lambda layer: from_ours(layer).transpose(2, 3),
        lambda layer: from_ours(layer).mul_(2),
        lambda layer: (y := from_ours(layer), y.data.add_(1))[0],
    ],
    ids=["other", "a slice", "float64", "expanded", "detached", "a view", "changed", "unseen"],
)
def test_any_other_start_keeps_the_first_output_and_not_its_residual(cpu, start):
    residuals = []
    loss, kept, check = run_chain(
        4, lambda layer: (r := start(layer), residuals.append(memory_of(r)))[0]
    )
    assert kept == [0] and residuals[0]() is None
    loss.backward()
    check()


def test_a_first_output_that_nothing_saves_is_not_kept_beside_the_next(cpu):
    loss, kept, check = run_chain(4, lambda _: inputs(), lambda outputs: outputs[2:])
    assert kept == [2]
    loss.backward()
    check()


def test_a_first_output_that_can_still_be_written_to_serves_no_other(cpu):
    held = []
    loss, kept, check = run_chain(4, lambda _: inputs(), each=lambda i, y: i or held.append(y))
    assert kept == [0, 1]
    values = held[0].detach().clone()
    held[0].data.zero_()
    held[0].register_hook(lambda _: None)
    torch.autograd.grad(loss, held, retain_graph=True)
    held[0].data.copy_(values)
    loss.backward()
    check()


@pytest.mark.parametrize("start", [from_ours, lambda _: inputs()], ids=["ours", "other"])
@pytest.mark.parametrize(
    "write", [torch.Tensor.zero_, lambda y: y.data.zero_()], ids=["seen", "unseen"]
)
@pytest.mark.parametrize("when", ["inside", "after"])
def test_a_residual_may_change_once_it_was_added(cpu, start, write, when):
    layer, got = bnkernels.BatchNorm2d(4), []
    with bnkernels.recompute():
        residual = layer(inputs(), start(layer))
        unused = Use.apply(residual, id)
        y = layer(inputs(), residual)
        loss, want = Use.apply(y, got.append), y.detach().clone()
        del y
        layer(inputs())
        if when == "inside":
            write(residual.detach())
    if when == "after":
        write(residual.detach())
    del residual
    loss.backward()
    assert torch.equal(got[0], want) and unused.requires_grad


@pytest.mark.parametrize(
    "order",
    [list, lambda outputs: outputs[::-1], lambda outputs: outputs[::7]],
    ids=["last first", "first first", "sparse"],
)
def test_a_thousand_blocks_are_rebuilt_at_most_twice_each_with_no_recursion(cpu, order):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(300)
    try:
        loss, kept, check = run_chain(1000, from_ours, order)
        cpu.calls.clear()
        loss.backward()
    finally:
        sys.setrecursionlimit(limit)
    assert kept == [] and 990 < forwards(cpu) <= 2 * 1001
    check()


def _kept_and_peak(model, x, recomputes):
    def totals(action):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            action()
        events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return [*itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")]

    def forward():
        with block(recomputes):
            losses.append(model(x).sum())

    losses = []
    return totals(forward)[-1] / x.nbytes, max(
        totals(lambda: (forward(), losses.pop().backward()))
    ) / x.nbytes


def test_a_long_chain_is_never_all_in_memory(cpu):
    model = bnkernels.convert(nn.Sequential(*(Block(4, 4) for _ in range(64))), fuse=True)
    kept, peak = _kept_and_peak(model, torch.randn(8, 4, 32, 32), True)
    assert kept < 64 * 2.1 and peak < kept + 64 / 8 + 16  # each block keeps its two norms' inputs


@pytest.mark.parametrize(("later", "is_once"), [(2, False), (20, True)])
def test_a_long_chain_is_rebuilt_once_if_the_backward_has_freed_that_much(cpu, later, is_once):
    layer, y = bnkernels.BatchNorm2d(4, activation="relu"), None
    with bnkernels.recompute():
        for _ in range(20):
            y = layer(inputs() if y is None else y * y, y)
        for _ in range(later):
            y = layer(y * y)
        loss = (y * y).sum()
        del y
    cpu.calls.clear()
    loss.backward()
    assert (forwards(cpu) == 20 + later) == is_once


def _instance_norm(channels):
    return nn.InstanceNorm2d(channels, affine=True)


MODELS = {
    "batch norm": lambda m: m,
    "instance norm": lambda m: m,
    "ghost batches": lambda m: bnkernels.convert(m, ghost_size=2),
    "frozen": lambda m: bnkernels.freeze(m, affine=False),
    "synchronised": lambda m: bnkernels.convert(m, sync=True),
}


def blocks(name, projects):
    norm = _instance_norm if name == "instance norm" else nn.BatchNorm2d
    parts = (
        Block(4, 5 if projects else 4, norm),
        *(Block(*[4 + projects] * 2, norm) for _ in range(9)),
    )
    return bnkernels.convert(MODELS[name](nn.Sequential(*parts)), fuse=True)


def assert_saves_and_is_exact(backend, model, step):
    model, x = model.to(backend.device), torch.randn(4, 4, 3, 3, device=backend.device)
    models, counts = (copy.deepcopy(model), model), []
    for recomputes, model in enumerate(models):
        backend.calls.clear()
        with not_counting_checks(backend):
            step(model, x.clone().requires_grad_(), lambda on=recomputes: block(on))
        counts.append(sum(call.has_residual for call in backend.calls))
    assert_identical(*models)
    assert counts[1] - counts[0] >= 6  # the ends of the chain may be kept


def loss_of(model, x, *contexts):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return model(x).float().sin().sum()


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_layer(main_backend, name):
    assert_saves_and_is_exact(
        main_backend, blocks(name, True), lambda *given: loss_of(*given).backward()
    )


def _twice(loss):
    loss.backward(retain_graph=True), loss.backward()


def _penalty(model, x, block):
    torch.autograd.grad(loss_of(model, x, block), x, create_graph=True)[0].square().sum().backward()


def _inside(model, x, block):
    with block():
        loss_of(model, x).backward()


STEPS = {
    "retain_graph": lambda *given: _twice(loss_of(*given)),
    "a gradient penalty": _penalty,
    "a backward inside the block": _inside,
    "autocast": lambda *given: loss_of(*given, lambda: torch.autocast("cpu")).backward(),
    "save_on_cpu": lambda m, x, block: loss_of(m, x, save_on_cpu, block).backward(),
    "hooks that copy": lambda m, x, block: _twice(loss_of(m, x, copying_hooks, block)),
    "a checkpoint": lambda *given: _twice(checkpoint(loss_of, *given, use_reentrant=False)),
    "a reentrant one": lambda *given: checkpoint(loss_of, *given, use_reentrant=True).backward(),
}


@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives")
@pytest.mark.parametrize("projects", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_each_workflow(cpu, step, projects):
    assert_saves_and_is_exact(cpu, blocks("batch norm", projects), STEPS[step])


def test_a_changed_input_earlier_in_the_chain_gives_autograds_error(cpu):
    layer, x, other = bnkernels.BatchNorm2d(4), inputs(), inputs()
    with bnkernels.recompute():
        loss = (layer(inputs(), layer(x)) * other).sum()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, other)


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_leaks(cpu, runs_backward):
    layer, memories, y = bnkernels.BatchNorm2d(4), [], inputs()
    with bnkernels.recompute():
        for _ in range(20):
            y = layer(x := y * y, y)
            memories += memory_of(x), memory_of(y)
        loss = y.sum()
        del x, y
    loss.backward() if runs_backward else (loss := None)
    assert not any(memory() for memory in memories)
