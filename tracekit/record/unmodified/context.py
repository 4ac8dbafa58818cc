"""`tracekit.recording`: the recording of unmodified scripts, around a loop of the user's choice."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch

from tracekit.errors import TracekitError, UsageError
from tracekit.record.options import Options
from tracekit.record.ranks import join_team
from tracekit.record.unmodified.live import LiveRecording
from tracekit.record.unmodified.live_case import LiveCase
from tracekit.store.runs import folder_name


@dataclass(frozen=True)
class Recording:
    """`folder` is the run, to pass to `tracekit summarize`."""

    folder: Path
    _live: LiveRecording

    def step(self) -> None:
        """End a step here. Once this is called, optimizers and models no longer end steps."""
        self._live.step()


@contextmanager
def recording(
    name: str = "loop",
    *,
    out: str | PathLike[str] = "traces",
    warmups: int | None = None,
    steps: int = 3,
    samples: int | None = None,
) -> Iterator[Recording]:
    """Record a few steps of the loop in this block into a new run under `out/name`.

    The loop runs on to its end. If recording fails midway, that is a warning and no more.
    """
    if any(count is not None and count < 1 for count in (warmups, steps, samples)):
        raise UsageError("warmups, steps and samples must each be at least 1.")
    for outer in list(LiveRecording.running):
        outer.finish("tracekit.recording() began")
    if torch.autograd._profiler_enabled():
        raise TracekitError("A profiler is already running. Use tracekit.recording() outside it.")
    options = Options(warmups=warmups, steps=steps, samples=samples)
    run = join_team().start_run(Path(out).absolute() / folder_name(name), [folder_name(name)])
    script = Path(getattr(sys.modules["__main__"], "__file__", name)).name
    case = LiveCase(script, name, options, run)
    live = LiveRecording(case, options)
    failure = None
    try:
        live.start()
        yield Recording(run.folder, live)
    except BaseException as error:
        failure = f"the loop raised {type(error).__name__}"
        raise
    finally:
        live.finish(failure)
        if case.problem:
            warnings.warn(f"tracekit could not record {name}: {case.problem}", stacklevel=3)
