"""`recompute()` beside cuDNN's search, and beside the allocator's care for other streams."""

import copy
import ctypes
import gc
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode

import bnkernels
from bnkernels import _torch
from bnkernels._ops.recompute import writes
from cards import ON_THE_MOCK, needs_a_card, needs_two_cards, not_on_the_mock
from processes import in_processes
from rebuilding import Use, assert_identical, block, memory_of

pytestmark = needs_a_card
CYCLES = 10**9  # for which a real card is held up: about half a second


def chain():
    """Each convolution has a shape of its own, for which cuDNN must search."""
    pairs = itertools.pairwise([8, 16, 24, 32, 40])
    parts = ((nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.SiLU()) for a, b in pairs)
    return nn.Sequential(*itertools.chain(*parts), nn.Conv2d(40, 8, 1)).cuda()


@pytest.fixture
def searching(monkeypatch):
    """Runs a function in a new thread, for which cuDNN has forgotten its earlier searches."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with ThreadPoolExecutor(1) as thread:
        yield lambda function: thread.submit(function).result()


def _kept(model, x):
    gc.collect()
    before = torch.cuda.memory_allocated()
    loss = model(x).sum()
    kept = torch.cuda.memory_allocated() - before
    loss.backward()
    return kept


def test_the_first_step_keeps_no_more_when_cudnn_searches(searching):
    model, x = chain(), torch.randn(4, 8, 16, 16, device="cuda")
    ours = bnkernels.convert(copy.deepcopy(model), fuse=True, recompute=True)
    first, later = searching(lambda: [_kept(ours, x) for _ in range(2)])
    assert first <= 1.1 * later and later < 0.6 * _kept(bnkernels.convert(model, fuse=True), x)


@needs_two_cards
def test_so_does_each_step_of_data_parallel(monkeypatch):
    model = bnkernels.convert(chain(), fuse=True, recompute=True)
    model, x = nn.DataParallel(model), torch.randn(8, 8, 16, 16, device="cuda")
    without = _kept(model, x)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert _kept(model, x) <= 1.1 * without


def _touched(model, x, touch):
    """The first layer's output is touched after a convolution has saved it."""
    y = model[:2](x)
    z = model[3](y)
    touch(y)
    del y
    return model[4:](z).square().sum()


def test_a_real_write_is_still_seen_when_cudnn_searches(searching):
    model, x = bnkernels.convert(chain()), torch.randn(4, 8, 16, 16, device="cuda")
    twin = copy.deepcopy(model)

    def steps():
        for own, recomputes in ((model, True), (twin, False)):
            with block(recomputes):
                loss = _touched(own, x, lambda y: y.data[-1, -1, -1, -1].add_(1))
            loss.backward()

    searching(steps)
    assert_identical(model, twin)


def test_a_step_with_no_search_waits_for_no_comparison(searching, monkeypatch):
    model, x = bnkernels.convert(chain()), torch.randn(4, 8, 16, 16, device="cuda")
    waits, synchronize = [], torch.cuda.synchronize
    monkeypatch.setattr(torch.cuda, "synchronize", lambda card: waits.append(synchronize(card)))

    def step():
        waits.clear()
        with bnkernels.recompute():
            _touched(model, x, torch.Tensor.data_ptr)
        return len(waits)

    assert searching(step) > 0 and searching(step) == 0


def _by_record_stream(y, stream):
    y.record_stream(stream)
    stream.wait_stream(torch.cuda.default_stream())


def _by_a_future(y, _):
    """`wait` calls the allocator from C++."""
    future = torch.futures.Future(devices=[y.device])
    with torch.cuda.stream(torch.cuda.default_stream()):
        future.set_result(y)
    future.wait()


@pytest.mark.parametrize("hand_over", [_by_record_stream, _by_a_future])
def test_memory_that_another_stream_reads_is_not_reused(hand_over):
    layer, stream = bnkernels.BatchNorm2d(8).cuda(), torch.cuda.Stream()
    x = torch.randn(8, 8, 16, 16, device="cuda")
    want = layer(x).detach().neg()
    torch.full_like(x, 7)  # loading a kernel may wait for every stream
    with bnkernels.recompute():
        y = layer(x)
        loss, memory = Use.apply(y, id), memory_of(y)
        with torch.cuda.stream(stream):
            got = torch.empty_like(x)
            torch.cuda._sleep(CYCLES)
            hand_over(y, stream)
            torch.neg(y.detach(), out=got)
        del y
    assert memory() is None and not stream.query()
    others = [torch.full_like(x, 7) for _ in range(40)]
    stream.synchronize()
    assert torch.equal(got, want), "it was overwritten"
    del loss, others


