"""`recompute()`: what it keeps, when it frees, and what it does with bad input."""

import gc
import threading

import pytest
import torch
from torch import nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.graph import saved_tensors_hooks

import bnkernels
from rebuilding import Use, check_rebuilt, forwards, memory_of

MODIFIED = "modified by an inplace operation"


def ignore(_):
    pass


@pytest.fixture(autouse=True)
def _no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def layer():
    return bnkernels.BatchNorm2d(4, activation="relu6")


def inputs(*shape):
    """No leaf, so that only the graph holds it."""
    return torch.randn(shape or (6, 4, 5, 5), requires_grad=True) + 1


def is_kept(forward):
    with bnkernels.recompute():
        y = forward()
        loss, memory = Use.apply(y, ignore), memory_of(y)
    del y
    kept = memory() is not None
    loss.backward()
    return kept


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.flatten(2),
        lambda y: y[1:, 2:, ::2],
        lambda y: y.permute(3, 1, 0, 2),
        lambda y: y.chunk(2, 1)[1],
        lambda y: y[:1].expand(3, -1, -1, -1),
    ],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_views(cpu, layer, view, memory_format):
    check_rebuilt(lambda: layer(inputs().contiguous(memory_format=memory_format)), view)


def test_rebuilding_moves_no_statistics_and_ignores_later_parameters(cpu, layer):
    got = []
    with bnkernels.recompute():
        y = layer(inputs())
        loss, want = Use.apply(y, got.append), y.detach().clone()
    del y
    state = [buffer.clone() for buffer in layer.buffers()]
    layer.bias.detach().add_(1)
    loss.backward()
    assert forwards(cpu) == 2 and torch.equal(got[0], want)
    torch.testing.assert_close(list(layer.buffers()), state, rtol=0, atol=0)


def test_several_users_share_one_rebuild_which_is_freed_after_the_last(cpu, layer):
    seen, x = [], inputs()
    x.register_hook(lambda _: seen.append([memory() for memory in seen]))
    with bnkernels.recompute():
        y = layer(x)
        loss = sum(Use.apply(v, lambda t: seen.append(memory_of(t))) for v in (y, y[1:], y))
    del y
    for backwards in (1, 2):
        seen.clear()
        loss.backward(retain_graph=True)
        assert forwards(cpu) == 1 + backwards
        assert seen[3] == [None] * 3


def test_a_user_that_the_backward_never_reaches_holds_nothing_afterwards(cpu, layer):
    seen = []
    with bnkernels.recompute():
        y = layer(inputs())
        reached, other = (Use.apply(y, lambda t: seen.append(memory_of(t))) for _ in range(2))
    del y
    reached.backward(retain_graph=True)
    assert seen[0]() is None
    other.backward()
    assert forwards(cpu) == 3


def test_a_user_that_writes_to_its_saved_tensor_spoils_no_other(cpu, layer):
    got = []
    with bnkernels.recompute():
        y = layer(inputs())
        loss = Use.apply(y, got.append) + Use.apply(y, torch.Tensor.zero_)
    want = y.detach().clone()
    del y
    loss.backward()
    assert torch.equal(got[0], want)


def test_an_output_that_is_still_there_is_not_rebuilt(cpu, layer):
    got = []
    with bnkernels.recompute():
        y = layer(inputs())
        Use.apply(y[1:], got.append).backward()
    assert forwards(cpu) == 1 and torch.equal(got[0], y[1:])


def test_an_output_is_rebuilt_only_where_it_saves_memory(cpu, layer):
    assert not is_kept(lambda: layer(inputs()))
    assert is_kept(lambda: layer(inputs(), inputs()))
    assert not is_kept(lambda: layer(layer(inputs())))  # its input is kept instead
    assert is_kept(lambda: nn.BatchNorm2d(4)(inputs()))
    bnkernels.freeze(layer, affine=False)
    assert not is_kept(lambda: layer(inputs()))
    bnkernels.freeze(layer)
    assert is_kept(lambda: layer(inputs()))  # now nothing else needs the input
    layer.activation = "silu"
    assert not is_kept(lambda: layer(inputs()))


