"""One run of the profiler with numbered boundaries in it, at which its trace is cut later."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import record_function

from tracekit.record.cut import BOUNDARY_PREFIX
from tracekit.record.patch import replaced
from tracekit.record.profiler import new_profiler


class Session:
    """Starts at once. `on_rival` must stop it: it is called when another profiler is to start."""

    def __init__(self, cuda: bool, on_rival: Callable[[], None]) -> None:
        self._profiler = new_profiler(cuda=cuda)
        self._profiler.start()
        self._numbers = itertools.count()
        self.visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        prepare: Callable[[Any], None] = torch.autograd.profiler.profile._prepare_trace

        def make_way(rival: Any) -> None:
            on_rival()
            prepare(rival)

        self._running = ExitStack()
        self._running.callback(self._profiler.stop)
        self._running.callback(self.record_operators, True)
        self._running.enter_context(
            replaced(torch.autograd.profiler.profile, "_prepare_trace", make_way)
        )

    @staticmethod
    def record_operators(wanted: bool) -> None:
        torch.autograd._enable_record_function(wanted)

    @contextmanager
    def boundary(self) -> Iterator[int]:
        """Mark a boundary. What is done meanwhile belongs to no step."""
        number = next(self._numbers)
        self.record_operators(True)
        with record_function(f"{BOUNDARY_PREFIX}{number}"):
            yield number

    def stop(self) -> None:
        self._running.close()

    def disown(self) -> None:
        """In a forked child, where the profiler cannot be stopped safely, keep it idle."""
        self._running.pop_all()
        self.record_operators(False)

    def export(self, path: Path) -> None:
        """Stop, and write all that was seen."""
        # Torch notes this as the profiler starts, which was before the process group was made.
        if info := self._profiler._get_distributed_info():
            self._profiler.add_metadata_json("distributedInfo", json.dumps(info, default=int))
        self.stop()
        self._profiler.export_chrome_trace(str(path))
