"""Two passes over Inductor's graphs, which keep it from copying tensors for our operators. No
result depends on them, and a torch that cannot take them does without."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .. import _torch
from . import operators


@_torch.constant
def prepare() -> None:
    _add_passes()


@functools.cache
def _add_passes() -> None:
    ours = [getattr(torch.ops.bnkernels, name).default for name in operators.ARGUMENTS]
    _torch.add_inductor_pass("post_grad", [*ours, _torch.functional_form()], _ask_for_dense_inputs)
    _torch.add_inductor_pass("joint_graph", [torch.ops.bnkernels.backward.default], _follow_layout)


def _ask_for_dense_inputs(node: Node) -> None:
    """On GPUs Inductor pads the strides of the tensors that it makes. No tag forbids that and
    leaves it the choice of layout, so this marks the inputs as it marks a convolution's."""
    if any(getattr(each, "namespace", "") == "bnkernels" for each in (node.target, *node.args[:1])):
        for each in (node, *node.all_input_nodes):
            each.meta["dislike_padding"] = True


def _follow_layout(backward: Node) -> None:
    """Inductor may run an NCHW model's convolutions in channels-last. A call with bits names its
    layout, so this names that one in its place: in the forward and in all that read its bits."""
    given: Any = dict(zip(operators.ARGUMENTS["backward"], backward.args))
    bits = given["bits"]
    if bits is None or bits.target is not operator.getitem:
        return
    is_whole = all(user.target is backward.target for user in bits.users)
    graph = backward.graph
    if is_whole and given["input"] in _after_convolutions(graph) and _torch.changes_layout(graph):
        for node in (bits.args[0], *bits.users):
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs),
                lambda value: operators.in_channels_last(value) if type(value) is str else value,
            )


def _after_convolutions(graph: torch.fx.Graph) -> set[Node]:
    """The 4-D results that take their layout from a convolution's."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_first = node.target is torch.ops.aten.convolution.default
        is_4d = getattr(node.meta.get("val"), "ndim", 4) == 4  # or several results
        if is_4d and (is_first or found.intersection(node.all_input_nodes)):
            found.add(node)
    return found
