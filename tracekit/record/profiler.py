"""Starting torch.profiler quietly."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

_ABOVE_EVERY_LOG_LEVEL = "6"


def new_profiler(*, cuda: bool) -> profile:
    """A profiler of operators and memory, not yet started."""
    os.environ.setdefault("KINETO_LOG_LEVEL", _ABOVE_EVERY_LOG_LEVEL)
    warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * cuda
    return profile(activities=activities, profile_memory=True, record_shapes=True)


@contextmanager
def operators_unrecorded() -> Iterator[None]:
    """Spare a running profiler this thread's operators. It still sees memory."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)
