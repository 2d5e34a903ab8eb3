"""The kernels inside torch's CUDA runtime: streams, graphs, a second card, and a collective."""

import copy
from unittest import mock

import pytest
import torch

import bnkernels
from cards import needs_a_card, needs_two_cards
from oracle import FORCED, assert_within, check, compare, draw, expected, ours, padded
from processes import in_processes

pytestmark = needs_a_card
SHAPE = (16, 16, 28, 28)


@pytest.mark.parametrize("variant", FORCED)
def test_graph_capture(variant):
    data, graph = draw(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ours(data, variant=variant)
    data.x.mul_(2).add_(1)
    graph.replay()
    compare(got, expected(data))


@pytest.mark.parametrize("variant", FORCED)
def test_a_captured_graph_counts_a_new_mask(variant):
    data, graph = padded(draw(SHAPE, device="cuda"), padding=3.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = ours(data, variant=variant)
    data.mask.logical_not_()
    data.x.normal_(), data.grad.normal_(1)
    graph.replay()
    compare(got, expected(data))


@pytest.mark.parametrize("variant", FORCED)
def test_the_current_stream_and_no_synchronisation(variant):
    data, stream = draw(SHAPE, device="cuda"), torch.cuda.Stream()
    layer = bnkernels.BatchNorm2d(16, momentum=None).cuda()
    ours(data, variant=variant), layer(data.x), data.x.mul_(1)  # loading a kernel may synchronise
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2 * 10**9)
        data.x.mul_(2)  # another stream would read the input before this
        got = ours(data, variant=variant)
        layer(data.x)
        assert not stream.query()
    stream.synchronize()
    compare(got, expected(data))


@needs_two_cards
def test_a_device_that_is_not_current():
    check(draw(SHAPE, device="cuda:1"))
    assert torch.cuda.current_device() == 0


def _step(layer, x):
    with bnkernels.recompute():
        y = layer(x).sin()
    return y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])


def _as_if_it_had_peers():
    """One process then runs the collective by itself, so that one card is enough."""
    return mock.patch("bnkernels._layers.sync.has_peers", lambda layer: layer.training)


def _never_waits(_):
    x = torch.randn(SHAPE, device="cuda", requires_grad=True)
    layers = [
        cls(16, momentum=momentum, activation=activation).cuda().train(training)
        for cls in (bnkernels.BatchNorm2d, bnkernels.SyncBatchNorm)
        for momentum, activation, training in (
            (0.1, None, True),
            (None, "relu", True),
            (0.1, "silu", False),
        )
    ]
    with _as_if_it_had_peers():
        for mode in ("default", "error"):  # the first round loads the kernels
            torch.cuda.set_sync_debug_mode(mode)
            for layer in layers:
                _step(layer, x)
    with pytest.raises(RuntimeError, match="synchronizing"):
        x.sum().item()
    torch.cuda.set_sync_debug_mode("default")


def test_no_layer_makes_the_host_wait():
    in_processes(1, _never_waits, backend="nccl")


def _captures(_):
    x, graph = torch.randn(SHAPE, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    layer, stream = bnkernels.SyncBatchNorm(16, activation="silu").cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with _as_if_it_had_peers():
        with torch.cuda.stream(stream):
            _step(layer, x)  # the collective sets itself up in its first call
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            got = _step(layer, x)
    alone, x = copy.deepcopy(layer), x.detach().mul_(2).add_(1).requires_grad_()
    graph.replay()
    for pair in zip(got, _step(alone, x)):
        assert_within(*pair)
    torch.testing.assert_close(layer.state_dict(), alone.state_dict())
    assert layer.num_batches_tracked == 2


def test_a_synchronised_layer_can_be_captured():
    in_processes(1, _captures, backend="nccl")
