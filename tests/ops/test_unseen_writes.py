"""`recompute()` changes no gradient, whatever was written to an output."""

import contextlib
import copy
import gc
import itertools
import os
import random
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import bnkernels
from bnkernels import _torch
from processes import in_processes
from rebuilding import Use, assert_identical, block, check_rebuilt, forwards, memory_of

COUNT = 3 * int(os.environ.get("BNKERNELS_TEST_EXAMPLES", 60))


def _shift(y):
    y.data[1:, :2] = y.data[:-1, :2].clone()


def _swap_memory(y):
    values = y.detach().clone()
    y.untyped_storage().resize_(0)
    y.untyped_storage().resize_(values.nbytes)
    y.data.copy_(values + 1)


WRITES = {
    "data": lambda y: y.data.clamp_(max=0.5),
    "a shift of frames": _shift,
    "dlpack": lambda y: torch.from_dlpack(y.detach()).mul_(2),
    "unsafe_chunk": lambda y: y.detach().unsafe_chunk(2)[1].add_(1),
    "the storage": lambda y: y.untyped_storage().fill_(0),
    "a resized storage": _swap_memory,
    "out": lambda y: torch.neg(y.detach(), out=y.data),
    "numpy": lambda y: y.detach().numpy().fill(3) if y.is_cpu else y.data.fill_(3),
    "one bit": lambda y: y.data.view(torch.int32)[-1, -1, -1, -1].add_(1),
}


class Graph(nn.Module):
    """Its `steps` each take some earlier tensors, and add one."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.parts = nn.ModuleList(
            {
                "norm": lambda: bnkernels.BatchNorm2d(4, activation="silu"),
                "add and norm": lambda: bnkernels.BatchNorm2d(4, activation="relu"),
                "pointwise": lambda: nn.Conv2d(4, 4, 1),
                "convolution": lambda: nn.Conv2d(4, 4, 3, padding=1),
            }.get(kind, nn.Identity)()
            for kind, *_ in steps
        )

    def forward(self, x):
        tensors, inputs = [x * 1], []
        for (kind, first, second), part in zip(self.steps, self.parts):
            a, b = tensors[first], tensors[second]
            if kind.endswith("norm") and not torch.compiler.is_compiling():
                inputs.append(memory_of(a))
            # A write to what a batch norm has read spoils its own backward, in stock too.
            if kind in WRITES and memory_of(a) not in inputs:
                WRITES[kind](a)
            tensors.append(
                part(a, b) if kind == "add and norm" else a * b if kind == "mul" else part(a)
            )
            del tensors[:-3], a, b
        return sum(tensor.sum() for tensor in tensors)


def assert_exact(steps, device="cpu", around=contextlib.nullcontext):
    model, x = Graph(steps).to(device), torch.randn(4, 4, 5, 5, device=device)
    models = copy.deepcopy(model), model
    for recomputes, model in enumerate(models):
        with around(), block(recomputes):
            loss = model(x.requires_grad_())
        loss.backward()
    assert_identical(*models)


def chain(*kinds):
    return [(kind, -1, -1) for kind in kinds]


def copying_hooks():
    return saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


@pytest.mark.parametrize("around", [contextlib.nullcontext, copying_hooks])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_or_after_the_output_is_saved(main_backend, write, around):
    tail = chain("norm", "convolution", "norm", "convolution")
    for steps in (chain(write, "convolution"), [*chain("convolution"), (write, -2, -2)]):
        assert_exact([*chain("norm"), *steps, *tail], main_backend.device, around)


@pytest.mark.parametrize("count", [1, 2], ids=["one thread", "two threads"])
def test_random_graphs_with_writes(cpu, threads, count):
    threads(count)  # with one, a pointwise convolution asks to write to its input
    for seed in range(COUNT):
        rng = random.Random(seed)
        kinds = ["norm"] * 4 + ["add and norm", "pointwise", "convolution", "mul"] * 2
        steps = chain("convolution", "norm")
        for _ in range(8):
            kind = rng.choice([*WRITES] if rng.random() < 0.2 else kinds)
            steps.append((kind, -rng.choice([1, 1, 2, 3]), -rng.randint(1, 3)))
        try:
            assert_exact(steps, around=rng.choice([contextlib.nullcontext, copying_hooks]))
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}: {steps}") from failure


def residual_chain(rng, writes):
    """Blocks whose residual is mostly the block before's output, with steps between them."""
    steps = chain("convolution", rng.choice(["norm", "convolution"]))
    for _ in range(rng.randint(2, 12)):
        if rng.random() < 0.3:
            steps += chain(rng.choice([*writes, "mul", "norm"]))
        steps += chain(rng.choice(["pointwise", "convolution"]))
        steps.append(("add and norm", -1, -rng.choice([2, 2, 2, 2, 1, 3])))
        if writes and rng.random() < 0.2:  # to the residual, after it was added
            steps += [(rng.choice(writes), -3, -3), ("identity", -2, -2)]
    return steps


