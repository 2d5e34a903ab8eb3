"""Every private name of torch's that we use, apart from the members of classes that we derive from.

If this torch lacks a name, a harmless stand-in takes its place, and `lacks` records the reason.
PyTorch then computes the calls that need the name. If the name only buys speed, we do without it.
`_probes.py` checks that the names which are there behave as we expect.
"""

import contextlib
import ctypes
import inspect
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.utils import checkpoint

KERNELS, RECOMPUTE = "the kernels need", "recompute() needs"
lacks: dict[str, str] = {}  # for each of those two, the reason why it is not to be had


def _find(path: str, otherwise: Any, needed_by: str | None = KERNELS) -> Any:
    try:
        if ":" in path:
            return pkgutil.resolve_name(path)
        library = ctypes.CDLL(pkgutil.resolve_name("torch._C:__file__"))
        return ctypes.cast(getattr(library, path), ctypes.c_void_p).value
    except (ImportError, AttributeError):
        if needed_by:
            name = path.replace(":", ".")
            lacks.setdefault(needed_by, f"this torch lacks {name}, which {needed_by}")
        return otherwise


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_: value


# To read a tensor with no torch header, and to use torch's threads.
DLPACK = _find("torch:Tensor.__dlpack_c_exchange_api__", None)
pointer_of = _find("torch:Tensor._cdata.__get__", None)
C_FUNCTIONS = {
    **{name: _find(f"aoti_torch_get_{name}", 0) for name in ("storage_offset", "storage_size")},
    # The rest only buy speed. "wrap" makes a tensor's Python object, and "raise" an error's.
    **{
        name: _find(f"aoti_torch_get_{name}", 0, None)
        for name in ("dtype", "device_type", "device_index", "data_ptr")
    },
    "is_neg": _find("_ZN2at6native6is_negERKNS_6TensorE", 0, None),
    "allocate_on_cpu": _find("aoti_torch_empty_strided", 0, None),
    "allocate": _find(
        "_ZN2at4_ops13empty_strided4callEN3c108ArrayRefINS2_6SymIntEEES5_St8optionalINS2_"
        "10ScalarTypeEES6_INS2_6LayoutEES6_INS2_6DeviceEES6_IbE",
        0,
        None,
    ),
    "raise": _find(
        "_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE", 0, None
    ),
    "release": _find("aoti_torch_delete_tensor_object", 0, None),
    "wrap": _find("_Z16THPVariable_WrapRKN2at10TensorBaseE", 0, None),
}
PARALLEL_FOR = _find("torch_parallel_for", 0)
increment_versions = _find("torch._C:_increment_version", None)

# To see who is watching a call, and what a tensor really is.
DUAL_LEVEL = "_current_level"  # of `forward_ad`
_find(f"torch.autograd.forward_ad:{DUAL_LEVEL}", None)
is_tracing = torch.jit.is_tracing  # which TorchScript and torch.compile can both compile
is_tracing_quickly = _find("torch._C:_is_tracing", is_tracing)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _always(0))
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", _always(False))
function_modes = _find("torch.overrides:_get_current_function_mode_stack", _always([]))
is_in_transform = _find("torch._C:_are_functorch_transforms_active", _always(False))
FakeTensor = _find("torch._subclasses:FakeTensor", ())
ExpandedWeight = _find("torch.nn.utils._per_sample_grad:ExpandedWeight", (), None)
has_storage = _find("torch._C:_has_storage", _always(True))
is_alias_of = _find("torch._C:_is_alias_of", _always(True))
is_zero_tensor = _find("torch:Tensor._is_zerotensor", None)
suggested_layout = _find("torch._prims_common:suggest_memory_format", None)
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# A module's hooks on its state dict, and the options of those above. No call runs one of these.
OTHER_TABLES = (
    *(f"{load}_state_dict{when}_hooks" for load in ("", "_load") for when in ("", "_pre", "_post")),
    *(
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ),
)
UNSEEN_HOOKS: dict[int, None] = {}  # has an entry if a module may have hooks in another table
GLOBAL_HOOKS = (
    *(_find(f"torch.nn.modules.module:_global{table}", {0: None}) for table in HOOKS),
    UNSEEN_HOOKS,
)

# To work on a tensor unseen by torch.func or by a dispatch mode.
past_transforms = _find("torch._C:_DisableFuncTorch", contextlib.nullcontext)
past_modes = _find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
_is_batched = _find("torch._C._functorch:is_batchedtensor", _always(False))
_is_tracked = _find("torch._C._functorch:is_gradtrackingtensor", _always(False))
_unwrapped = _find("torch._C._functorch:get_unwrapped", lambda tensor: tensor.detach())

