"""Under torch.fx our layer is recorded as a stock one, which follows train() and eval() as usual
and is saved without any reference to bnkernels. One with ghost batches or a mask stays ours."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from .. import _torch
from .._activations import Activation
from .._fallback import forward, handoff, notices
from .._masks import real


def _twin(layer: Any, cls: Any) -> nn.Module:
    """It shares all the layer's state, as a traced model does with its original. If tracing has
    recorded an activation or hooks, it leaves those out, and shares only the tensors."""
    twin: nn.Module = object.__new__(cls)
    nn.Module.__init__(twin)
    fresh = {name: value for name, value in vars(twin).items() if "hook" in name}
    if layer.activation is None and not any(vars(layer).get(n) for n in (*_torch.HOOKS, "forward")):
        twin.__dict__ = layer.__dict__
        return twin
    vars(twin).update({**vars(layer), **fresh})
    for name in ("activation", "negative_slope", "variant", "_took_residual", "forward"):
        vars(twin).pop(name, None)
    return twin


def _swap_in_stock(graph: fx.Graph, path: str, layer: Any) -> None:
    """The GraphModule does not exist until tracing ends, so this waits for it to generate code."""

    def transformer_after(earlier: Callable[[list[str]], list[str]] | None) -> Any:
        def transform(code: list[str]) -> list[str]:
            if graph.owning_module is not None:
                parent_path, _, name = path.rpartition(".")
                modules = dict(graph.owning_module.named_modules(remove_duplicate=False))
                parent = modules.get(parent_path)
                if parent is not None and parent._modules.get(name) is layer:  # or it was pruned
                    masks = any(node.target == path and node.kwargs for node in graph.nodes)
                    cls = layer._own_class() if masks else layer._stock_class()
                    parent._modules[name] = _twin(layer, cls)
            return earlier(code) if earlier else code

        return transform

    graph.on_generate_code(transformer_after)


def record(
    layer: Any, input: Any, residual: Tensor | None, activation: Activation | None, mask: Any
) -> Tensor:
    notices.note_choice(f"torch.fx records PyTorch's own {layer._norm_kind.name}")
    tracer = input.tracer
    path = tracer.path_of_module(layer)
    if not path:  # the layer is itself the traced module, so it cannot be a node
        tracer.proxy_buffer_attributes = True
        if mask is not None:  # the tracer stands in for every argument, given or not
            is_absent = tracer.create_proxy("call_function", operator.is_, (mask, None), {})
            _torch.assert_in_graph(
                is_absent, "a layer traced alone takes no mask: trace a module that calls it"
            )
        return handoff.to_stock(layer._call(activation), input, residual, layer._norm_kind)
    _swap_in_stock(tracer.graph, path, layer)
    normalised = tracer.create_proxy(
        "call_module", path, (input,), {} if mask is None else {"mask": mask}
    )
    if residual is not None and mask is not None:
        residual = handoff.as_one_node(real, residual, mask)
    return forward.epilogue(normalised, residual, *activation or ())