@pytest.mark.parametrize("count", [1, 2], ids=["one thread", "two threads"])
def test_random_residual_chains_with_writes(cpu, threads, count):
    threads(count)
    for seed in range(COUNT):
        left_out = "numpy" if seed % 2 else "a resized storage"  # NumPy forbids a later resize
        steps = residual_chain(rng := random.Random(seed), [w for w in WRITES if w != left_out])
        try:
            assert_exact(steps, around=rng.choice([contextlib.nullcontext, copying_hooks]))
        except AssertionError as failure:
            raise AssertionError(f"seed {seed}: {steps}") from failure


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_residual_chains_that_are_compiled(cpu, seed):
    model, x = Graph(residual_chain(random.Random(seed), [])), torch.randn(4, 4, 5, 5)
    models, rebuilds = (copy.deepcopy(model), bnkernels.convert(model, recompute=True)), []
    for each in models:
        torch.compiler.reset()
        loss = torch.compile(each, backend="aot_eager", fullgraph=True, dynamic=seed > 1)(x)
        cpu.calls.clear()
        loss.backward()
        rebuilds.append(forwards(cpu))
    assert rebuilds[0] == 0 < rebuilds[1]
    assert_identical(*models)


def _all_reduce(_):
    def reduce(y):
        with torch.no_grad():
            dist.all_reduce(y)

    with mock.patch.dict(WRITES, all_reduce=reduce):
        assert_exact(chain("norm", "all_reduce", "convolution"))


def test_a_collective_in_place():
    in_processes(2, _all_reduce)


@pytest.mark.parametrize("read", [torch.Tensor.data_ptr, lambda y: y.detach().numpy().sum()])
def test_on_the_cpu_an_output_that_was_only_read_is_still_freed(cpu, read):
    layer = bnkernels.BatchNorm2d(4)
    check_rebuilt(lambda: layer(torch.randn(6, 4, 5, 5)), lambda y: (read(y), y)[1])


def test_an_output_is_freed_while_the_forward_goes_on(cpu):
    layer = bnkernels.BatchNorm2d(4)
    with bnkernels.recompute():
        y = layer(torch.randn(6, 4, 5, 5))
        loss, memory = Use.apply(y, id), memory_of(y)
        del y
        layer(torch.randn(6, 4, 5, 5))
        assert memory() is None
    loss.backward()


def test_an_output_is_an_ordinary_tensor_after_the_block(cpu):
    with bnkernels.recompute():
        y = bnkernels.BatchNorm2d(4)(torch.randn(6, 4, 5, 5))
    assert not torch._C._is_cow_tensor(y) and not vars(y.untyped_storage())