# To see saved-tensor hooks, checkpoints and backwards.
top_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks", _always(None))
backward_number = _find("torch._C:_current_graph_task_id", _always(-1))  # -1 outside any
keeps_graph = _find("torch._C._autograd:_get_current_graph_task_keep_graph", _always(True))
is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled", _always(True))
_CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame", (), None)

# To see changes to a tensor, and to free one when a backward ends.
version_of = _find("torch:Tensor._version.__get__", None, RECOMPUTE)
is_copy_on_write = _find("torch._C:_is_cow_tensor", _always(False), RECOMPUTE)
lazy_clone = _find("torch:_lazy_clone", None, RECOMPUTE)
push_hooks = _find("torch._C._autograd:_push_saved_tensors_default_hooks", None, RECOMPUTE)
pop_hooks = _find("torch._C._autograd:_pop_saved_tensors_default_hooks", None, RECOMPUTE)
uses_at = _find("torch._C:_storage_Use_Count", None, RECOMPUTE)
storage_address = _find("torch._C:_storage_address", None, RECOMPUTE)
NUMBER_OF_NODE = "_sequence_nr"  # a method of an autograd node
next_number = _find("torch._C._autograd:_get_sequence_nr", None, RECOMPUTE)
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback", None, RECOMPUTE)

# To refuse an argument when a graph from torch.fx runs.
assert_in_graph = _find("torch:_assert", _always(None))

# Stock's refusals of a single value per channel, and per plane. Some programs patch them away.
BATCH_SIZE_CHECK, PLANE_SIZE_CHECK = "_verify_batch_size", "_verify_spatial_size"

# These make nothing wrong by their absence.
spin_card = _find("torch.cuda:_sleep", _always(None), None)
raw_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream, None
)
profiled_range = _find("torch._C._profiler:_RecordFunctionFast", profiler.record_function, None)
PROCESS_GROUPS = _find("torch.distributed.distributed_c10d:_pg_map", None, None)
PROFILER, IS_PROFILING = vars(profiler), "_is_profiler_enabled"
CONVOLUTION_METHOD = "_conv_forward"  # which programs patch, as for images that tile
DDP_CHECK = "_passing_sync_batchnorm_handle"
COMPILED_MODULE = "_orig_mod"  # inside the wrapper that torch.compile returns
COMPILER = "torch._dynamo"
# Attributes of a function: torch.compile sets the first, and torch.compiler.disable both.
COMPILED_FUNCTION, NOT_COMPILED = "_torchdynamo_orig_callable", "_torchdynamo_disable"


def is_transformed() -> bool:
    """By torch.func, or for forward-mode derivatives."""
    return is_in_transform() or getattr(forward_ad, DUAL_LEVEL, -1) >= 0


def is_recording() -> bool:
    """Whether a compiler, export or a tracer is recording a graph."""
    return torch.compiler.is_compiling() or is_tracing_quickly()


def compiled_name(module: Any) -> str:
    """The name of the original class of a module that TorchScript has compiled, or nothing."""
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else ""


def debugs_checkpoints() -> bool:
    return bool(getattr(checkpoint, "_checkpoint_debug_enabled", None))


def calling_module() -> Any:
    """From within a method of ours: the module whose own method called it, such as `__call__` or
    a parent's `train`. None if other code called it."""
    frame = sys._getframe(2)
    return frame.f_locals.get("self") if frame.f_globals is vars(torch.nn.modules.module) else None


def memory_of(buffer: Tensor) -> Tensor:
    """An alias, past torch.func's wrappers and past the version counter that autograd checks."""
    while (_is_batched(buffer) or _is_tracked(buffer)) and not lacks.get(KERNELS):
        buffer = _unwrapped(buffer)
    return buffer.data


def lean_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an autograd function that torch.func never meets, with no Python wrapper."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def replace_methods(function: Any, forward: Any, backward: Any) -> None:
    """Autograd then calls them directly. A Python frame would take as long as a small kernel."""
    if node := getattr(function, "_backward_cls", None):
        function.forward, node.apply = staticmethod(forward), backward


