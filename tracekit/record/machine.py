"""The device to record on, and what about this machine affects speed."""

import os
import platform
import random
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from tracekit.errors import TracekitError
from tracekit.store.case import Environment
from tracekit.trace.helpers import cores

SPEED_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TORCHDYNAMO_DISABLE",
)


def choose_device(wanted: str) -> torch.device:
    """Resolve `auto`, `cpu` or `cuda`. Under torchrun each local rank takes a GPU of its own."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise TracekitError(
            f"CUDA was asked for, but torch {torch.__version__} finds no CUDA GPU. "
            "Check the driver with nvidia-smi, or record with --device cpu."
        )
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > gpus:
        raise TracekitError(
            f"This machine runs {ranks} ranks, and has {gpus} CUDA GPU(s). "
            "Lower --nproc-per-node, or record with --device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)


def cuda_is_out_of_reach() -> bool:
    """Whether there is a GPU that this process cannot use, as after a library started CUDA."""
    if torch.cuda.device_count() == 0:
        return False
    try:
        torch.cuda.init()
    except RuntimeError:
        return True
    return False


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def describe_environment(device: torch.device) -> Environment:
    on_gpu = device.type == "cuda"
    return Environment(
        torch=str(torch.__version__),
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        cpu=_cpu_name(),
        threads=torch.get_num_threads(),
        cores=cores(),
        gpu=_accelerator_name(device),
        cuda=(torch.version.cuda or torch.version.hip) if on_gpu else None,
        variables={name: os.environ[name] for name in SPEED_VARIABLES if name in os.environ},
    )


def _accelerator_name(device: torch.device) -> str | None:
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return str(name(device)) if name else None


def others_cpu_us() -> float:
    """The CPU time of all but this process and its descendants, in the kernel's ticks of 10 ms."""
    machine, this = psutil.cpu_times(), psutil.Process()
    seconds: float = machine.user + machine.system + getattr(machine, "nice", 0)
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            own = process.cpu_times()
            seconds -= own.user + own.system + own.children_user + own.children_system
    return seconds * 1e6


def waits_for_a_core_ns() -> dict[str, int]:
    """How long each thread has been ready to run with no core free. Only Linux tells."""
    waits = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # The thread may have ended.
            waits[path.parent.name] = int(path.read_text().split()[1])
    return waits


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
