"""PyTorch's own OpInfo and ModuleInfo samples for each norm, from the installed torch."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import bnkernels

pytestmark = pytest.mark.filterwarnings("ignore:bnkernels")


def _check_derivatives(function, leaves):
    leaves = [t.detach().requires_grad_() for t in leaves]
    assert gradcheck(
        function, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def _with_copied_buffers(function, sample):
    def call(x, *parameters):
        given = iter(parameters)
        weight, bias = (
            None if sample.kwargs.get(name) is None else next(given) for name in ("weight", "bias")
        )
        buffers = {
            k: v.clone() for k, v in sample.kwargs.items() if "running" in k and v is not None
        }
        keywords = sample.kwargs | buffers | {"weight": weight, "bias": bias}
        return function(x, *copy.deepcopy(sample.args), **keywords)

    return call


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm"])
@pytest.mark.slow
def test_opinfo(cpu, name):
    from torch.testing._internal.common_methods_invocations import op_db

    info = next(
        op for op in op_db if op.name == f"nn.functional.{name}" and not op.variant_test_name
    )
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    assert len(samples) > 5
    for sample in samples:
        sample.kwargs |= dict(zip(("weight", "bias"), sample.args[2:]))
        sample.args = sample.args[:2]
        leaves = [
            sample.input,
            *(sample.kwargs[n] for n in ("weight", "bias") if sample.kwargs.get(n) is not None),
        ]
        ours = _with_copied_buffers(getattr(bnkernels, name), sample)
        torch.testing.assert_close(ours(*leaves), _with_copied_buffers(info.op, sample)(*leaves))
        _check_derivatives(ours, leaves)


@pytest.mark.parametrize(
    "name", [f"{kind}Norm{n}d" for kind in ("Batch", "Instance") for n in "123"] + ["GroupNorm"]
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.slow
def test_moduleinfo(cpu, name, training):
    from torch.testing._internal.common_modules import module_db

    info = next(module for module in module_db if module.module_cls is getattr(nn, name))
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    assert len(samples) > 3
    for sample in samples:
        made, (x,) = sample.constructor_input, sample.forward_input.args
        ours, stock = (
            getattr(where, name)(*made.args, **made.kwargs).double().train(training)
            for where in (bnkernels, nn)
        )
        torch.testing.assert_close(ours(x), stock(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
        names = [name for name, _ in ours.named_parameters()]

        def function(x, *parameters, layer=ours, names=names):
            return torch.func.functional_call(layer, dict(zip(names, parameters)), x)

        _check_derivatives(function, [x, *ours.parameters()])