def mark_nodes(function: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(getattr(function, "_backward_cls", function), name, value)


def constant(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import the compiler. That runs the
    function while it traces, and keeps only the result."""
    function._dynamo_marked_constant = True
    return function


def never_compile(*functions: Any) -> None:
    """`torch.compiler.disable`, with no wrapper."""
    if frames := _find("torch._C._dynamo:eval_frame", None, None):
        with contextlib.suppress(AttributeError):
            skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            for function in functions:
                frames.set_code_exec_strategy(function.__code__, skip)


def gpu_allocator() -> list[int]:
    """The addresses that csrc/bindings/record_stream.h asks for. One that is missing is 0."""
    sibling = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
    record_stream = f"_ZN{sibling}12recordStreamERKN3c107DataPtrENS3_"

    def find(*names: str) -> int:
        """Any second name is that of ROCm's older builds."""
        return max(_find(name, 0, None) for name in names)

    return [
        find(
            "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
            "_ZN3c103hip19HIPCachingAllocator9allocatorE",
        ),
        find(f"_ZTVN{sibling}E"),
        find(f"{record_stream}4cuda10CUDAStreamE", f"{record_stream}3hip9HIPStreamE"),
        find(f"_ZNK{sibling}11raw_deleterEv"),
        find("_ZN3c104impl3cow11cow_deleterEPv"),
    ]


def add_inductor_pass(stage: str, targets: list[Any], visit: Callable[[Any], None]) -> None:
    """Shows `visit` each call of those targets. In the stage "joint_graph" the two directions are
    still one graph, and in "post_grad" they are apart."""
    matcher = _find("torch._inductor.pattern_matcher:", None, None)
    passes = _find(f"torch._inductor.fx_passes.{stage}:pass_patterns", None, None)
    with contextlib.suppress(AttributeError, TypeError):
        pattern = matcher.CallFunctionVarArgs([target for target in targets if target])
        matcher.register_graph_pattern(pattern, pass_dict=passes[0])(
            lambda match, *_, **__: visit(match.output_node())
        )


def functional_form() -> Any:
    """What a compiler's graph calls in place of an operator that changes its arguments."""
    return _find("torch._higher_order_ops.auto_functionalize:auto_functionalized_v2", None, None)


def changes_layout(graph: Any) -> bool:
    """Whether Inductor will run this training graph's convolutions in channels-last."""
    decide = _find("torch._inductor.graph:GraphLowering.decide_layout_opt", None, None)
    return decide is not None and decide(graph.owning_module, is_inference=False)


@constant
def may_repeat_in_backward() -> bool:
    """Of the code that torch.compile is tracing: in a checkpoint, or under a memory budget."""
    tracing = _find("torch._dynamo.symbolic_convert:InstructionTranslator.current_tx", None, None)
    budget = _find("torch._functorch.config:activation_memory_budget", 0, None)
    return tracing is None or budget < 1 or not tracing().output.is_root_tracer()


def gather_in_graph(tensor: Tensor, processes: int, group: Any) -> Tensor:
    """An all-gather whose wait a dispatch mode sees too."""
    operators = torch.ops._c10d_functional
    # In a replay the tensor may require a gradient, for which torch 2.10's collective raises.
    gathered = operators.all_gather_into_tensor(tensor.detach(), processes, group.group_name)
    return operators.wait_tensor(gathered)


class PassedOverHook:
    """A pack hook that selective checkpoints look past, to the hooks `outer` to it. From torch 2.14
    they raise under any other, unless they are told whether to call it."""

    outer: Any
    _checkpoint_internal = True
    _user_hooks = property(lambda self: self.outer)


# torch keeps no record of the checkpoints that are running. The next two functions find them.
# For each they give an object that is the same in all its runs, and whether this run is
# a repeat.


def checkpoints_among(hooks: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, bool]]:
    """Those that are not reentrant each have a pair of saved-tensor hooks. The first run's pack
    hook holds that object, and a repeat's holds a weak reference to it."""
    for pack, unpack in hooks:
        if getattr(unpack, "__globals__", None) is vars(checkpoint):
            for held in (cell.cell_contents for cell in inspect.unwrap(pack).__closure__):
                is_repeat = type(held) is weakref.ref
                if isinstance(owner := held() if is_repeat else held, _CheckpointFrame):
                    yield owner, is_repeat


def reentrant_checkpoints() -> Iterator[tuple[Any, bool]]:
    """Each is an autograd function, whose forward or backward is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    # What a backward calls is no part of the code that started that backward.
    while frame is not None and frame.f_globals is not vars(torch.autograd):
        code = frame.f_code
        if frame.f_globals is vars(checkpoint) and code.co_name in ("forward", "backward"):
            yield frame.f_locals[code.co_varnames[0]], code.co_name == "backward"
        frame = frame.f_back