def _pending_bytes():
    """Of tensors that were freed, but that another stream may still use."""
    statistics = torch.cuda.memory_stats()
    return statistics["active_bytes.all.current"] - statistics["allocated_bytes.all.current"]


def _sends_to_itself(_):
    layer, x = bnkernels.BatchNorm2d(8).cuda(), torch.randn(8, 8, 64, 64, device="cuda")
    got, pending = torch.empty_like(x), []
    for recomputes in (False, False, True):  # the first round sets NCCL up
        torch.cuda.synchronize(), torch.cuda.empty_cache()
        with block(recomputes):
            pair = dist.P2POp(dist.isend, layer(x).detach(), 0), dist.P2POp(dist.irecv, got, 0)
            torch.cuda._sleep(CYCLES)
            dist.batch_isend_irecv(list(pair))
            del pair
        pending.append(_pending_bytes())
    assert pending[1:] == [x.nbytes] * 2


@not_on_the_mock("has no NCCL")
def test_nor_is_memory_that_nccl_is_sending():
    in_processes(1, _sends_to_itself, backend="nccl")


def test_nor_is_an_input_from_which_another_stream_rebuilds():
    layer, stream = bnkernels.BatchNorm2d(8).cuda(), torch.cuda.Stream()
    x, weight = torch.randn(8, 8, 16, 16, device="cuda"), torch.ones(1, device="cuda")
    with bnkernels.recompute():
        y = layer(x)
        with torch.cuda.stream(stream):
            _by_record_stream(y, stream)
            loss = (y * weight.requires_grad_()).sum()
        del y
    torch.cuda.synchronize(), torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
        torch.autograd.grad(loss, weight)
    size = x.nbytes
    del x, loss
    assert _pending_bytes() >= size


def test_record_stream_still_takes_fake_tensors_and_subclasses():
    class Own(torch.Tensor):
        pass

    x, stream = torch.randn(4, 3, device="cuda"), torch.cuda.Stream()
    with bnkernels.recompute():
        y = bnkernels.BatchNorm1d(3).cuda()(x)
        assert writes.is_untouched(y)
        x.as_subclass(Own).record_stream(stream)
        with FakeTensorMode():
            torch.empty(3, device="cuda").record_stream(stream)


ALLOCATOR = """
#include <stdlib.h>
void* allocate(size_t n, int card, void* stream) { return aligned_alloc(512, (n / 512 + 1) * 512); }
void release(void* memory, size_t n, int device, void* stream) { free(memory); }
"""
WITH_ALLOCATOR = """
import pytest, torch, bnkernels
allocator = torch.cuda.memory.CUDAPluggableAllocator("./allocator.so", "allocate", "release")
torch.cuda.memory.change_current_allocator(allocator)
torch.backends.cudnn.benchmark = True
layer = bnkernels.convert(torch.nn.BatchNorm1d(4).cuda(), recompute=True)
with pytest.warns(match="does nothing on a GPU: a pluggable allocator") as given:
    for _ in range(2):
        layer(torch.randn(8, 4, device="cuda")).sum().backward()
assert len(given) == 1 and layer.bias.grad.tolist() == [16] * 4
"""


@pytest.mark.skipif(not ON_THE_MOCK, reason="its allocator hands out the host's memory")
def test_a_pluggable_cuda_allocator_is_named_once_when_cudnn_may_search(tmp_path):
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "allocator.so"]
    subprocess.run(build, input=ALLOCATOR, text=True, cwd=tmp_path, check=True)
    subprocess.run([sys.executable, "-c", WITH_ALLOCATOR], cwd=tmp_path, check=True)


def test_the_cuda_allocator_keeps_its_own_table_of_methods():
    """A copy would have to guess the table's length."""
    assert not writes.allocator_records_streams.failure
    allocator = ctypes.c_size_t.from_address(_torch.gpu_allocator()[0]).value
    table = ctypes.c_size_t.from_address(allocator).value
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= table < end:
            mapping = line
    assert " r--p " in mapping and "libc10_" in mapping
