"""SyncBatchNorm with padding masks, in real processes."""

import itertools
import warnings
from unittest import mock

import pytest
import torch

import bnkernels
from backends import CARDS, FASTEST, served_by
from bnkernels._fallback import records
from emulator import load
from oracle import DTYPES, FORCED, LAYOUTS, MASKS, assert_within, draw, padded
from processes import in_processes
from shares import as_one_function, check_share, layer_for


def _matches_one_batch(rank, names):
    same_bits = names[0] == names[1]
    dtypes, variants = itertools.cycle([*DTYPES, torch.float32]), itertools.cycle([*FORCED, "auto"])
    with served_by(names[rank]) as backend:
        for kind, layout, activation in itertools.product(MASKS, LAYOUTS, (None, "relu", "silu")):
            data = padded(
                draw((8, 5, 7, 7), next(dtypes), layout, residual=activation == "relu"), kind
            )
            options = {"activation": activation, "variant": next(variants), "same_bits": same_bits}
            check_share(rank, (3, 5), data, **options)
        for shares in ((3, 5), (0, 8)):  # the first process has only padding, or nothing at all
            data = padded(draw((8, 5, 7, 7), mean=1000.0))
            data.mask[:3], data.x[:3] = False, torch.nan
            with mock.patch.object(records, "gather", wraps=records.gather) as gather:
                check_share(rank, shares, data, 1e-3, same_bits)
            assert gather.call_count == 2
    assert bool(backend.calls) == (names[rank] is not None)


@pytest.mark.parametrize(
    "names", [(FASTEST, FASTEST), (FASTEST, None), (None, FASTEST), *zip(CARDS, CARDS)], ids=str
)
def test_two_processes_match_one(names):
    if names[0] in CARDS:
        load(names[0])  # build it once, here
    in_processes(2, _matches_one_batch, names)


def _only_one_has_a_mask(rank):
    data = padded(draw((8, 5, 9)), padding=0.0)
    data.mask[4:] = True
    synchronised, alone = layer_for(data), bnkernels.BatchNorm1d(5)
    alone.load_state_dict(synchronised.state_dict())
    compiled = torch.compile(synchronised, backend="aot_eager")
    got = compiled(data.x.chunk(2)[rank], mask=None if rank else data.mask[:4, 0])
    assert_within(got, alone(data.x, mask=data.mask).chunk(2)[rank])
    torch.testing.assert_close(synchronised.state_dict(), alone.state_dict())


@pytest.mark.slow
def test_a_process_with_no_mask_works_beside_one_that_has_one():
    in_processes(2, _only_one_has_a_mask)


def _checks(rank):
    warnings.filterwarnings("ignore", "bnkernels")
    masks = torch.tensor([[[1, 0], [1, 1], [0, 1]], [[0, 0], [1, 1], [1, 0]]], dtype=torch.bool)
    for mask, activation in itertools.product(masks, ("relu", "silu")):
        layer = bnkernels.SyncBatchNorm(2, activation=activation).double()
        shapes = [(3, 2, 2), (2,), (2,), *[(3, 2, 2)] * (activation == "relu")]
        tensors = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
        whole = as_one_function(layer, rank, (1, 2), mask=mask.split((1, 2))[rank])
        assert torch.autograd.gradcheck(whole, tensors, fast_mode=True)
        assert torch.autograd.gradgradcheck(whole, tensors, fast_mode=True)


@pytest.mark.slow
def test_gradgradcheck_with_a_process_that_has_only_padding():
    in_processes(2, _checks)