@pytest.mark.parametrize(
    "change",
    [
        lambda y: y.mul_(2),
        lambda y: (y[0].zero_(), y)[1],
        lambda y: (y.detach().add_(1), y)[1],
        lambda y: y.data.neg_().requires_grad_(),
        torch._neg_view,
        lambda y: y.detach().view(torch.bfloat16).requires_grad_(),
    ],
)
def test_an_output_that_changed_before_it_was_saved_is_kept(cpu, layer, change):
    got = []
    with bnkernels.recompute():
        y = layer(inputs())
        changed = change(y)
        loss, want = Use.apply(changed, got.append), changed.detach().clone()
    del y, changed
    loss.backward()
    assert forwards(cpu) == 1
    torch.testing.assert_close(got[0], want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("name", ["x", "y", "view", "other", "weight"])
def test_a_later_change_gives_autograds_error(cpu, layer, name, copies):
    outer = saved_tensors_hooks(torch.clone, lambda t: t) if copies else torch.enable_grad()
    with outer, bnkernels.recompute():
        x, other = inputs(), inputs()
        y = layer(x)
        loss = (y * other).sum()
    with torch.no_grad():
        {"x": x, "y": y, "view": y[0], "other": other, "weight": layer.weight}[name].add_(1)
    del y
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()


def test_a_changed_input_is_seen_even_if_the_layers_own_backward_does_not_run(cpu, layer):
    with bnkernels.recompute():
        x, other = inputs(), inputs()
        loss = (layer(x) * other).sum()
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match=MODIFIED):
        torch.autograd.grad(loss, other)


def test_an_input_that_a_hook_gives_back_wrong_is_refused(cpu, layer):
    with saved_tensors_hooks(lambda t: t[:3], lambda t: t), bnkernels.recompute():
        loss = Use.apply(layer(inputs()), ignore)
    with pytest.raises(RuntimeError, match="input came back with the shape"):
        loss.backward()


def test_bad_input_gets_its_usual_error_and_leaves_no_hook(watched, layer):
    for x, error in ((inputs(6, 3, 5, 5), RuntimeError), (inputs().long(), NotImplementedError)):
        with pytest.raises(error), bnkernels.recompute():
            layer(x)
        assert _top_saved_tensors_default_hooks(True) is None
    assert not watched.calls


@pytest.mark.parametrize("runs_backward", [False, True])
def test_nothing_leaks(cpu, layer, runs_backward):
    with bnkernels.recompute():
        x = inputs()
        y = layer(x)
        z = (y * y).exp()  # saves its own output
        loss, memories, y = z.sum(), (memory_of(x), memory_of(z)), y.detach()
        del x, z
        assert all(memory() is not None for memory in memories)
        if runs_backward:
            loss.backward()
        else:
            del loss
        assert [memory() for memory in memories] == [None, None]


def test_threads_do_not_share_it(cpu, layer):
    memories = []

    def forward():
        y = layer(inputs())
        memories.append((Use.apply(y, ignore), memory_of(y)))

    with bnkernels.recompute():
        thread = threading.Thread(target=forward)
        thread.start(), thread.join()
        forward()
    assert [memory() is None for _, memory in memories] == [False, True]


def test_blocks_may_nest(cpu, layer):
    def forward():
        with bnkernels.recompute():
            return layer(inputs())

    check_rebuilt(forward)


@pytest.mark.parametrize("copies", [False, True])
def test_other_kinds_of_tensor_are_saved_as_usual(copies):
    outer = saved_tensors_hooks(torch.clone, lambda t: t) if copies else torch.enable_grad()
    w = torch.ones(3, 3, requires_grad=True)
    with outer, bnkernels.recompute():
        rows = torch.nested.as_nested_tensor([w[:1], w], layout=torch.jagged)
        loss = torch.sparse.mm(torch.eye(3).to_sparse(), w).sum() + (rows * rows).values().sum()
        (w.to("meta") ** 2).sum()
    loss.backward()
    assert w.grad[:, 0].tolist() == [5, 3, 3]
