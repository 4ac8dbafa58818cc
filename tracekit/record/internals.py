"""Every private name of torch that tracekit relies on.

Importing this never fails for want of one. `check` says which are gone, and a recording that
hears so leaves the script to run by itself.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tracekit.errors import TracekitError

COMPILER = "torch._dynamo"
_EVAL_FRAME = "torch._dynamo.eval_frame"
_COMPILER_NAMES = {
    _EVAL_FRAME: ("_maybe_set_eval_frame", "skip_code", "OptimizedModule"),
    "torch._dynamo.utils": ("cumulative_time_spent_ns",),
}
_WARNINGS, _ERRORS_ONLY = 1, 2
_missing: list[str] = []
_never_compiled: set[CodeType] = set()


class Slot(NamedTuple):
    """An attribute that the recorder stands in for."""

    owner: Any
    name: str


def _find(module: str, path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), import_module(module))
    except (ImportError, AttributeError):
        _missing.append(f"{module}.{path}")
        return lambda *args, **kwargs: check()


def _slot(module: str, path: str) -> Slot:
    _find(module, path)
    owner, _, name = path.rpartition(".")
    return Slot(_find(module, owner) if owner else sys.modules.get(module), name)


def check() -> None:
    """Raise if this torch lacks a name. The compiler's are looked for once it is loaded."""
    missing = _missing + [
        f"{module}.{name}"
        for module, names in (_COMPILER_NAMES.items() if COMPILER in sys.modules else ())
        for name in names
        if not hasattr(sys.modules.get(module), name)
    ]
    if missing:
        raise TracekitError(
            f"torch {torch.__version__} has no {', '.join(missing)}, which recording relies on. "
            "Upgrade tracekit, or use an earlier torch."
        )


# The profiler

profiler_is_on: Callable[[], bool] = _find("torch.autograd", "_profiler_enabled")
record_operators: Callable[[bool], None] = _find("torch.autograd", "_enable_record_function")
drop_profiler: Callable[[], object] = _find("torch.autograd", "_disable_profiler")
add_metadata: Callable[[str, str], None] = _find("torch.autograd", "_add_metadata_json")
# What `record_function` does, but not through the dispatcher, where a mode or tracer would see it.
open_mark: Callable[[str], object] = _find("torch._C", "_autograd._record_function_with_args_enter")
close_mark: Callable[[object], None] = _find(
    "torch._C", "_autograd._record_function_with_args_exit"
)
profiler_settings: Callable[..., Any] = _find("torch.profiler", "_ExperimentalConfig")
_distributed_info = _find("torch.profiler", "profile._get_distributed_info")

# Where each kind of profiler starts, and where it ends.
PROFILERS = [
    (_slot(module, f"{kind}.{start}"), _slot(module, f"{kind}.__exit__"))
    for module, kind, start in (
        ("torch.autograd.profiler", "profile", "_prepare_trace"),
        ("torch.autograd.profiler", "emit_nvtx", "__enter__"),
        ("torch.autograd.profiler", "emit_itt", "__enter__"),
    )
]


@contextmanager
def without_native_warnings() -> Iterator[None]:
    """Torch's C++ log warns of each block that is older than the profiler, among other things."""
    level = _native_log_level()
    before = level.value
    level.value = _ERRORS_ONLY if before == _WARNINGS else before
    try:
        yield
    finally:
        level.value = before


