"""Calls every public function with arguments that may not fit together.

Each call must give the right answer, or a clear exception with all memory unchanged. One that was
built to be valid must never be refused. BNKERNELS_TEST_CALLS sets how many are made, and
BNKERNELS_TEST_SEED the first one's number.
"""

import collections
import itertools
import math
import os
import random

import pytest
import torch

import bnkernels
from oracle import BOUNDS, DTYPES, gather, in_groups, in_segments, primitive, scatter, spread

CALLS = int(os.environ.get("BNKERNELS_TEST_CALLS", 3000))
FIRST = int(os.environ.get("BNKERNELS_TEST_SEED", 0))
CLEAR = (ValueError, RuntimeError, TypeError)
NAMED = (
    "input",
    "weight",
    "bias",
    "running_",
    "residual",
    "grad_",
    "mean",
    "invstd",
    "eps",
    "variant",
)
NAMED += ("activation", "momentum", "shape", "device", "memory_format", "model", "process_group")
NAMED += ("ghost_size", "mask", "num_groups")


class Arguments:
    """Mostly fitting tensors, any of which may be odd or may overlap an earlier one."""

    def __init__(self, rng):
        self.rng, self.storages, self.valid = rng, [], True
        self.dtype = rng.choice(DTYPES)
        rank = self.usually(rng.randint(2, 5), rng.randint(0, 1))
        self.shape = [self.usually(rng.choice([1, 2, 3, 5, 9]), 0) for _ in range(rank)]

    def usually(self, usual, *odd):
        if self.rng.random() >= 0.025:
            return usual
        self.valid = False  # or at least, no longer known to be
        return self.rng.choice(odd)

    def needs_several_values(self):
        self.valid &= math.prod(self.shape[:1] + self.shape[2:]) > 1

    def tensor(self, shape, dtype):
        rng = self.rng
        shape = self.usually(shape, [*shape, 2], shape[1:], [n + 1 for n in shape])
        dtype = self.usually(dtype, *DTYPES, torch.int32, torch.complex64)
        order, strides, size = list(range(len(shape))), [0] * len(shape), 1
        if rng.random() < 0.4:
            rng.shuffle(order)
        for axis in reversed(order):
            size *= rng.choice([1] * 9 + [2])
            strides[axis] = self.usually(size, 0)
            size *= max(shape[axis], 1)
        offset = rng.choice([0, 0, 1, 3])
        extent = offset + 1 + sum((n - 1) * s for n, s in zip(shape, strides) if n)
        earlier = [s for s in self.storages if s.dtype == dtype and len(s) >= extent]
        storage = self.usually(None, *earlier, None) if earlier else None
        if storage is None:
            self.storages.append(storage := (torch.rand(extent) * 2 + 0.5).to(dtype))
        tensor = storage.as_strided(shape, strides, offset)
        return self.usually(tensor, tensor.to("meta"), 1.5)

    def big(self):
        return self.tensor(self.shape, self.dtype)

    def small(self, optional=True):
        dtype = self.rng.choice([self.dtype, torch.float32])
        return None if optional and self.rng.random() < 0.2 else self.tensor(self.shape[1:2], dtype)

    def mask(self):
        sizes = [self.rng.choice([n, n, n, 1]) for n in self.shape[:1] + self.shape[2:]]
        sizes[1:1] = [1] * self.rng.randint(0, 1)
        mask = self.tensor(sizes, torch.bool)
        if torch.is_tensor(mask) and mask.dtype is torch.bool and not mask.is_meta:
            memory = mask.new_empty(0).set_(mask.untyped_storage())
            memory.copy_(torch.rand(len(memory)) < self.rng.choice([0.1, 0.7, 0.7]))
        return mask

    def variant(self):
        return self.usually(
            self.rng.choice(["auto", "channel_parallel", "spatial_reduction"]), "", None, 3
        )


def _wide(tensor):
    return (
        tensor.detach().double().clone()
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta and not tensor.is_complex()
        else None
    )


def _assert_close(got, want, scale=1.0):
    """`scale` is the size of the terms, for results that are small only by cancellation."""
    assert got.shape == want.shape
    if got.numel():
        bound = BOUNDS[got.dtype] * max(scale, want.abs().max().item())
        assert (got.double() - want).abs().max() <= bound


