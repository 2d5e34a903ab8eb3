"""Checks one process's share of a synchronised call against the whole batch in float64."""

import torch
import torch.distributed as dist

import bnkernels
from oracle import assert_within, away_from_kinks, expected


def layer_for(data, **options):
    layer = bnkernels.SyncBatchNorm(
        data.x.shape[1], device=data.x.device, dtype=data.weight.dtype, **options
    )
    layer.load_state_dict(
        {name: getattr(data, name) for name in ("weight", "bias", "running_mean", "running_var")},
        strict=False,
    )
    return layer


def _everyones(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.detach().cpu())
    return parts


def check_share(rank, shares, data, bound=None, same_bits=True, **options):
    """Every process holds the whole batch as well, to compute the oracle's answer."""
    activation = options.get("activation")
    layer, data = layer_for(data, **options), away_from_kinks(data, True, activation)
    own = [
        None if t is None else t.split(shares)[rank].detach().requires_grad_()
        for t in (data.x, data.residual)
    ]
    mask = None if data.mask is None else data.mask.split(shares)[rank]
    y = layer(*own, mask=mask)
    y.backward(data.grad.split(shares)[rank])
    got = {"output": y, "grad_input": own[0].grad} | (
        {} if own[1] is None else {"grad_residual": own[1].grad}
    )
    got = {name: torch.cat(_everyones(part)) for name, part in got.items()}
    got |= {f"grad_{name}": sum(_everyones(p.grad)) for name, p in layer.named_parameters()}
    for name in ("running_mean", "running_var"):
        got[name], *others = _everyones(getattr(layer, name))
        for other in others:
            assert_within(got[name], other)
            assert torch.equal(got[name], other) or not same_bits
    passed = got["output"] > 0 if activation == "relu" else None
    for name, want in expected(data, True, passed, activation).items():
        assert_within(got[name], want, bound, name)
    assert layer.num_batches_tracked == 1
    if shares[rank] and not activation and mask is None:  # parameter gradients are local
        assert_within(layer.bias.grad, data.grad.split(shares)[rank].double().sum((0, 2, 3)))


class Shared(torch.autograd.Function):
    """A tensor that every process holds. Each of this and `Summed` is the other's derivative."""

    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: Summed.apply(grad))


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(total := x.contiguous().clone())
        return total

    backward = staticmethod(lambda _, grad: Shared.apply(grad))


def as_one_function(layer, rank, shares, **keywords):
    """Of the whole batch, with the same result on every process, as `gradcheck` needs."""
    before, after = sum(shares[:rank]), sum(shares[rank + 1 :])

    def whole(*tensors):
        x, weight, bias, *residual = map(Shared.apply, tensors)
        own = [t[before : before + shares[rank]] for t in (x, *residual)]
        y = torch.func.functional_call(
            layer, {"weight": weight, "bias": bias}, tuple(own), keywords
        )
        return Summed.apply(torch.nn.functional.pad(y, (0, 0, 0, 0, before, after)))

    return whole
