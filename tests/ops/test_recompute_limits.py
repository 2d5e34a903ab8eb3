"""`recompute()` where it once did more work, or kept more, than a model without it."""

import contextlib
import copy
import gc

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import set_checkpoint_debug_enabled

import bnkernels
from cards import needs_a_card
from models import Block, assert_same_state, images, twins
from rebuilding import Use, block, forwards, memory_of
from steps import megabytes


@pytest.mark.parametrize("order", [list, reversed])
def test_a_chain_that_only_its_branches_need_is_rebuilt_in_linear_time(cpu, order):
    layer, branches, got = bnkernels.BatchNorm1d(4), [], []
    x = torch.randn(201, 6, 4, requires_grad=True) + 1
    with bnkernels.recompute():
        y = layer(x[200])
        for i in range(100):
            branches.append(layer(x[100 + i], y := layer(x[i], y)))
        want = [each.detach().clone() for each in order(branches)]
        loss = sum(Use.apply(each, lambda t: got.append(t.clone())) for each in order(branches))
        del y, branches[:]
    cpu.calls.clear()
    loss.backward()
    assert 200 < forwards(cpu) <= 2 * 101 + 100
    assert all(map(torch.equal, got[::-1], want))


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        y = Nested.apply(x, depth - 1) if depth else x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def test_a_function_that_saves_its_output_after_applying_another_is_freed_inside_the_block():
    x = torch.randn(3, requires_grad=True)
    gc.collect()
    with bnkernels.recompute():
        memory = memory_of(Nested.apply(x, 1))
        assert memory() is None
        loss = Nested.apply(x, 1).sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(t, x) for t in (loss, x.exp().sin().sum())))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("make", [bnkernels.BatchNorm2d, bnkernels.InstanceNorm2d])
def test_a_pack_hook_that_raises_leaves_the_running_statistics(main_backend, make, recomputes):
    def pack(_):
        raise MemoryError("the offloader is full")

    layer = make(3, affine=True, track_running_stats=True).to(main_backend.device)
    before, x = (
        copy.deepcopy(layer.state_dict()),
        images(dtype=torch.float32).to(main_backend.device),
    )
    with pytest.raises(MemoryError), saved_tensors_hooks(pack, pack), block(recomputes):
        layer(x)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def _peaks(hooks, device):
    plain = bnkernels.convert(
        nn.Sequential(*(Block(8, 8) for _ in range(12))).to(device), fuse=True
    )
    x, peaks = torch.randn(4, 8, 64, 64, device=device), []
    for model in (plain, bnkernels.convert(copy.deepcopy(plain), recompute=True)):

        def step(model=model):
            with hooks():
                loss = model(x).sum()
            loss.backward()

        step()
        peaks.append(megabytes(step, x.device)[1])
    return peaks


def test_an_offloader_peaks_no_higher_with_it(cpu):
    def offloading():
        return saved_tensors_hooks(
            lambda t: t.detach().numpy().copy(), lambda a: torch.from_numpy(a).clone()
        )

    without, recomputed = _peaks(offloading, "cpu")
    assert recomputed <= without


@needs_a_card
def test_nor_does_save_on_cpu_with_cuda():
    without, recomputed = _peaks(save_on_cpu, "cuda")
    assert recomputed <= without


@needs_a_card
def test_no_cuda_output_is_copied_in_a_pool_of_the_users():
    layer = bnkernels.BatchNorm2d(8).cuda()
    x = torch.randn(4, 8, 64, 64, device="cuda", requires_grad=True)
    for pool in (torch.cuda.use_mem_pool(torch.cuda.MemPool()), contextlib.nullcontext()):
        with pool, bnkernels.recompute():
            assert megabytes(lambda: layer(x), x.device)[1] < 1.5 * x.nbytes / 2**20
            loss, memory = Use.apply(y := layer(x), id), memory_of(y)
            del y
        loss.backward(retain_graph=True)
    assert memory() is None  # outside the pool it works as ever


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_change_in_place_names_the_outputs_type(cpu, dtype):
    with bnkernels.recompute():
        loss = (y := bnkernels.BatchNorm2d(3).to(dtype)(images(dtype=dtype))).sin().sum()
        y.mul_(2)
    with pytest.raises(RuntimeError, match=f"a {dtype} tensor is at version"):
        loss.backward()


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(Block(3, 8), *(Block(8, 8) for _ in range(5)))
        self.heads = nn.ModuleList(Block(8, 8) for _ in range(2))

    def features(self, x):
        x = self.encoder(x)
        return sum(head(x) for head in self.heads)

    def forward(self, x):
        return self.features(x)


def test_a_method_that_calls_the_children_keeps_about_what_forward_keeps(cpu):
    ours, stock = twins(Extractor().double(), fuse=True, recompute=True)
    x, losses = torch.randn(8, 3, 32, 32, dtype=torch.float64), []
    calls = ours.features, ours, stock.features, stock
    kept = [megabytes(lambda f=f: losses.append(f(x).sum()), x.device)[0] for f in calls]
    assert kept[0] <= 1.15 * kept[1] < 0.75 * kept[2]
    sum(losses).backward()
    assert_same_state(ours, stock)
    assert bnkernels.summary(ours).to_dict()["recompute"] == ["the model"]
    assert not any("forward" in vars(module) for module in bnkernels.revert(ours).modules())


@pytest.mark.slow
def test_compiled_while_checkpoints_are_debugged(cpu):
    torch.compiler.reset()
    (ours, stock), x = twins(fuse=True, recompute=True), images()
    with set_checkpoint_debug_enabled(True):
        for model in (torch.compile(ours, backend="aot_eager", fullgraph=True), stock):
            model(x).sin().sum().backward()
    assert_same_state(ours, stock)
