"""`tracekit.recording`: the recording of unmodified scripts, around a loop of the user's choice."""

import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tracekit.errors import TracekitError, UsageError
from tracekit.record.live.case import LiveCase
from tracekit.record.live.recording import LiveRecording
from tracekit.record.objects import ipython_shell
from tracekit.record.options import Options
from tracekit.record.ranks import join_team
from tracekit.store.runs import folder_name

if TYPE_CHECKING:
    from tracekit.api.loading import Loaded


@dataclass(frozen=True)
class Recording:
    """`folder` is the run, to pass to `tracekit summarize`."""

    folder: Path
    _live: LiveRecording | None

    def step(self) -> None:
        """End a step here. Once this is called, optimizers and models no longer end steps."""
        if self._live:
            self._live.end_step()

    def report(self) -> "Loaded":
        """What `tracekit.load` gives for the run, as far as it has come."""
        from tracekit.api.loading import load

        return load(self.folder)


@contextmanager
def recording(
    name: str = "loop",
    *,
    out: str | PathLike[str] = "traces",
    warmups: int | None = None,
    from_step: int | None = None,
    steps: int = 3,
    samples: int | None = None,
    loop: Literal["training", "inference", "none"] | None = None,
    lines: bool = True,
    lines_in: str | Sequence[str] = (),
    show: bool = True,
) -> Iterator[Recording]:
    """Record a few steps of the loop in this block into a new run under `out/name`.

    The loop runs on to its end. If recording fails midway, that is a warning and no more. In a
    notebook the report follows the block, unless `show` is false. `lines_in` names installed
    packages whose lines are to be followed as well as the user's own.
    """
    if steps < 1 or (warmups or 0) < 0 or (samples is not None and samples < 1):
        raise UsageError("steps and samples must each be at least 1, and warmups at least 0.")
    if from_step is not None and (from_step < 0 or loop == "none"):
        raise UsageError('from_step must be at least 0, and cannot go with loop="none".')
    if loop not in (None, "training", "inference", "none"):
        raise UsageError(f'loop must be "training", "inference" or "none", not {loop!r}.')
    began_ns = time.perf_counter_ns()
    LiveRecording.make_way_for_another()
    options = Options(
        warmups=warmups,
        steps=steps,
        samples=samples,
        loop=loop,
        from_step=from_step,
        lines=lines,
        lines_in=(lines_in,) if isinstance(lines_in, str) else tuple(lines_in),
    )
    run = join_team().start_run(Path(out).absolute() / folder_name(name), [folder_name(name)])
    script = Path(getattr(sys.modules["__main__"], "__file__", name)).name
    case = LiveCase(script, name, options, run)
    live = LiveRecording.begin(case, options, as_region=True, began_ns=began_ns)
    failure = None
    recorded = Recording(run.folder, live)
    try:
        yield recorded
    except BaseException as error:
        if live:
            live.note_uncaught(error)
        failure = f"the loop raised {type(error).__name__}"
        raise
    finally:
        if live:
            live.finish(failure)
        if case.problem:
            warnings.warn(f"tracekit could not record {name}: {case.problem}", stacklevel=3)
        if show and _is_in_a_notebook():
            _display(recorded)


def _is_in_a_notebook() -> bool:
    return hasattr(ipython_shell(), "kernel")


def _display(recorded: Recording) -> None:
    try:
        report = recorded.report()
    except TracekitError:  # The warning has said why there is none.
        return
    sys.modules["IPython"].display.display(report)
