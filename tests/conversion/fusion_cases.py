"""Forwards for the fusion tests, each with the number of ReLUs that one call should fuse.

They are not in the test file, whose code pytest rewrites.
"""

import torch
import torch.nn.functional as F
from torch import nn

CASES = {}
SCALE = [1.0]


class Parts(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.bn2 = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.relu, self.relu_, self.same = nn.ReLU(), nn.ReLU(inplace=True), nn.Identity()
        self.norms = nn.ModuleList([nn.BatchNorm2d(3), nn.BatchNorm2d(3)])
        self.spoil = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 3, 1))
        self.idle, self.drop = nn.Dropout2d(0.0, inplace=True), nn.Dropout(0.5)
        self.ends = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sequential(nn.BatchNorm2d(3)))
        self.extra, self.flag, self.calls, self.act = None, True, 0, F.relu


def fuses(count):
    def register(forward):
        CASES[forward.__name__] = type(forward.__name__, (Parts,), {"forward": forward}), count

    return register


@fuses(1)
def module(self, x):
    return self.relu(self.bn(x))


@fuses(2)
def functions(self, x):
    return torch.relu(self.bn2(F.relu(self.bn(x), inplace=True)))


@fuses(2)
def methods(self, x):
    return self.bn2(self.bn(x).relu()).add_(x).relu_()


@fuses(1)
def function_attribute(self, x):
    return self.act(self.bn(x))


@fuses(2)
def statements_in_place(self, x):
    y = self.bn(x)
    self.relu_(y)
    z = self.bn2(y)
    z.add_(x)
    F.relu(z, True)
    return y + z


@fuses(1)
def function_in_place(self, x):
    y = self.bn(x)
    F.relu_(y)
    return y


@fuses(2)
def adds_either_way(self, x):
    y = F.relu(self.conv(x) + self.bn(x))
    return self.relu(torch.add(self.bn2(y), x))


@fuses(1)
def two_branches(self, x):
    left = self.bn(x)
    right = self.bn2(self.conv(x))
    return self.relu(left + right)


@fuses(1)
def optional_parts(self, x):
    y = self.same(self.bn(x))
    if self.extra is not None:
        y = self.extra(y)
    if self.flag:
        y += x if self.extra else self.conv(x)
    return self.relu(y)


@fuses(2)
def pre_activation(self, x):
    y = self.bn(x)
    y = self.bn2(self.conv(self.relu(y)))
    return self.conv(self.relu(y))


@fuses(4)
def loops(self, x):
    for norm in self.norms:
        x = F.relu(norm(x))
    for i in range(2):
        x = self.norms[i](x)
        x = self.relu(x)
    return x


@fuses(1)
def python_that_tracing_would_bake_in(self, x, shift=None):
    self.calls += 1
    with torch.no_grad():
        noise = torch.rand(x.shape[1:]) * self.gain * SCALE[0]
    try:
        x = x + shift
    except TypeError:
        x = x + noise if self.training and type(x) is torch.Tensor else x
    if x.sum() > 0:
        x = x * self.calls
    return self.relu(self.bn(x))


@fuses(1)
def a_broadcast_is_not_fused_but_the_next_is(self, x):
    first = x[:1]
    return self.relu(self.bn2(self.relu(self.bn(x) + first)))


@fuses(0)
def other_user(self, x):
    y = self.bn(x)
    return self.relu(y) + y


@fuses(0)
def other_user_later(self, x):
    y = self.bn(x)
    z = self.relu(y)
    if self.flag:
        z = z * y
    return z


@fuses(0)
def other_user_in_the_next_round(self, x):
    y = x
    for _ in range(2):
        x = x + y
        y = self.bn(x)
        x = self.relu(y)
    return x


@fuses(0)
def other_user_in_a_closure(self, x):
    def later():
        return y

    y = self.bn(x)
    z = self.relu(y)
    return z + later()


@fuses(0)
def other_user_through_an_alias(self, x):
    y = kept = self.bn(x)
    y += x
    return self.relu(y) + kept


@fuses(0)
def added_into_the_residual(self, x):
    skip = self.conv(x)
    alias = skip
    skip += self.bn(x)
    return self.relu(skip) + alias


@fuses(0)
def result_of_relu_dropped(self, x):
    y = self.bn(x)
    self.relu(y)
    return y


@fuses(1)
def relu_under_a_condition(self, x):
    y = self.bn(x)
    return self.relu(y) if self.training else x * self.bn.weight.sum()


@fuses(0)
def relu_in_another_grad_mode(self, x):
    y = self.bn(x)
    with torch.no_grad():
        z = self.relu(y)
    return z * self.conv(x)


@fuses(0)
def statistics_read_in_between(self, x):
    y = self.bn(x)
    skip = x * self.bn.running_mean[0]
    return self.relu(y + skip.detach())


@fuses(1)
def an_item_of_a_list(self, x):
    inputs = [x, -x]
    y = self.bn(x)
    y += inputs[1]
    return self.relu(y)


@fuses(0)
def arithmetic_in_between(self, x):
    y = self.bn(x)
    return self.relu(y + x * 2)


@fuses(0)
def two_adds(self, x):
    return self.relu(self.bn(x) + x + x)


@fuses(0)
def other_activation(self, x):
    return F.relu6(self.bn(x))


@fuses(0)
@torch.enable_grad()
def decorated(self, x):
    return self.relu(self.bn(x))


@fuses(1)
def both_optional(self, x):
    if self.bn is not None:
        x = self.bn(x)
    if self.relu is not None:
        x = self.relu(x)
    return x


@fuses(0)
def neither_taken(self, x):
    if not self.flag:
        x = self.bn(x)
    x = self.relu(self.conv(x) + x)
    x = self.bn2(x)
    if not self.flag:
        x = self.relu(x)
    return x


@fuses(1)
def one_of_two_activations(self, x):
    y = self.bn(x) if self.flag else x
    if self.extra:
        y = F.silu(y)
    elif self.flag:
        y = self.relu(y + x)
    return y


@fuses(0)
def an_optional_norm_whose_result_lasts_to_the_next_round(self, x):
    y, rounds = x, [True, False]
    for is_first in rounds:
        if is_first:
            y = self.bn(x)
        x = self.relu(y)
    return x


@fuses(2)
def one_of_two_norms(self, x):
    for is_first in (True, False):
        if is_first:
            x = self.same(self.bn(x))
        else:
            skip = self.conv(x)
            x = self.bn2(x) + skip
        x = self.relu(x)
    return x


@fuses(1)
def dropouts(self, x):
    return self.relu(self.drop(self.bn2(self.relu(self.idle(self.bn(x))))))


@fuses(2)
def adjacent_sequences(self, x):
    y = self.spoil(self.ends(x))
    return self.relu(self.ends(y) + x)


class SpoilsItsInput(Parts):
    def forward(self, x):
        y = self.bn(x)
        skip = self.spoil(x)
        return self.relu(y + skip)


class Inherits(Parts):
    """A helper method, a private name, a default argument and super()."""

    __scale = 2

    def features(self, x, shift=0.5):
        super().extra_repr()
        return self.relu(self.bn(x + shift)) * self.__scale

    def forward(self, x):
        return self.features(x)
