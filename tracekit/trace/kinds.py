"""What an event is, from its category and name in any year's spelling."""

from enum import IntEnum
from typing import Any

from tracekit.marks import MODULE_PREFIX

STEP_PREFIX = "ProfilerStep#"
OPTIMIZER_PREFIX = "Optimizer."
DATA_LOADER_PREFIX = "enumerate(DataLoader)"
# The calls of CUDA and ROCm; of Intel's Unified Runtime, its forerunner and Level Zero; of Ascend.
RUNTIME_PREFIXES = ("cu", "hip", "ur", "pi", "ze", "AscendCL@")
MEMORY = "[memory]"
OUT_OF_MEMORY = "[OutOfMemory]"


class Code(IntEnum):
    """A value in a column of bytes. Beside any int but a plain one, numpy first widens such a
    column to 64 bits, which makes a comparison take 15 times as long."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        plain = [int(one) if one is self else one for one in inputs]
        return getattr(ufunc, method)(*plain, **options)


class Kind(Code):
    """Among host events with equal times, the lower kind encloses the higher."""

    STEP = 0
    ANNOTATION = 1
    OPERATOR = 2
    RUNTIME = 3
    KERNEL = 4
    COPY = 5
    MEMSET = 6
    FRAME = 7
    MEMORY = 8
    FORWARD_FLOW = 9
    BACKWARD_FLOW = 10
    WINDOW_END = 11
    COUNTER_RANGE = 12
    BOOKKEEPING = 13
    UNKNOWN = 14
    LAUNCH_FLOW = 15
    WORK_FLOW = 16
    SYNC = 17
    GPU_ANNOTATION = 18
    OVERHEAD = 19


# The bookkeeping that is kept as `Trace.markers`, by category.
MARKERS = {
    "cuda_sync": Kind.SYNC,
    "xpu_sync": Kind.SYNC,
    "gpu_user_annotation": Kind.GPU_ANNOTATION,
    "overhead": Kind.OVERHEAD,
}


_CATEGORIES = {
    Kind.ANNOTATION: "user_annotation",
    Kind.OPERATOR: "cpu_op operator",
    Kind.RUNTIME: "runtime cuda_runtime cuda_driver xpu_runtime xpu_driver mtia_runtime "
    "privateuse1_runtime privateuse1_driver",
    Kind.KERNEL: "kernel mtia_ccp_events",
    Kind.COPY: "gpu_memcpy memcpy",
    Kind.MEMSET: "gpu_memset memset",
    Kind.FRAME: "python_function python",
    Kind.COUNTER_RANGE: "cuda_profiler_range",
    Kind.BOOKKEEPING: " ".join(MARKERS) + " cuda_event trace external_correlation enqueue dequeue",
}
_KINDS = {category: kind for kind, names in _CATEGORIES.items() for category in names.split()}
_HIDDEN_BY_TORCH = {
    "aten::is_leaf",
    "aten::output_nr",
    "aten::_version",
    "profiler::_record_function_enter",
    "profiler::_record_function_enter_new",
    "profiler::_record_function_exit",
}


_TELLING_PREFIXES = (
    *_HIDDEN_BY_TORCH,
    *(MEMORY, OUT_OF_MEMORY, STEP_PREFIX, MODULE_PREFIX, OPTIMIZER_PREFIX, DATA_LOADER_PREFIX),
    *("dma_request", "event_"),
)


def kind_of(category: str, name: str, process: int | str) -> Kind:
    """The kind of a span."""
    if category in _KINDS and not name.startswith(_TELLING_PREFIXES):
        return _KINDS[category]
    if name in (MEMORY, OUT_OF_MEMORY):
        return Kind.MEMORY
    category = category.lower()
    if not category:  # the export made without Kineto
        category = "" if process in ("CUDA functions", "Spans", "Traces") else "operator"
    kind = _KINDS.get(category, Kind.UNKNOWN)
    if kind in (Kind.OPERATOR, Kind.ANNOTATION):
        if name in _HIDDEN_BY_TORCH:
            return Kind.BOOKKEEPING
        if name.startswith(STEP_PREFIX):
            return Kind.STEP
        if name.startswith(MODULE_PREFIX):
            return Kind.FRAME
        if name.startswith((OPTIMIZER_PREFIX, DATA_LOADER_PREFIX)):
            return Kind.ANNOTATION
    if category == "mtia_ccp_events" and name.startswith(("dma_request", "event_")):
        return Kind.COPY if name.startswith("dma_request") else Kind.BOOKKEEPING
    return kind
