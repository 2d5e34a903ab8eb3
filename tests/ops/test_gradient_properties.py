"""Faults that other frameworks have shipped. tools/mutate.py puts each in, to see it caught."""

import itertools

import pytest
import torch

import bnkernels
from models import assert_same_state, images, parameter_groups, twins
from oracle import FORCED, assert_within, draw, ours


def _memory(tensor):
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


@pytest.mark.parametrize("variant", FORCED)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_gradients_share_memory_with_nothing(main_backend, variant, activation):
    data = draw((8, 4, 6, 6), device=main_backend.device, residual=True)
    others, grads = [t for t in vars(data).values() if t is not None], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: others.append(t) or t, lambda t: t):
        for _ in range(2):
            results = ours(data, variant=variant, activation=activation)
            others.append(results["output"])
            grads += [value for name, value in results.items() if name.startswith("grad_")]
            others += (statistics := bnkernels.batch_norm_forward(data.x, None, None)[1:])
            grads += bnkernels.batch_norm_backward(
                data.grad, data.x, None, *statistics, variant=variant
            )
    for a, b in itertools.chain(itertools.combinations(grads, 2), itertools.product(grads, others)):
        assert _memory(a)[1] <= _memory(b)[0] or _memory(b)[1] <= _memory(a)[0]
    assert all(grad.untyped_storage().nbytes() == grad.nbytes for grad in grads)  # in no workspace


def test_micro_batches_add_up_and_a_clip_changes_one_gradient(cpu):
    model, _ = twins(fuse=True)
    batches, parameters = [images() for _ in range(3)], list(model.parameters())
    separate = [
        [g.clone() for g in torch.autograd.grad(model(x).sin().sum(), parameters)] for x in batches
    ]
    for x in batches:
        model(x).sin().sum().backward()
    for parameter, parts in zip(parameters, zip(*separate)):
        assert_within(parameter.grad, sum(parts))
        parameter.grad.clamp_(0, 0)  # which must not reach those that are checked after it


@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1)]
)
def test_no_gradient_means_no_optimizer_step(cpu, optimizer):
    models, states, batches = twins(fuse=True), [], [images() for _ in range(3)]
    for model in models:
        stepper = optimizer(list(model.parameters()))
        for step, x in enumerate(batches):
            model[1].weight.requires_grad_(step == 0), model[3].bn1.bias.requires_grad_(False)
            stepper.zero_grad()
            (model if step < 2 else model[:3])(x).sin().sum().backward()  # the block goes unused
            stepper.step()
        assert model[1].weight.grad is model[3].bn2.weight.grad is None
        states.append(stepper.state_dict()["state"])
    assert_same_state(*models, 1e-7)
    torch.testing.assert_close(*states)


def test_work_for_an_unwanted_gradient_is_skipped(cpu):
    layer = bnkernels.BatchNorm1d(3)
    layer.weight.requires_grad_(False)
    y = layer(torch.randn(4, 3))
    with torch.no_grad():
        results = y.grad_fn.apply(torch.ones_like(y))
    assert [grad is not None for grad in results[:4]] == [False, False, False, True]
    assert not cpu.calls[-1].writes


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"sync": True}], ids=str)
def test_parameter_groups_select_the_same_tensors(options):
    def selection():
        return [(id(g["params"][0]), g["weight_decay"], g["lr"]) for g in parameter_groups(model)]

    _, model = twins()
    before = selection()
    bnkernels.convert(model, **options)
    assert selection() == before and len({entry[1:] for entry in before}) == 3
