"""The stored case of a loop that someone else runs, written as its parts come in."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.record import internals
from tracekit.record.folders import case_folder
from tracekit.record.live.steps import Evidence
from tracekit.record.options import Options
from tracekit.record.passes import Passes
from tracekit.record.privacy import storable_error
from tracekit.record.save import NoOperatorsError
from tracekit.record.source_notes import SourceNotes
from tracekit.record.storing import case_of, store_capture
from tracekit.record.tracer import Capture
from tracekit.store.case import CASE_FILE, Case, Loop, Outcome, Timing, Trigger
from tracekit.store.runs import RunWriter, replace_file
from tracekit.wording import counted

_AS_ONE_REGION = 'To trace it whole, record with --loop none (in Python, loop="none").'
_CHILDREN = (
    "The processes that the script starts are not recorded. Start them with torchrun, or put "
    "tracekit.recording() around their loop."
)


def _has_started_processes() -> bool:
    return any(name.startswith("multiprocessing.popen_") for name in list(sys.modules))


class Measured(NamedTuple):
    """The passes over the steps that one kind of evidence ends."""

    passes: Passes
    evidence: Evidence
    name: str | None
    optimizers: int = 1


class _Worth(NamedTuple):
    """Orders traces, each field outweighing the next."""

    evidence: Evidence
    warm: bool
    steps: int


class LiveCase:
    """The one case of `run`. With no run, there is no trace and only `timing` is kept.

    `may_train` holds until it is known that no training follows a loop that does not train.
    """

    def __init__(self, script: str, scenario: str, options: Options, run: RunWriter | None) -> None:
        self.wants_trace = run is not None
        self.may_train = options.loop is None
        self.timing: Timing | None = None
        self.problem: str | None = None
        self.script, self.scenario = script, scenario
        self._options = options
        self._run = run
        self._stored: Case | None = None
        self._traced: Measured | None = None
        self._worth: _Worth | None = None
        self._span: tuple[int, int] | None = None
        self._cut_short_by: str | None = None
        self._trace_warnings: list[str] = []
        self._later_stage: str | None = None
        self._compiled_before_us = internals.compile_us()

    def compile_us(self) -> float:
        """Since this recording began, which in a notebook need not be the first."""
        return max(internals.compile_us() - self._compiled_before_us, 0)

    @property
    def run(self) -> RunWriter:
        assert self._run
        return self._run

    @property
    def folder(self) -> Path:
        return self.folder_beside("")

    def folder_beside(self, suffix: str) -> Path:
        """That of a further trace, which readers find as they find any case."""
        return case_folder(self.run.folder, next(iter(self.run.outcomes)) + suffix)

    def would_store(self, steps: int, warm: bool, measured: Measured | None) -> bool:
        worth = _Worth(measured.evidence if measured else Evidence.NOTHING, warm, steps)
        return self._worth is None or worth >= self._worth

    def store(
        self, capture: Capture, measured: Measured | None, cut_short_by: str | None = None
    ) -> None:
        if not self.would_store(capture.steps, capture.warm, measured):
            capture.discard()
            return
        case = case_of(capture, script=self.script, scenario=self.scenario)
        case.loop = self._loop(measured, capture.span)
        try:
            store_capture(self.folder, case, capture)
        except NoOperatorsError:
            return
        evidence = measured.evidence if measured else Evidence.NOTHING
        self._stored, self._traced, self._span = case, measured, capture.span
        self._worth = _Worth(evidence, capture.warm, capture.steps)
        self._cut_short_by, self._trace_warnings = cut_short_by, case.warnings
        self._note(Outcome(case="", status="recorded"))

    def store_further(
        self, capture: Capture, measured: Measured, trigger: Trigger, timing: Timing
    ) -> None:
        """`timing` has the steps just before the trace."""
        assert capture.span
        case = case_of(capture, script=self.script, scenario=self.scenario, trigger=trigger)
        case.loop = timing.loop = self._loop(measured, capture.span)
        if case.loop:
            case.loop.timed = None
        case.timings = [timing] if timing.step_us else []
        case.position = capture.span[0]
        store_capture(self.folder_beside(f"-step-{capture.span[0]}"), case, capture)

    def note_later_stage(self, step: int, optimizer: str | None) -> None:
        self._later_stage = self._later_stage or (
            f"From about step {step} another optimizer ({optimizer}) leads, so the trace and the "
            "timed steps are of the first stage alone. Choose a later one with --from-step."
        )

    def store_timing(self, measured: Measured | None, warnings: tuple[str, ...] = ()) -> None:
        """A stored trace goes with the timings of its own loop."""
        measured = self._traced if self._stored else measured
        loop = self._loop(measured, self._span)
        self.timing = None
        if measured and measured.passes.timing.step_us:
            self.timing = measured.passes.timing
            self.timing.loop = loop
            self.timing.compile_us = self.compile_us() or None
        if case := self._stored:
            case.loop, case.timings = loop, [self.timing] if self.timing else []
            case.warnings = [*self._trace_warnings, *warnings]
            case.warnings += measured.passes.warnings if measured else []
            case.compilation = SourceNotes.current().compilation()
            replace_file(self.folder / CASE_FILE, case)

    def conclude(
        self, measured: Measured | None, steps: int, failure: str | None, obstacle: str | None
    ) -> None:
        """The loop is over after `steps`. `obstacle` is what last got in a trace's way."""
        if self.wants_trace and not self._stored:
            if obstacle:
                raise TracekitError(f"No step could be traced, as {obstacle}. Take that out.")
            if steps and self._options.from_step is not None:
                raise TracekitError("The loop ended before the step given with --from-step.")
            if failure:
                raise TracekitError(f"No step had ended when {failure}.")
            raise NoOperatorsError(
                "it showed no step: no call of a model, backward pass or optimizer. "
                + (_CHILDREN if _has_started_processes() else _AS_ONE_REGION)
            )
        self.store_timing(measured, tuple(self._shortcomings(measured, steps, failure)))

    def _shortcomings(
        self, measured: Measured | None, steps: int, failure: str | None
    ) -> list[str]:
        said = []
        if self._worth and self._traced is None:
            if self._cut_short_by and not failure:
                said.append(f"The trace ends where {self._cut_short_by}. {_AS_ONE_REGION}")
        elif self._worth and measured and self._worth.evidence < measured.evidence:
            said.append("The training ended before a step of it was traced. Let it run for longer.")
        elif self._worth and self._traced and not self._traced.passes.timing.profiled_step_us:
            kept = "fewer steps than asked for are" if self._worth.warm else "the warm-up is"
            said.append(
                f"The trace ends where {self._cut_short_by}, so {kept} in it."
                if self._cut_short_by and self._cut_short_by != failure
                else f"The loop ended after {counted(steps, 'step')}, so {kept} in the trace. "
                "Let it run for longer, or lower --warmups and --steps."
            )
        if self._later_stage:
            said.append(self._later_stage)
        if steps <= 1 and _has_started_processes():
            said.append(_CHILDREN)
        if failure:
            said.append(f"The recording ended when {failure}.")
        return said

    def _loop(self, measured: Measured | None, traced: tuple[int, int] | None) -> Loop | None:
        if measured is None:
            return None
        kind: Any = measured.evidence.name.lower()
        may_train = self.may_train and measured.evidence is Evidence.MODEL
        timed = measured.passes.timed
        loop = Loop(kind=kind, name=measured.name, traced=traced, timed=timed, may_train=may_train)
        loop.optimizers = measured.optimizers if measured.optimizers > 1 else None
        return loop

    def fail(self, error: Exception) -> None:
        is_ours = isinstance(error, TracekitError)
        self.problem = str(error) if is_ours else f"{type(error).__name__}: {error}"
        if not self._stored:
            outcome = Outcome(case="", status="failed", reason=storable_error(error))
            if isinstance(error, NoOperatorsError):
                outcome.status = "skipped"
            self._note(outcome)

    def _note(self, outcome: Outcome) -> None:
        if self._run:
            outcome.case = next(iter(self._run.outcomes))
            self._run.outcomes[outcome.case] = outcome
            try:
                self._run.save()
            except TracekitError as error:
                self.problem = self.problem or str(error)
