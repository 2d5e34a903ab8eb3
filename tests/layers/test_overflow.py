"""A channel whose batch statistics are not finite keeps its buffers, and finite ones always move
them. Both hold on every route.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from backends import FASTEST, served_by
from oracle import (
    DTYPES,
    FORCED,
    LAYOUTS,
    PATTERN_SHAPES,
    assert_within,
    draw,
    expected,
    name_of,
    ours,
)
from processes import in_processes
from shares import layer_for

BUFFERS = ("running_mean", "running_var")


def spoiled(shape, dtype, layout="nchw", device="cpu", **options):
    """Channels 0, 2 and 3 are not finite."""
    data = draw(shape, dtype, layout, device, **options)
    data.x[-1, 0, -1, -1], data.x[0, 2, 0, 0], data.x[:, 3] = torch.inf, torch.nan, -torch.inf
    return data, [0, 2, 3]


def too_large(dtype, buffers, device="cpu"):
    """Finite, but a tenth of channel 0's variance is too large for the buffers' type. So is all of
    1's, and 2's just is not."""
    data = draw((8, 5, 4, 4), dtype, device=device, parameters=buffers)
    for channel, share in enumerate((12, 2.5, 0.97)):
        deviation = (share * torch.finfo(buffers).max * 127 / 128) ** 0.5
        data.x[:, channel] = torch.tensor(deviation).float()  # short, so that its sums are exact
        data.x[::2, channel] *= -1
    return data, []


def assert_guarded(got, data, bad):
    want, good = expected(data), [c for c in range(data.x.shape[1]) if c not in bad]
    for name in BUFFERS:
        assert torch.equal(got[name][bad], getattr(data, name)[bad])
        moved = want[name].clamp(max=torch.finfo(got[name].dtype).max)
        assert_within(got[name][good], moved[good])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_the_kernels_keep_a_channel_that_is_not_finite(backend, dtype):
    cases = itertools.product(PATTERN_SHAPES, LAYOUTS)
    for (shape, layout), variant in zip(cases, itertools.cycle([*FORCED, "auto"])):
        own = dtype if layout == "nchw" else None
        data, bad = spoiled(shape, dtype, layout, backend.device, parameters=own)
        got = ours(data, variant=variant)
        assert got["output"][:, bad].isnan().all()
        assert_guarded(got, data, bad)


@pytest.mark.parametrize(
    ("dtype", "buffers"), [(torch.float16,) * 2, (torch.float64, torch.float32)], ids=name_of
)
def test_statistics_too_large_for_the_buffers_move_them_to_their_limit(backend, dtype, buffers):
    data, bad = too_large(dtype, buffers, backend.device)
    got = ours(data)
    assert got["output"].isfinite().all()
    assert_guarded(got, data, bad)


def test_float32_buffers_take_what_float16_ones_cannot(main_backend):
    data, _ = too_large(torch.float16, torch.float16, main_backend.device)
    data.running_var = data.running_var.float()
    assert_guarded(ours(data), data, [])


def _observed(call, x):
    with FlopCounterMode(display=False):
        return call(x)


def _forward_mode(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).primal


def _compiled(call, x, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(call, backend=backend, fullgraph=True)(x)


ROUTES = {
    "observed": (True, _observed),
    "compiled": (True, _compiled),
    "inductor": (True, lambda call, x: _compiled(call, x, "inductor")),
    "forward mode": (True, _forward_mode),
    "torch.func": (True, lambda call, x: torch.func.vjp(call, x)[0]),
    "handed over": (False, lambda call, x: call(x)),
    "handed over, compiled": (False, _compiled),
}


@pytest.mark.parametrize(
    "route", [pytest.param(r, marks=[pytest.mark.slow] * (r == "inductor")) for r in ROUTES]
)
@pytest.mark.filterwarnings("ignore:bnkernels.*torch.func")
def test_the_other_routes(route):
    by_kernels, run = ROUTES[route]
    half = torch.float16
    for data, bad in (spoiled((8, 5, 4, 4), half), too_large(half, half)):
        got = {name: getattr(data, name).clone() for name in BUFFERS}
        mean, var = got.values()
        with served_by(FASTEST if by_kernels else None):
            call = lambda x, m=mean, v=var: bnkernels.batch_norm(x, m, v, training=True)  # noqa: E731
            y = run(call, data.x.requires_grad_())
            y.sum().backward()
        assert y[:, bad].isnan().all() and y[:, [1, 4]].isfinite().all()
        assert_guarded(got, data, bad)


def _assert_not_biased(layer, run):
    """Channel 0's first batch has an infinity."""
    for step in range(4):
        x = torch.randn(64, 2, device=layer.weight.device) + 100
        x[0, 0] = torch.inf if step == 0 else 100
        run(layer, x.requires_grad_())
    assert layer.running_mean[0].isnan() and layer.running_var[0].isnan()
    assert abs(layer.running_mean[1] - 100) < 0.5


