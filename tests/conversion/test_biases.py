"""A norm takes the bias of the convolution before it."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bnkernels
from backends import CARDS, FASTEST, using
from cards import needs_a_card
from cells import run_cell
from models import assert_same_state, assert_trains_alike, images, run_by_torch, twins
from oracle import assert_within
from processes import in_processes
from rebuilding import assert_identical

Timed = run_cell("""
    class Timed(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.conv, self.norm, self.embed = nn.Conv2d(3, 4, 1), norm, nn.Linear(3, 4)

        def forward(self, x):
            y = self.conv(x)
            time = self.embed(x.mean((2, 3)))[:, :, None, None]
            if time is not None:
                y = y + time
            y = self.norm(y)
            return F.silu(y)
""")["Timed"]
NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "tracked instance": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
}
MODELS = {
    "a sequence": lambda norm: nn.Sequential(
        nn.Conv2d(3, 4, 3, padding_mode="reflect", padding=1), norm, nn.ReLU()
    ),
    "nested": lambda norm: nn.Sequential(
        nn.ConvTranspose2d(3, 4, 2, 2), nn.Sequential(nn.Dropout(0), norm, nn.PReLU())
    ),
    "a time embedding": Timed,
}


def made(model="a sequence", norm="batch"):
    """Its biases are of a hundred standard deviations."""
    made = MODELS[model](NORMS[norm]()).double()
    nn.init.normal_(next(made.children()).bias, std=100)
    return made


def biases_left(model, x=None):
    return run_by_torch(lambda: model(images() if x is None else x))["bias"]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("model", MODELS)
def test_it_trains_as_stock_does_and_recomputes_the_same_bits(cpu, model, norm):
    ours, stock = twins(made(model, norm), fuse=True)
    assert_trains_alike(ours, stock, bound=1e-9)
    assert [biases_left(ours.train(mode)) for mode in (False, True)] == [0, 0]
    both, x = (ours, bnkernels.convert(copy.deepcopy(ours), recompute=True)), images()
    for each in both:
        each.zero_grad()
        each(x).sin().sum().backward()
    assert_identical(*both)


@pytest.mark.parametrize(("norm", "passes"), [("group", 0), ("instance", 0), ("batch", 1)])
def test_a_time_embedding_costs_no_pass_unless_the_batch_shares_its_statistics(cpu, norm, passes):
    model = bnkernels.convert(made("a time embedding", norm), fuse=True)
    assert run_by_torch(functools.partial(model, images()))["whole add"] == passes


def test_a_bias_that_has_no_effect_gets_zeros(cpu):
    model = bnkernels.convert(made(), fuse=True)
    model(images()).sin().sum().backward()
    assert torch.equal(model[0].bias.grad, torch.zeros(4).double())


def test_a_bias_that_alone_is_trained(cpu):
    ours, stock = twins(made().eval().requires_grad_(False), fuse=True)
    for model in (ours, stock):
        model[0].bias.requires_grad_().data.normal_(generator=torch.Generator().manual_seed(0))
        model(torch.ones(2, 3, 5, 5).double()).sin().sum().backward()
    assert_same_state(ours, stock)


def test_an_input_with_no_batch_or_other_axes_for_the_norm(cpu):
    for conv, shape in ((nn.Conv2d(3, 4, 1), (3, 5, 5)), (nn.Conv1d(3, 4, 1), (4, 3, 5))):
        ours, stock = twins(nn.Sequential(conv, nn.InstanceNorm2d(4), nn.ReLU()), fuse=True)
        assert_within(ours(x := torch.randn(shape)), stock(x))


@pytest.mark.parametrize(
    "place", [(F, "conv2d"), (nn.Conv2d, "forward"), (nn.Conv2d, "_conv_forward")], ids=str
)
def test_a_patch_sees_the_bias(cpu, monkeypatch, place):
    ours, stock = twins(made(), fuse=True)
    assert [biases_left(copy.deepcopy(ours)) for _ in range(3)] == [0] * 3
    original = getattr(*place)
    monkeypatch.setattr(*place, lambda *arguments: (original(*arguments) / 50).tanh())
    assert_trains_alike(ours, stock)


def test_a_subclass_keeps_its_bias(cpu):
    model = made()
    model[0].__class__ = type("Own", (nn.Conv2d,), {})
    assert biases_left(bnkernels.convert(model, fuse=True)) == 1


def test_a_flop_counter_still_sees_the_convolution(cpu):
    tables = []
    for model in twins(made(), fuse=True):
        with FlopCounterMode(display=False) as counter:
            model(images())
        tables.append(counter.get_flop_counts())
    assert tables[0] == tables[1] and "Sequential.0" in tables[0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_that_is_there_in_only_one_run_of_a_checkpoint(cpu, reentrant):
    (ours, stock), x = twins(made(norm="group"), fuse=True), images().requires_grad_()
    with ours[0].register_forward_hook(lambda *_: None):
        y = checkpoint(ours, x, use_reentrant=reentrant)
    y.sin().sum().backward(), stock(x).sin().sum().backward()
    assert_same_state(ours, stock)


@pytest.mark.filterwarnings("ignore:bnkernels")
def test_a_norm_that_pytorch_computes_gets_the_bias_added():
    with using(FASTEST, keeps_the_rule=True) as backend:
        assert_trains_alike(*twins(made("a time embedding", "group"), fuse=True))
    assert not backend.calls


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_compiled(cpu, model):
    torch.compiler.reset()
    ours, stock = twins(made(model), fuse=True)
    assert_trains_alike(ours, stock, run=torch.compile(ours, backend="aot_eager", fullgraph=True))


@needs_a_card
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("model", ["a sequence", "a time embedding"])
def test_cuda_tensors(model, norm):
    with using("cuda"):
        ours, stock = twins(made(model, norm).cuda(), fuse=True)
        assert_trains_alike(ours, stock, lambda: images().cuda(), bound=1e-9)
        with torch.autocast("cuda"):
            assert biases_left(ours.float(), images().float().cuda()) == 0


def _synchronised(rank, name, hooked, shares):
    stock, x = made(), images(7)
    ours = bnkernels.convert(copy.deepcopy(stock), fuse=True, sync=True)
    if rank in hooked:  # so that one process has the bias in its input, and the other has not
        ours[0].register_forward_hook(lambda *_: None)
    with using(name) as backend:
        loss = lambda model, x: model(x).sin().sum()  # noqa: E731
        loss(ours, x.split(shares)[rank]).backward()
    assert backend.calls
    # Each process's gradient of the bias is the sum over its own samples, and is not zero.
    (before := stock[0](x)).retain_grad()
    loss(stock[1:], before).backward()
    own = before.grad.split(shares)[rank].sum((0, 2, 3))
    torch.testing.assert_close(ours[0].bias.grad, own, rtol=1e-9, atol=1e-9)
    for parameter in ours.parameters():
        dist.all_reduce(parameter.grad)
    assert_same_state(ours, stock)


@pytest.mark.parametrize(
    ("name", "hooked", "shares"),
    [
        (FASTEST, (), (2, 5)),
        (FASTEST, (1,), (2, 5)),
        (FASTEST, (), (7, 0)),
        *((card, (0,), (2, 5)) for card in CARDS),
    ],
)
def test_synchronised(name, hooked, shares):
    in_processes(2, _synchronised, name, hooked, shares)
