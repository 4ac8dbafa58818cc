"""The process of an unmodified script: runs it as `python` would, with a recording alongside."""

import atexit
import builtins
import importlib.machinery
import importlib.util
import os
import sys
import time
import types
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tracekit.record.messages import ScriptJob, ScriptReport
from tracekit.record.processes import end_with_parent, keep_freed_memory, without_our_frames
from tracekit.record.watch.stand_ins import AfterImport

if TYPE_CHECKING:
    from tracekit.record.live.script import ScriptRecording


def main() -> None:
    end_with_parent()
    job = msgspec.json.decode(sys.argv[1], type=ScriptJob)
    sys.argv = sys.argv[2:]
    if job.options.keep_freed_memory:
        keep_freed_memory()
    recording = _WhenTorchComes(job)
    # Registered first, so it runs last: after the script's threads and its own exit handlers.
    atexit.register(recording.finish)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__cached__=None, __builtins__=builtins, __annotations__={})
    try:
        recording.script = (_find_module if job.module else _find_script)(module)
        recording.await_torch()
        source = recording.script.read_bytes()
        exec(compile(source, recording.script, "exec", dont_inherit=True), vars(module))
    except SystemExit as exit:
        recording.failure = "the script exited with an error" if exit.code else None
        raise
    except BaseException as error:
        recording.note_uncaught(error)
        error.__traceback__ = without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        recording.failure = f"the script raised {type(error).__name__}"
        sys.excepthook = lambda *shown: None  # Python still chooses how to exit.
        raise


def _find_script(module: types.ModuleType) -> Path:
    script = Path(sys.argv[0]).absolute()
    sys.path.insert(0, str(script.resolve().parent))
    module.__file__ = str(script)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(script))
    return script


def _find_module(module: types.ModuleType) -> Path:
    """As `python -m` does. This imports the packages above the module."""
    sys.path.insert(0, str(Path.cwd()))
    name, sys.argv[0] = sys.argv[0], "-m"
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None or spec.origin is None:
        sys.exit(f"No module named {name} can be run.")
    sys.argv[0] = module.__file__ = spec.origin
    vars(module).update(
        __spec__=spec, __loader__=spec.loader, __package__=spec.parent, __cached__=spec.cached
    )
    return Path(spec.origin)


class _WhenTorchComes:
    """Starts only when the script imports torch, since what it does first can affect torch."""

    script: Path

    def __init__(self, job: ScriptJob) -> None:
        self.failure: str | None = None
        self._job = job
        self._pid = os.getpid()
        self._began_ns = time.perf_counter_ns()
        self._recording: ScriptRecording | None = None

    def await_torch(self) -> None:
        AfterImport("torch", self._start)

    def _start(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            from tracekit.record.live.script import ScriptRecording

            self._recording = ScriptRecording(self._job, self.script, self._began_ns)
        except Exception as error:
            problem = (
                f"Recording cannot start with this torch ({type(error).__name__}: {error}). "
                "Upgrade tracekit, or use an earlier torch."
            )
            Path(self._job.report).write_bytes(msgspec.json.encode(ScriptReport(problem=problem)))

    def note_uncaught(self, error: BaseException) -> None:
        if self._recording and os.getpid() == self._pid:
            self._recording.note_uncaught(error)

    def finish(self) -> None:
        if self._recording and os.getpid() == self._pid:
            self._recording.finish(self.failure)