def _normalising(a, through_layer):
    training, relu = a.rng.random() < 0.7, a.rng.random() < 0.4
    x, residual = a.big(), a.big() if a.rng.random() < 0.3 else None
    state = {
        "running_mean": a.small(False),
        "running_var": a.small(False),
        "weight": a.small(),
        "bias": a.small(),
    }
    if a.rng.random() < 0.1:  # extra axes, which stock takes
        state = {k: v[None, ..., None] if torch.is_tensor(v) else v for k, v in state.items()}
    options = {"activation": a.usually("relu" if relu else None, "tanh"), "variant": a.variant()}
    options |= {"eps": a.usually(0.1, -1.0, "small"), "momentum": a.usually(0.25, "x")}
    size = a.rng.choice([None, None, None, 1, 2, 3, 4])
    options["ghost_size"] = a.usually(size, 0, -1, 1.5)
    mask = a.mask() if a.rng.random() < (0.02 if size else 0.5) else None
    a.valid &= mask is None or size is None
    if training and mask is None:
        a.needs_several_values()
        a.valid &= size != 1 or math.prod(a.shape[2:]) > 1
    old = {k: None if (wide := _wide(v)) is None else wide.flatten() for k, v in state.items()}
    wide_x, wide_residual = _wide(x), _wide(residual)

    def call():
        if not through_layer:
            return bnkernels.batch_norm(
                x, **state, training=training, residual=residual, mask=mask, **options
            )
        kind = {4: bnkernels.BatchNorm2d, 5: bnkernels.BatchNorm3d}.get(
            len(a.shape), bnkernels.BatchNorm1d
        )
        if options["ghost_size"] is None:
            kind = a.rng.choice([kind, bnkernels.SyncBatchNorm])
            del options["ghost_size"]
        layer = kind(1, **options).train(training)
        vars(layer).update(state)
        return layer(x, residual, mask)

    def verify(y):
        if not y.numel() or y.is_meta:
            return
        full = mask if mask is None or mask.ndim == y.ndim else mask.unsqueeze(1)
        real = (lambda t: t) if mask is None else lambda t: gather(t, full)
        given = real(wide_x), old["weight"], old["bias"]
        if training and given[0].numel():
            want, mean, var = in_segments(*given, size, 0.1)
        else:
            want = primitive(*given, 0.1, old["running_mean"], old["running_var"])[0]
        want = want if residual is None else want + real(_wide(wide_residual.to(y.dtype)))
        want = want if mask is None else scatter(want, y, full)
        _assert_close(y, want.relu() if relu else want)
        if mask is not None and len(given[0]) < 2:
            for name in ("running_mean", "running_var"):
                assert torch.equal(state[name].flatten().double(), old[name])
        elif training:
            for name, new in (("running_mean", mean), ("running_var", var)):
                if y.dtype == torch.float64 or state[name].dtype != torch.float64:
                    _assert_close(state[name].flatten(), 0.75 * old[name] + 0.25 * new)

    return call, verify


def _grouping(a):
    def parameter():
        has_rows = a.rng.random() < 0.3
        return (
            a.tensor(a.shape[:2], a.rng.choice([a.dtype, torch.float32])) if has_rows else a.small()
        )

    x, weight, bias = a.big(), parameter(), parameter()
    residual, variant = a.big() if a.rng.random() < 0.3 else None, a.variant()
    divisors = [n for n in (1, 2, 3, 5, 9) if math.prod(a.shape[1:2]) % n == 0]
    groups = a.usually(a.rng.choice(divisors), 0, -1, 4, 1.5)
    a.valid &= math.prod(a.shape) != groups

    def verify(y):
        if y.numel() and not y.is_meta:
            want = in_groups(_wide(x), groups, _wide(weight), _wide(bias), 0.1)
            _assert_close(y, want if residual is None else want + _wide(residual.to(y.dtype)))

    options = {"residual": residual, "variant": variant}
    return lambda: bnkernels.group_norm(x, groups, weight, bias, 0.1, **options), verify


