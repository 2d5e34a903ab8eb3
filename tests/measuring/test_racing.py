"""The racer, by a made-up clock, and the check of a result in pieces."""

import contextlib
from unittest import mock

import pytest
import torch

from bnkernels._activations import Activation
from bnkernels._measuring import cases, racing
from bnkernels._measuring.cases import Case, Signature
from oracle import Data, expected


@pytest.fixture
def clock(monkeypatch):
    now = mock.Mock(return_value=0)
    monkeypatch.setattr(racing, "time", mock.Mock(perf_counter=now))
    return now


def test_a_cold_first_call_does_not_set_the_repeats_and_the_inputs_rotate(clock):
    taken = []

    def step(number):
        clock.return_value += 1e-5 if taken else 10
        taken.append(number)

    times = racing.race({"a": step}, torch.device("cpu"), 3, sets=2)
    assert times == {"a": pytest.approx([1e-5] * 3)}
    assert len(taken) * 1e-5 > 3 * racing.SHORTEST_SAMPLE and taken == [0, 1] * (len(taken) // 2)


def test_on_a_card_it_times_replays_and_waits_for_them(clock):
    """The stand-in card takes a second for each step, but only once the host waits for it."""
    card, captured, queued = torch.device("cuda", 1), [], []

    def synchronize(device):
        assert device == card
        clock.return_value += len(queued)
        queued.clear()

    @contextlib.contextmanager
    def capture(*_):
        start = len(queued)
        yield
        captured[:], queued[start:] = queued[start:], []

    stand_ins = ("device", "Stream", "current_stream", "default_stream", "graph_pool_handle")
    with mock.patch.multiple(
        torch.cuda,
        **dict.fromkeys(stand_ins, mock.DEFAULT),
        CUDAGraph=lambda: mock.Mock(replay=lambda: queued.extend(captured)),
        graph=capture,
        synchronize=synchronize,
    ):
        step = mock.Mock(side_effect=queued.append)
        assert racing.race({"a": step}, card, 2, sets=3, graphs=True) == {"a": [1, 1]}
    assert captured == [0, 1, 2] * 6 and step.call_count == 3 + len(captured)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", [None, "relu6", "silu"])
@pytest.mark.parametrize("shape", [(70, 3), (1, 3, 9, 50), (3, 2, 2, 7, 5)], ids=str)
def test_a_case_checks_every_piece_against_the_oracles_result(
    monkeypatch, shape, activation, training
):
    monkeypatch.setattr(cases, "SMALLEST_PIECE", 8)
    signature = Signature(
        shape, torch.float64, len(shape) > 3, training, activation and Activation(activation), True
    )
    case = Case(signature, torch.device("cpu"))
    data = Data(case.x, case.grad, case.weight, case.bias, case.mean, case.var, case.residual)
    want = expected(data, training, activation=activation)
    names = "output", "grad_input", "grad_residual", "grad_weight", "grad_bias"
    results = [want[name].detach().contiguous() for name in names]
    assert len(case._pieces) > 8 and case.error_of(results) < 1e-13
    for result in results:
        last = float(result.view(-1)[-1])
        for wrong in (last + result.abs().max() / 100, torch.nan):
            result.view(-1)[-1] = wrong
            assert case.error_of(results) > 0.009
        result.view(-1)[-1] = last