def test_the_block_can_be_entered_again_and_can_decorate(cpu):
    layer, context, memories = bnkernels.BatchNorm2d(4), bnkernels.recompute(), []

    def step():
        y = layer(torch.randn(6, 4, 5, 5))
        memories.append(memory_of(y))
        return Use.apply(y, id)

    for _ in range(2):
        with context, context:
            first = step()
        second = context(step)()
        assert not any(memory() for memory in memories)
        (first + second).backward()


def test_no_ctrl_c_is_lost(cpu, monkeypatch):
    """A timer raises it, wherever the step then is."""
    lost, model = [], Graph(chain(*["norm", "convolution"] * 4))

    def train():
        """In a frame of its own: Python 3.13.0 lets a signal at a loop's end skip a `with`."""
        while not lost:
            model(torch.randn(4, 4, 5, 5)).backward()

    # Python drops one that lands in code which the collector calls. Hypothesis has such a callback,
    # and earlier tests' garbage may have finalisers.
    gc.collect()
    callbacks, gc.callbacks[:] = gc.callbacks[:], []
    monkeypatch.setattr(sys, "unraisablehook", lost.append)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for trial in range(100):
            with pytest.raises(KeyboardInterrupt), bnkernels.recompute():
                signal.setitimer(signal.ITIMER_REAL, 1e-3 + trial * 7e-5)
                train()
                pytest.fail(f"it was lost in {lost[0].object}")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        gc.callbacks[:] = callbacks


@pytest.mark.parametrize("when", ["inside", "after"])
@pytest.mark.parametrize("what", ["our output", "its view", "our input", "another tensor"])
def test_data_that_is_swapped_after_it_was_saved(main_backend, what, when):
    """autograd holds a node's input itself, so the backward then reads the new data."""
    parts = nn.Conv2d(4, 4, 1), bnkernels.BatchNorm2d(4, activation="silu"), nn.Conv2d(4, 4, 3)
    model = nn.Sequential(*parts).to(main_backend.device)
    models, x = (copy.deepcopy(model), model), torch.randn(4, 4, 5, 5, device=main_backend.device)
    for recomputes, (first, norm, last) in enumerate(models):
        with block(recomputes):
            y = norm(h := first(x))
            y = y[1:] if what == "its view" else y * 2 if what == "another tensor" else y
            loss, swapped = last(y).square().sum(), h if what == "our input" else y
            if when == "inside":
                swapped.data = swapped.data.sign()
        if when == "after":
            swapped.data = swapped.data.sign()
        if (what, when) != ("its view", "after"):  # see the limits in docs/memory.md
            del y, h, swapped
        loss.backward()
    assert_identical(*models)


def test_a_ctrl_c_at_any_line_of_entering_or_leaving_leaves_no_hooks(cpu):
    layer, x = bnkernels.BatchNorm2d(4), torch.randn(6, 4, 5, 5)

    def step():
        with bnkernels.recompute():
            layer(x)

    def interrupt(frame, event, _):
        """Python looks for signals when a function starts, and when a call returns."""
        is_ours = "recompute" in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(countdown) == 0:
            raise KeyboardInterrupt

    step()
    for chosen in itertools.count():
        countdown = itertools.count(chosen, -1)
        try:
            sys.setprofile(interrupt)
            step()
            break
        except KeyboardInterrupt:
            assert _torch.top_hooks(False) is None
        finally:
            sys.setprofile(None)
    assert chosen > 10 and torch.func.grad(torch.sin)(torch.zeros(())) == 1


def test_a_call_looks_at_few_of_the_outputs_that_are_still_held(cpu):
    layer, outputs = bnkernels.BatchNorm1d(4), [torch.randn(3, 4)]
    with mock.patch.object(_torch, "uses_at", wraps=_torch.uses_at) as looks, bnkernels.recompute():
        for _ in range(400):
            outputs.append(layer(outputs[-1].sin()))
        assert looks.call_count < 400 * 15
        memories = [memory_of(output) for output in outputs[1:200]]
        del outputs[1:200]
        for _ in range(400):
            layer(outputs[0])
        assert not any(memory() for memory in memories), "the old ones are never freed"