def _forward(a):
    tensors, variant = (a.big(), a.small(), a.small()), a.variant()
    a.needs_several_values()

    def verify(results):
        if results[0].numel() and not results[0].is_meta:
            y, mean, var = primitive(*map(_wide, tensors), 0.1)
            for got, want in zip(results, (y, mean, (var + 0.1).rsqrt())):
                _assert_close(got, want)

    return lambda: bnkernels.batch_norm_forward(*tensors, 0.1, variant=variant), verify


def _backward(a):
    tensors = a.big(), a.big(), a.small(), a.small(False), a.small(False)
    buffers = {"grad_weight": a.small(), "grad_bias": a.small()}
    options = {
        "training": a.rng.random() < 0.5,
        "accumulate": a.rng.random() < 0.3,
        "variant": a.variant(),
    }
    options["output_mask"] = [a.rng.random() < 0.8 for _ in range(3)]
    wanted = itertools.compress(buffers.values(), options["output_mask"][1:])
    a.valid &= not (options["accumulate"] and any(buffer is None for buffer in wanted))
    (g, x, weight, mean, invstd), before = map(_wide, tensors), [_wide(b) for b in buffers.values()]

    def verify(grads):
        assert [grad is not None for grad in grads] == options["output_mask"]
        if x is None or not x.numel():
            return
        centre = x.mean([0, *range(2, x.ndim)]) if options["training"] else mean
        arrays = (None if t is None else t.numpy() for t in (g, x, weight, centre, invstd))
        wanted = bnkernels.reference.backward(*arrays, training=options["training"])
        terms = (g * spread(invstd, x)).abs().max().item() * math.sqrt(x.numel() / x.shape[1])
        for got, want, old in zip(grads, map(torch.from_numpy, wanted), (None, *before)):
            if got is not None:
                _assert_close(
                    got, want + old if options["accumulate"] and old is not None else want, terms
                )

    return lambda: bnkernels.batch_norm_backward(*tensors, **options, **buffers), verify


def _explain(a):
    device = a.usually(a.rng.choice(["cpu", "sm_75", "sm_90", "gfx942"]), "sm_0", "meta")
    layout = a.rng.choice(
        [torch.contiguous_format] * 3 + [torch.channels_last, torch.channels_last_3d]
    )
    dtype = a.usually(a.dtype, torch.int8)
    a.valid &= len(a.shape) == {torch.channels_last: 4, torch.channels_last_3d: 5}.get(
        layout, len(a.shape)
    )

    def verify(plan):
        assert plan.variant in ("channel_parallel", "spatial_reduction") and plan.reason

    return lambda: bnkernels.explain(a.shape, dtype, device, layout), verify


def _convert(a):
    layer = torch.nn.BatchNorm1d(2)
    model = a.usually(torch.nn.Sequential(layer, torch.nn.ReLU()), None, [layer])
    options = {"fuse": a.rng.random() < 0.5, "process_group": a.usually(None, "group")}

    def verify(reverted):
        assert type(reverted) is torch.nn.Sequential and type(reverted[0]) is torch.nn.BatchNorm1d

    return lambda: bnkernels.revert(bnkernels.convert(model, **options)), verify


KINDS = [lambda a: _normalising(a, False), lambda a: _normalising(a, True), _forward, _backward] * 4
KINDS += [_grouping] * 4 + [_explain, _convert]


@pytest.mark.filterwarnings("ignore:bnkernels")
def test_every_call_is_right_or_refused(cpu):
    outcomes = collections.Counter()
    for seed in range(FIRST, FIRST + CALLS):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        arguments = Arguments(rng)
        call, verify = rng.choice(KINDS)(arguments)
        before = [storage.clone() for storage in arguments.storages]
        try:
            result = call()
        except CLEAR as error:
            assert not arguments.valid, f"seed {seed}: a valid call was refused: {error}"
            assert any(name in str(error) for name in NAMED), f"seed {seed}: {error}"
            assert all(map(torch.equal, arguments.storages, before)), f"seed {seed}: {error}"
            outcomes["refused"] += 1
            continue
        try:
            verify(result)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        outcomes["valid" if arguments.valid else "odd, and right"] += 1
        del cpu.calls[1:]
    print(dict(outcomes))
    assert min(outcomes["refused"], outcomes["valid"]) > CALLS / 5
