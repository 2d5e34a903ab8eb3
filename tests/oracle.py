"""Test data, and the right answer for it: float64 primitives, differentiated by torch.autograd."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

import bnkernels
from bnkernels._bounds import BOUNDS

DTYPES = list(BOUNDS)
FORCED = ["channel_parallel", "spatial_reduction"]
LAYOUTS = ["nchw", "nhwc"]
# With these, each of the GPU's patterns is taken in at least one layout.
PATTERN_SHAPES = [(6, 5, 8, 8), (5, 7, 13, 13), (24, 20, 3, 3), (7, 58, 7, 7), (33, 5, 1, 1)]


# From their definitions, and then torch's own. Each takes the value and the negative slope.
ACTIVATIONS = {
    "relu": lambda z, _: z * (z > 0),
    "relu6": lambda z, _: z.clamp(0, 6),
    "leaky_relu": lambda z, slope: torch.where(z > 0, z, slope * z),
    "hardswish": lambda z, _: z * (z + 3).clamp(0, 6) / 6,
    "silu": lambda z, _: z * z.sigmoid(),
    "gelu": lambda z, _: z * (-z / math.sqrt(2)).erfc() / 2,
    "gelu_tanh": lambda z, _: z * (math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)).sigmoid(),
    "mish": lambda z, _: z * z.logaddexp(z.new_zeros(())).tanh(),
}
STOCK = {name: lambda z, _, name=name: getattr(F, name)(z) for name in ACTIVATIONS}
STOCK |= {"leaky_relu": F.leaky_relu, "gelu_tanh": lambda z, _: F.gelu(z, approximate="tanh")}
SMOOTH = ["hardswish", "silu", "gelu", "gelu_tanh", "mish"]
KINKS = {"relu6": (0, 6), "leaky_relu": (0,), "hardswish": (-3, 3)}


def name_of(value):
    return str(value).replace("torch.", "").replace(" ", "")


def in_layout(tensor, layout):
    if layout == "nchw":
        return tensor.contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def spread(values, like):
    return values.view(-1, *[1] * (like.ndim - 2))


def error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    return ((got - want).abs().max() / want.abs().max().clamp(min=1e-30)).item()


def assert_within(got, want, bound=None, what="result"):
    bound = bound or BOUNDS[got.dtype]
    found = error(got, want)
    assert found <= bound, f"{what}: error {found:.2e} over {bound:.1e}"


def primitive(x, weight=None, bias=None, eps=1e-5, mean=None, var=None):
    """Returns the output, mean and biased variance."""
    axes = [0, *range(2, x.ndim)]
    mean = x.mean(axes) if mean is None else mean
    centred = x - spread(mean, x)
    var = centred.square().mean(axes) if var is None else var
    y = centred * spread((var + eps).rsqrt(), x)
    y = y if weight is None else y * spread(weight, x)
    return (y if bias is None else y + spread(bias, x)), mean, var


def in_segments(x, weight=None, bias=None, size=None, eps=1e-5):
    """Returns the output, and what the running mean and variance move towards."""

    def one(segment):
        y, mean, var = primitive(segment, weight, bias, eps)
        count, share = segment.numel() // x.shape[1], len(segment) / len(x)
        return y, share * mean, share * var * count / max(1, count - 1)

    if size is None or len(x) < 2 * size:
        return one(x)
    start = (len(x) // size - 1) * size
    others, last = torch.vmap(one)(x[:start].unflatten(0, (-1, size))), one(x[start:])
    y = torch.cat([others[0].flatten(0, 1), last[0]])
    return y, others[1].sum(0) + last[1], others[2].sum(0) + last[2]


def in_groups(x, num_groups, weight=None, bias=None, eps=1e-5):
    """Group norm. The weight and the bias are (C,) or (N, C)."""
    groups = x.reshape(len(x), num_groups, -1)
    centred = groups - groups.mean(2, keepdim=True)
    y = (centred * (centred.square().mean(2, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    axes = (..., *[None] * (x.ndim - 2))
    y = y if weight is None else y * weight[axes]
    return y if bias is None else y + bias[axes]


@dataclass
class Data:
    x: torch.Tensor
    grad: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    running_mean: torch.Tensor
    running_var: torch.Tensor
    residual: torch.Tensor | None = None
    mask: torch.Tensor | None = None  # with 1 in the channels' place
    num_groups: int | None = None  # makes it a group norm's


def draw(
    shape,
    dtype=torch.float32,
    layout="nchw",
    device="cpu",
    *,
    mean=0.0,
    parameters=None,
    residual=False,
    by_sample=False,
    num_groups=None,
):
    """Channels differ in mean and the gradient has one, or indexing faults would stay hidden.
    With `by_sample` the samples differ too, as a test of segments needs."""
    channels = shape[1]
    parameters = parameters or torch.promote_types(dtype, torch.float32)

    def big(offset):
        values = torch.randn(shape)
        if by_sample:
            scale, shift = torch.rand(2, *shape[:2], *[1] * (len(shape) - 2))
            values = values * (0.5 + scale) + shift
        values += spread(offset, values)
        return in_layout(values.to(device, dtype), layout)

    small = [torch.randn(channels) for _ in range(3)] + [torch.rand(channels) + 0.5]
    return Data(
        big(mean + 2 * torch.randn(channels)),
        big(1 + torch.rand(channels)),
        *(t.to(device, parameters) for t in small),
        big(torch.zeros(channels)) if residual else None,
        num_groups=num_groups,
    )


MASKS = {
    "prefixes": lambda n, size: (
        torch.arange(size) < torch.randint((size + 1) // 2, size + 1, (n, 1))
    ),
    "random": lambda n, size: torch.rand(n, size) < 0.6,
    "all true": lambda n, size: torch.ones(n, size, dtype=torch.bool),
    "all false": lambda n, size: torch.zeros(n, size, dtype=torch.bool),
    "one": lambda n, size: torch.arange(n * size).view(n, size) == torch.randint(n * size, ()),
}


def draw_mask(x, kind="random"):
    return MASKS[kind](len(x), math.prod(x.shape[2:])).view(len(x), 1, *x.shape[2:]).to(x.device)


def padded(data, kind="random", padding=torch.nan):
    """Adds a mask, and fills the padding of every large tensor. 1e30 is infinite in float16."""
    data.mask = draw_mask(data.x, kind)
    for tensor in (data.x, data.grad, data.residual):
        if tensor is not None:
            tensor.masked_fill_(~data.mask, torch.tensor(padding).to(tensor.dtype))
    return data


def gather(x, mask):
    return x.movedim(1, -1)[mask.expand(len(x), 1, *x.shape[2:])[:, 0]]


def scatter(rows, like, mask):
    result = rows.new_zeros(like.shape)
    result.movedim(1, -1)[mask.expand(len(like), 1, *like.shape[2:])[:, 0]] = rows
    return result


def with_mask(x, mask, weight=None, bias=None, eps=1e-5, mean=None, var=None):
    """The output, by gathering and scattering."""
    return scatter(primitive(gather(x, mask), weight, bias, eps, mean, var)[0], x, mask)


def _leaves(data, change):
    named = {"input": data.x, "weight": data.weight, "bias": data.bias, "residual": data.residual}
    return {name: change(t.detach()).requires_grad_() for name, t in named.items() if t is not None}


def _with_gradients(results, leaves, grad):
    grads = torch.autograd.grad(results["output"], list(leaves.values()), grad)
    return results | {f"grad_{name}": g for name, g in zip(leaves, grads)}


def ours(data, training=True, **options):
    leaves = _leaves(data, lambda t: t)
    buffers = {"running_mean": data.running_mean.clone(), "running_var": data.running_var.clone()}
    if data.num_groups:
        options.pop("ghost_size", None)
        output = bnkernels.group_norm(**leaves, num_groups=data.num_groups, **options)
    else:
        output = bnkernels.batch_norm(
            **leaves, **buffers, training=training, mask=data.mask, **options
        )
    return _with_gradients({"output": output, **buffers}, leaves, data.grad)


def expected(data, training=True, passed=None, activation=None, slope=0.01, ghost_size=None):
    """With a ReLU, `passed` is our forward's mask. It may differ from the oracle's own only where
    the output is within rounding of zero."""
    if data.mask is not None:
        return _expected_with_mask(data, training, passed, activation, slope)
    leaves = _leaves(data, lambda t: t.cpu().double().contiguous())
    old_mean, old_var = data.running_mean.cpu().double(), data.running_var.cpu().double()
    given = leaves["input"], leaves.get("weight"), leaves.get("bias")
    if data.num_groups:
        y, training = in_groups(given[0], data.num_groups, *given[1:]), False
    elif training:
        y, mean, var = in_segments(*given, ghost_size)
    else:
        y = primitive(*given, mean=old_mean, var=old_var)[0]
    y = y + leaves["residual"] if "residual" in leaves else y
    if passed is not None:
        disputed = y.detach().abs() * (passed.cpu() != (y > 0))
        assert disputed.max() <= BOUNDS[torch.float32] * y.abs().max()
        y = y * passed.cpu()
    elif activation:
        y = ACTIVATIONS[activation](y, slope)
    results = {"output": y, "running_mean": old_mean, "running_var": old_var}
    if training:
        results["running_mean"] = 0.9 * old_mean + 0.1 * mean
        results["running_var"] = 0.9 * old_var + 0.1 * var
    return _with_gradients(results, leaves, data.grad.cpu().double())


def _expected_with_mask(data, training, passed, *activation):
    mask, large = data.mask.cpu(), {"x": data.x, "grad": data.grad, "residual": data.residual}
    rows = {name: gather(t.cpu(), mask) for name, t in large.items() if t is not None}
    real, count = replace(data, mask=None, **rows), len(rows["x"])
    if count == 0:  # every result is zero, whatever the statistics are
        results = expected(real, False)
    else:
        results = expected(
            real, training, passed if passed is None else gather(passed.cpu(), mask), *activation
        )
    if count < 2:
        results |= {"running_mean": data.running_mean, "running_var": data.running_var}
    for name in {"output", "grad_input", "grad_residual"} & results.keys():
        results[name] = scatter(results[name].detach(), data.x, mask)
    return results


def compare(got, want, bound=None):
    assert got.keys() == want.keys()
    for name in want:
        assert_within(got[name], want[name], bound, name)


def away_from_kinks(data, training, activation, ghost_size=None):
    """With no gradient where rounding decides which side of a kink a value is on."""
    if activation not in KINKS:
        return data
    z, grad = expected(data, training, ghost_size=ghost_size)["output"].detach(), data.grad.clone()
    for kink in KINKS[activation]:
        margin = 1e-5 * (1 + z.abs().max()) + abs(kink) * torch.finfo(grad.dtype).eps
        grad[(z - kink).abs() < margin] = 0
    return replace(data, grad=grad)


def check(data, training=True, bound=None, **options):
    """Runs both directions, and holds every result to the bound of its own type."""
    activation, slope = options.get("activation"), options.get("negative_slope", 0.01)
    size = options.get("ghost_size")
    data = away_from_kinks(data, training, activation, size)
    got = ours(data, training, **options)
    passed = got["output"].detach() > 0 if activation == "relu" else None
    compare(got, expected(data, training, passed, activation, slope, size), bound)
    return got


def check_variants(backend, data, bound=None, ghost_size=None):
    """Forces each variant, and proves that it was the one that ran."""
    want = expected(data, ghost_size=ghost_size)
    for variant in FORCED:
        backend.calls.clear()
        compare(ours(data, variant=variant, ghost_size=ghost_size), want, bound)
        shared = variant == "spatial_reduction"
        assert [(c.backward, c.splits > 1) for c in backend.calls] == [
            (False, shared),
            (True, shared),
        ]