@cache
def _native_log_level() -> ctypes.c_int:
    for library in (Path(torch.__file__).parent / "lib").glob("*c10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()


def distributed_info() -> dict[str, Any] | None:
    info: dict[str, Any] | None = _distributed_info(None)
    return info


def can_profile_all_threads() -> bool:
    return "profile_all_threads" in (profiler_settings.__init__.__doc__ or "")


# Modules, autograd and loaders

# The first thing that calling a module looks up. It is None, unless `Module.compile` has set it.
MODULE_CALL = _slot("torch.nn", "Module._compiled_call_impl").name
BACKWARD = _slot("torch.autograd", "_engine_run_backward")
NEXT_BATCH = _slot("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
FETCH_SAMPLES = _slot("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch")
graph_nodes_made: Callable[[], int] = _find("torch._C", "_autograd._get_sequence_nr")
_graph_task = _find("torch._C", "_current_graph_task_id")
_jit_state = _find("torch._C", "_get_tracing_state")
_dispatch_mode = _find("torch._C", "_get_dispatch_mode")
_FAKE = _find("torch._C", "_TorchDispatchModeKey.FAKE")
_PROXY = _find("torch._C", "_TorchDispatchModeKey.PROXY")
_modes_in_force = _find("torch._C", "_len_torch_dispatch_stack")
_fx = _find("torch.fx", "_symbolic_trace")
_in_fx = getattr(_fx, "_get_is_fx_tracing", None) or _find(
    "torch.fx", "_symbolic_trace.is_fx_tracing"
)
PLAIN_CALL = _slot("torch.nn", "Module._call_impl").name


def call_of(module: nn.Module) -> Callable[..., Any]:
    """What calling the module would run if nothing watched it."""
    call: Callable[..., Any] = vars(module).get(MODULE_CALL) or module._call_impl
    return call


def is_replica(module: nn.Module) -> bool:
    """`DataParallel` calls a copy of the model on a thread for each GPU."""
    return "_is_replica" in vars(module)


def is_constructed(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def in_backward() -> bool:
    return bool(_graph_task() != -1)


_transform = _find("torch._C", "_functorch.peek_interpreter_stack")


def in_function_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kind is at work."""
    return _transform() is not None


def builds_a_further_graph(backward_arguments: tuple[Any, ...]) -> bool:
    """Whether a call of `BACKWARD` has `create_graph`, and so is part of some forward pass."""
    return bool(backward_arguments[3:4] == (True,))


def is_being_traced() -> bool:
    """Whether calls now go into a graph, of TorchScript, FX or export, and not to work."""
    if _jit_state() or _in_fx():
        return True
    return bool(_modes_in_force() and (_dispatch_mode(_FAKE) or _dispatch_mode(_PROXY)))


def node_number(node: Any) -> int:
    """Orders autograd's nodes as they were made."""
    return int(getattr(node, "_sequence_nr", int)())


def saved_tensors(node: object) -> Iterator[Tensor]:
    """What an autograd node keeps, without running the hooks that would unpack it."""
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            with suppress(RuntimeError, AttributeError):  # It was freed, or this torch hides it.
                for saved in leaves(getattr(node, name)):
                    if isinstance(tensor := saved.data, Tensor):
                        yield tensor


# Tensors and devices

leaves: Callable[[object], list[Any]] = _find("torch.utils._pytree", "tree_leaves")
map_only: Callable[..., Any] = _find("torch.utils._pytree", "tree_map_only")
when_cuda_starts: Callable[[Callable[[], None]], None] = _find("torch.cuda", "_lazy_call")
cuda_started_before_fork: Callable[[], bool] = _find("torch.cuda", "_is_in_bad_fork")
without_subclass_hooks: Callable[[], AbstractContextManager[object]] = _find(
    "torch._C", "DisableTorchFunction"
)
_is_wrapper = _find("torch.utils._python_dispatch", "is_traceable_wrapper_subclass")


def parts_of(tensor: Tensor) -> list[object] | None:
    """The tensors behind one that is sparse or a wrapper, as DTensor is. None for a plain one."""
    if type(tensor) is not Tensor and _is_wrapper(tensor):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else None


def has_cuda_context(index: int) -> bool:
    """Only a CUDA build has this name, so `check` cannot look for it."""
    return bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


# torch.compile. Importing the compiler takes a second and fixes its settings, so nothing here does.

set_frame_compiler: Callable[[Any], Any] = _find("torch._C", "_dynamo.eval_frame.set_eval_frame")


_SETTINGS_THAT_HIDE_PRODUCTS = ("max_autotune", "max_autotune_gemm", "cpp_wrapper", "freezing")


class CompiledCall(NamedTuple):
    """With `hides_products`, Inductor may compute products by itself, unseen by the profiler."""

    function: Any
    arguments: tuple[Any, ...]
    hides_products: bool


def never_compile(function: Callable[..., Any]) -> None:
    """For a function whose frame may start while the compiler is on, now or once it is loaded."""
    _never_compiled.add(function.__code__)
    if skip := getattr(sys.modules.get(_EVAL_FRAME), "skip_code", None):
        skip(function.__code__)


def compiler_switch() -> Slot:
    """What torch.compile's wrapper calls, from one frame, before and after the function."""
    check()
    for code in _never_compiled:
        sys.modules[_EVAL_FRAME].skip_code(code)
    return Slot(sys.modules[_EVAL_FRAME], "_maybe_set_eval_frame")


def compiled_call(wrapper: FrameType) -> CompiledCall:
    """Read the frame that called `compiler_switch`."""
    variables = wrapper.f_locals
    settings = getattr(variables.get("self"), "compiler_config", None) or {}
    hides_products = any(map(settings.get, _SETTINGS_THAT_HIDE_PRODUCTS))
    return CompiledCall(variables.get("fn"), variables.get("args") or (), hides_products)


def calling_frame() -> FrameType:
    """The frame that called the function which asks."""
    return sys._getframe(2)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, without what `torch.compile` puts around it."""
    while isinstance(module, getattr(sys.modules.get(_EVAL_FRAME), "OptimizedModule", ())):
        module = module._orig_mod  # type: ignore[assignment]
    return module


def without_compile_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def compile_us() -> float:
    """How long torch.compile has worked in this process."""
    spent = getattr(sys.modules.get("torch._dynamo.utils"), "cumulative_time_spent_ns", None)
    if not spent:
        return 0.0
    return (
        float(spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e3
    )


def hash_compiler() -> None:
    """The keys of the compiler's cache hold its own sources' hash, which a process keeps."""
    for name in ("torch_key", "triton_key"):
        if key := getattr(sys.modules.get("torch._inductor.codecache"), name, None):
            key()


def compiler_off() -> AbstractContextManager[object]:
    """Compiled code runs eagerly in this block, and stays as it was."""
    return torch.compiler.set_stance("force_eager") if COMPILER in sys.modules else nullcontext()


# Counting cost

_CUSTOM_OPERATORS = _find("torch._library.custom_ops", "OPDEFS")


def custom_operators_recorded() -> AbstractContextManager[object]:
    """From torch 2.14 on, Python's custom operators go around the dispatcher, and so around the
    profiler. In this block they take the usual way to the same kernels."""
    restore = ExitStack()
    for definition in list(getattr(_CUSTOM_OPERATORS, "values", tuple)()):
        form = getattr(definition, "_opoverload", None)
        switch = getattr(form, "_enable_pyobj_dispatch", None)
        if switch and getattr(form, "_pyobj_dispatcher", None):
            switch(False)
            restore.callback(switch, True)
    return restore


def schema_of(overload: Any) -> Any:
    return overload._schema


def keyword_only_arguments(overload: Any) -> list[str | None]:
    """For each argument of an operator, its name if it can be passed only by that."""
    return [
        argument.name if argument.kwarg_only else None for argument in overload._schema.arguments
    ]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Where a module keeps its own parameters, and its buffers."""
    return module._parameters, module._buffers


# Lines inside compiled code and in a loader's workers. A torch that lacks one of these names is
# recorded without what it would add, so `check` does not ask for them.


class Optional(NamedTuple):
    module: str
    path: str

    def find(self) -> Slot | None:
        """Once its module has been imported."""
        *owners, name = self.path.split(".")
        owner: Any = sys.modules.get(self.module)
        for part in owners:
            owner = getattr(owner, part, None)
        return Slot(owner, name) if owner is not None and hasattr(owner, name) else None


GRAPH_BREAK = Optional(
    "torch._dynamo.symbolic_convert", "InstructionTranslatorBase.log_graph_break"
)
FAILED_GUARDS = Optional("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons")
FRAME_COMPILATION = Optional("torch._dynamo.convert_frame", "_compile")
CACHE_KEY = Optional("torch._inductor.codecache", "FxGraphHashDetails.__init__")
GRAPH_CALL = Optional("torch._inductor.output_code", "CompiledFxGraph.__call__")
KERNEL_NOTES = [
    Optional(f"torch._inductor.{module}", "set_kernel_post_grad_provenance_tracing")
    for module in ("debug", "codegen.cpp", "codegen.triton")
]
WORKERS_START = Optional("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__")
WORKER_LOOP = Optional("torch.utils.data._utils.worker", "_worker_loop")


def graph_break(
    translator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[CodeType, int, list[tuple[str, int, str]], str]:
    """From a call of `GRAPH_BREAK`: the code being compiled, its line, the stack and the reason."""
    given = dict(zip(("code_options", "reason", "exc"), args, strict=False)) | kwargs
    root, error = translator.output.root_tx, given.get("exc")
    stack = getattr(error, "real_stack", None) or torch._guards.TracingContext.extract_stack()
    frames = [(frame.filename, frame.lineno or 0, frame.name) for frame in stack]
    return root.f_code, root.lineno, frames, str(getattr(error, "gb_type", None) or given["reason"])


def fused_nodes(fused: Any) -> list[Any]:
    """The FX nodes behind what a function of `KERNEL_NOTES` is given."""
    if not isinstance(fused, list | tuple):
        return [fused.origin_node] if fused.origin_node else list(fused.origins)
    buffers = (getattr(part, "node", None) for node in fused for part in _scheduled(node))
    return list(dict.fromkeys(node for b in buffers if b is not None for node in b.origins))


def _scheduled(node: Any) -> Any:
    return () if isinstance(node, type) else node.get_nodes()


def comment_in_generated_code(text: str) -> None:
    graph = sys.modules["torch._inductor.virtualized"].V.graph
    if not (graph.cpp_wrapper or getattr(graph, "fx_wrapper", False)):
        graph.wrapper_code.writeline(text)


def usual_size(size: Any) -> int:
    """Of a size that may be symbolic, without making the compiler guard on it."""
    hint = size if isinstance(size, int) else size.node.hint
    return hint if isinstance(hint, int) else 1


def generated_code(graph: Any) -> tuple[str, str, dict[str, Any]]:
    """The key, the text and the globals of the Python that a compiled graph runs."""
    loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
    runs = getattr(graph.current_callable, "__globals__", {})
    if runs.get("key") != graph.cache_key:  # It has been wrapped, to align inputs for instance.
        runs = next(vars(m) for m in reversed(loaded) if m.key == graph.cache_key)
    return f"{graph.cache_key} {id(runs)}", graph.source_code, runs


def is_backward_graph(graph: Any) -> bool:
    return bool(graph.fx_kwargs.get("is_backward"))


def running_node() -> int | None:
    """The number of the autograd node that runs, as `graph_nodes_made` counted it."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def uncompiled_code(frame: FrameType) -> CodeType | None:
    """The code as the user wrote it, if this frame runs the compiler's version of it."""
    code: CodeType | None = sys.modules["torch._dynamo.utils"].orig_code_map.get(frame.f_code)
    return code


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code is nn.Module._call_impl.__code__


def has_workers(batches: Any) -> bool:
    return bool(getattr(batches, "_num_workers", 0))


def is_fetch(code: CodeType) -> bool:
    """Whether this is the loader's function that reads and collates a batch."""
    return code.co_name == "fetch" and Path(code.co_filename).match("data/_utils/fetch.py")