@pytest.mark.parametrize("counter", [torch.int64, torch.float32], ids=name_of)
def test_a_cumulative_average_is_never_biased_by_a_batch_that_it_left_out(backend, counter):
    layer = bnkernels.BatchNorm1d(2, momentum=None).to(backend.device)
    layer.num_batches_tracked = layer.num_batches_tracked.to(counter)
    _assert_not_biased(layer, lambda layer, x: layer(x))


@pytest.mark.parametrize("route", ["observed", "compiled", "forward mode", "handed over"])
@pytest.mark.filterwarnings("ignore:bnkernels.*torch.func")
def test_nor_is_it_on_the_other_routes(route):
    by_kernels, run = ROUTES[route]
    with served_by(FASTEST if by_kernels else None):
        _assert_not_biased(bnkernels.BatchNorm1d(2, momentum=None), run)


def test_float16_buffers_follow_an_input_of_deviation_400(main_backend):
    layer = bnkernels.BatchNorm1d(2).to(main_backend.device, torch.float16)
    for _ in range(30):
        layer((400 * torch.randn(4096, 2) + 50).to(layer.weight))
    assert (layer.running_var == 65504).all() and ((layer.running_mean - 50).abs() < 10).all()


@pytest.mark.filterwarnings("ignore:bnkernels.*torch.func")
def test_buffers_that_vmap_has_batched():
    x, mean, var = torch.randn(2, 8, 3), torch.zeros(2, 3), torch.ones(2, 3)
    x[1, 0, 2] = torch.inf
    with served_by(FASTEST):
        torch.vmap(lambda *tensors: bnkernels.batch_norm(*tensors, training=True))(x, mean, var)
    assert (mean == 0).tolist() == (var == 1).tolist() == [[False] * 3, [False, False, True]]


def test_a_handed_over_call_has_stocks_bits_and_spoils_no_earlier_graph():
    layers, x = (bnkernels.BatchNorm1d(3), nn.BatchNorm1d(3)), torch.randn(8, 3)
    with served_by(None):
        for layer in layers:
            (layer.eval()(x) * layer.train()(x)).sum().backward()
    torch.testing.assert_close(*(layer.state_dict() for layer in layers), rtol=0, atol=0)


def _one_rank_overflows(rank):
    half = torch.float16
    for by_kernels in (True, False, rank == 0):
        for data, bad in (spoiled((8, 5, 4, 4), half), too_large(half, half)):
            layer = layer_for(data)
            with served_by(FASTEST if by_kernels else None):
                y = layer(data.x.split((3, 5))[rank])
            assert y[:, bad].isnan().all() and y[:, [1, 4]].isfinite().all()
            assert_guarded(layer.state_dict(), data, bad)


def test_every_rank_does_the_same():
    in_processes(2, _one_rank_overflows)


def _accuracy_after_one_overflow(change):
    torch.manual_seed(0)
    stem = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU()
    model = change(nn.Sequential(*stem, nn.Linear(16, 2)))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.2), torch.amp.GradScaler("cpu", 256)
    for step in range(60):
        x = torch.randn(64, 8)
        labels = (x[:, 0] > 0).long()
        x[0] *= 1e6 if step == 30 else 1
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 128  # it saw the overflow, and skipped that step
    x = torch.randn(1000, 8)
    accuracy = (model.eval()(x).argmax(1) == (x[:, 0] > 0)).float().mean()
    return accuracy, all(buffer.isfinite().all() for buffer in model.buffers())


def test_a_float16_run_survives_an_overflow_that_ruins_stock(cpu):
    accuracy, finite = _accuracy_after_one_overflow(lambda m: bnkernels.convert(m, fuse=True))
    assert finite and accuracy > 0.95
    accuracy, finite = _accuracy_after_one_overflow(lambda model: model)
    assert not finite and accuracy < 0.6
