"""Whole networks under `recompute()` get the gradients that they get without it, to the bit."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from backends import FASTEST, using
from models import Block
from packages import needs_torchscript
from processes import in_processes
from rebuilding import (
    assert_identical,
    block,
    check_rebuilt,
    forwards,
    memory_of,
    not_counting_checks,
)

LAYERS = REBUILT = 5  # the shortcut's output is rebuilt as the last layer's residual


def network(**options):
    stem = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.SiLU()
    neck = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    return bnkernels.convert(nn.Sequential(*stem, *neck, Block(4, 6)), fuse=True, **options)


def compare(backend, step, rebuilds=REBUILT, model=None):
    """`step(model, x, block)` runs with an idle block and with `recompute()`."""
    model = (model or network()).to(backend.device)
    models, counts = (copy.deepcopy(model), model), []
    x = torch.randn(4, 3, 6, 6, device=backend.device)
    for recomputes, model in enumerate(models):
        backend.calls.clear()
        with not_counting_checks(backend):
            step(model, x.clone().requires_grad_(), lambda on=recomputes: block(on))
        counts.append(forwards(backend))
    assert_identical(*models)
    assert counts[1] - counts[0] == rebuilds


def loss_of(model, x, *contexts):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return model(x).float().sin().sum()


def plain_step(model, x, block):
    loss_of(model, x, block).backward()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_step(main_backend, memory_format):
    compare(main_backend, plain_step, model=network().to(memory_format=memory_format))


def test_autocast(cpu):
    def step(model, x, block):
        loss_of(model, x, block, lambda: torch.autocast("cpu")).backward()

    compare(cpu, step, 3)  # the loss saves a float32 copy of the last output


def test_frozen_layers(cpu):
    compare(cpu, plain_step, model=bnkernels.freeze(network(), affine=False))
    compare(cpu, plain_step, 1, bnkernels.freeze(network()))  # only the SiLU needs its input


def test_a_dispatch_mode(cpu):
    def step(model, x, block):
        with FlopCounterMode(display=False):
            plain_step(model, x, block)

    compare(cpu, step)


def test_retain_graph(cpu):
    def step(model, x, block):
        loss = loss_of(model, x, block)
        loss.backward(retain_graph=True), loss.backward()

    compare(cpu, step, 2 * REBUILT)


@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives")
@pytest.mark.parametrize("inside", [False, True])
def test_a_gradient_penalty(cpu, inside):
    def step(model, x, block):
        with block() if inside else contextlib.nullcontext():
            (slope,) = torch.autograd.grad(loss_of(model, x, block), x, create_graph=True)
            slope.square().sum().backward()

    compare(cpu, step, 2 * REBUILT - 2)  # the second backward does not need the last output


@pytest.mark.filterwarnings("ignore:bnkernels.*first derivatives", "ignore:There is a performance")
def test_batched_gradients(cpu):
    def step(model, x, block):
        weight, scales = model[3].weight, torch.tensor([1.0, 2.0])
        grads = torch.autograd.grad(loss_of(model, x, block), weight, scales, is_grads_batched=True)
        weight.grad = grads[0].sum(0)

    compare(cpu, step)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(cpu, reentrant):
    def step(model, x, block):
        loss = checkpoint(loss_of, model, x, block, use_reentrant=reentrant)
        loss.backward(retain_graph=True), loss.backward()

    compare(cpu, step, 2 * REBUILT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_around_a_checkpoint_whose_input_is_then_rebuilt(cpu, reentrant):
    def step(model, x, block):
        with block():
            y = checkpoint(model[5], model[:5](x), use_reentrant=reentrant)
        y.sin().sum().backward()

    compare(cpu, step, 2)


def test_save_on_cpu(main_backend):
    """What it takes off a card is not brought back to rebuild from."""
    rebuilds = REBUILT if torch.device(main_backend.device).type == "cpu" else 0
    compare(main_backend, lambda m, x, on: loss_of(m, x, save_on_cpu, on).backward(), rebuilds)


def test_earlier_hooks_get_every_other_tensor_and_are_asked_for_each_once(cpu):
    stores, originals = [], []

    def step(model, x, block):
        store, keys = {}, itertools.count()

        def pack(tensor):
            store[key := next(keys)] = tensor.detach().clone()
            originals.append(memory_of(tensor) if tensor.ndim == 4 and not tensor.is_leaf else None)
            return key, store[key]  # which shows that it has stayed on its device

        hooks = functools.partial(saved_tensors_hooks, pack, lambda packed: store.pop(packed[0]))
        loss = loss_of(model, x, hooks, block)
        assert not any(memory and memory() is not None for memory in originals)
        stores.append(len(store))
        loss.backward()
        assert not store

    compare(cpu, step)
    assert (
        stores[0] - stores[1] == REBUILT
    )  # the block's input has two users, and the shortcut's output none


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@needs_torchscript
def test_a_trace_records_nothing_of_it():
    model, x = network().eval(), torch.randn(4, 3, 6, 6)

    class Wrapped(nn.Sequential):
        def forward(self, x):
            with bnkernels.recompute():
                return self[0](x)

    torch.testing.assert_close(torch.jit.trace(Wrapped(model), x)(x), model(x))


def _synchronised(rank):
    collectives, gather = [], bnkernels._fallback.records.gather
    bnkernels._fallback.records.gather = lambda *a: collectives.append(1) or gather(*a)
    model = network(sync=True)
    torch.manual_seed(rank)

    def step(model, x, block):
        collectives.clear()
        plain_step(DistributedDataParallel(model), x[rank:], block)
        assert len(collectives) == 2 * LAYERS

    with using(FASTEST) as backend:
        compare(backend, step, 3, model)  # the add is not fused past a synchronised shortcut
        plain = bnkernels.SyncBatchNorm(4)
        check_rebuilt(lambda: plain(torch.randn(3, 4, 5, 5), plain(torch.randn(3, 4, 5, 5) + rank)))
        layer = bnkernels.SyncBatchNorm(4, activation="mish")
        check_rebuilt(lambda: layer(torch.randn(3 + dist.get_rank(), 4, 5, 5) + rank))


def test_sync_and_ddp():
    in_processes(2, _synchronised)
