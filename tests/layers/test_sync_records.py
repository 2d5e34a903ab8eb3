"""Processes that fall out of step, and processes that take different routes."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bnkernels
from backends import CARDS, FASTEST, served_by
from emulator import load
from oracle import DTYPES, draw
from processes import in_processes
from shares import check_share


@contextlib.contextmanager
def _served_by(name):
    with served_by(name) as backend:
        yield
    assert bool(backend.calls) == (name is not None)


def _mismatches(rank):
    """Pairs of a layer and a step, which only this rank's peer takes otherwise."""
    x = torch.tensor([[1.0], [3.0]], requires_grad=True)
    layer = bnkernels.SyncBatchNorm(1, momentum=1.0)
    y = layer(x)
    yield layer, lambda: layer(x + 4) if rank else torch.autograd.grad(y[0], x)[0], "a backward"
    wide = bnkernels.SyncBatchNorm(3 + rank, momentum=None, activation="relu")
    yield wide, lambda: wide(torch.randn(4, 3 + rank)), "rank 1 is in a forward of 4 channels"


def _both_raise(rank, names):
    with _served_by(names[rank]):
        for layer, step, message in _mismatches(rank):
            before = copy.deepcopy(layer.state_dict())
            with pytest.raises(RuntimeError, match=f"out of step.*{message}"):
                step()
            torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
        torch.manual_seed(0)
        check_share(rank, (3, 5), draw((8, 5, 2, 2)), same_bits=False)  # the group still works


@pytest.mark.parametrize("names", [(FASTEST, FASTEST), (FASTEST, None)], ids=str)
def test_ranks_out_of_step_all_raise_and_keep_their_buffers(names):
    in_processes(2, _both_raise, names)


def _both_give_nan(rank, name):
    unseen = mock.patch("bnkernels._fallback.records.is_on_host", return_value=False)
    with _served_by(name), unseen:
        for layer, step, _ in _mismatches(rank):
            before = copy.deepcopy(layer.state_dict())
            assert step().isnan().all()
            torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", [FASTEST, *CARDS, None])
def test_a_mismatch_that_only_the_device_sees_gives_nan_and_keeps_the_buffers(name):
    if name in CARDS:
        load(name)  # build it once, here
    in_processes(2, _both_give_nan, name)


def _mixed_routes(rank):
    with _served_by([FASTEST, None][rank]):
        for dtype in DTYPES:
            for shares in ((3, 5), (0, 8), (8, 0)):
                data = draw((8, 5, 4, 4), dtype, residual=True)
                check_share(rank, shares, data, same_bits=False, activation="relu")
        check_share(rank, (3, 5), draw((8, 5, 4, 4), mean=1000.0), 1e-3, same_bits=False)

        x, kept = torch.randn(16, 4, 8, 8).half().requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes), id):
            bnkernels.SyncBatchNorm(4, activation="relu")(x)
        assert x.nbytes < sum(kept) < 1.6 * x.nbytes


def test_a_rank_that_pytorch_serves_works_beside_one_that_the_kernels_serve():
    in_processes(2, _mixed_routes)


def _data_parallel(_):
    ours = bnkernels.convert(nn.Sequential(nn.SyncBatchNorm(3), nn.BatchNorm1d(3)), sync=True)
    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in ours)
    DistributedDataParallel(ours)(torch.randn(4, 3)).sum().backward()
    with pytest.raises(ValueError, match="only work with GPU"):
        DistributedDataParallel(nn.Sequential(ours, nn.SyncBatchNorm(3)))


def test_it_is_an_instance_of_the_stock_class_which_alone_ddp_refuses_on_the_cpu():
    in_processes(2, _data_parallel)
