"""`tune`: surveys a script, tries the remedies that apply to it, and proves which ones pay."""

import math
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from tracekit.analysis.timing import STARVED_SHARE
from tracekit.compare.tuned import Fit, Gain, Tried, Tuning
from tracekit.errors import TracekitError, UsageError
from tracekit.experiment.isolation import isolator_for
from tracekit.experiment.tuning.bench import Bench, Variant, step_of
from tracekit.experiment.tuning.fit import Fitter
from tracekit.experiment.tuning.project import Project, code_of
from tracekit.experiment.tuning.search import NO_TIME, Candidate, Search, usual_runs
from tracekit.experiment.tuning.trials import OutOfTimeError, Ran, TrialError, Trials
from tracekit.record.options import Options
from tracekit.record.ranks import rank_and_size
from tracekit.record.source import Program
from tracekit.record.trial.messages import Trial
from tracekit.remedies import REMEDIES
from tracekit.remedies.source import NotApplicable
from tracekit.remedies.unit import Remedy
from tracekit.summary import prediction
from tracekit.wording import counted

BUDGET_SECONDS = 600
_SURVEYED_STEPS, _FEWEST_STEPS = 8, 5
# Shares of the budget: to wait for training after an evaluation, and those kept for later stages.
_PATIENCE, _FOR_PRECISION, _FOR_FIT = 0.1, 0.25, 0.4
_SIZE = re.compile(r"(?i)(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?)b?|b)")


@dataclass(frozen=True, kw_only=True)
class Request:
    """`budget` is in seconds and `fit` in bytes. `choices` are fields of `Options`.

    With `only`, no other remedies are tried. `tell` hears of progress.
    """

    budget: float = BUDGET_SECONDS
    fit: int | None = None
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    choices: dict[str, Any] = field(default_factory=dict)
    tell: Callable[[str], None] = lambda message: None

    def __post_init__(self) -> None:
        if not 0 < self.budget < math.inf:
            raise UsageError("The budget must be a number of seconds above 0.")
        for name in (*self.only, *self.skip):
            if name not in REMEDIES:
                raise UsageError(
                    f"There is no remedy {name!r}. Choose from: {', '.join(REMEDIES)}."
                )

    @property
    def remedies(self) -> list[Remedy]:
        return [REMEDIES[name] for name in self.only or REMEDIES if name not in self.skip]


def bytes_in(text: str) -> int:
    """Of a size such as "24GiB". A "GB" is 10⁹ bytes."""
    found = _SIZE.fullmatch(text.strip())
    if not found or not float(found[1]):
        raise UsageError(f"{text!r} is no amount of memory. Write it like 24GiB or 500MB.")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def tune(program: Program, request: Request) -> Tuning:
    """Ctrl-C ends it with the results so far."""
    if rank_and_size():
        raise UsageError("tune runs a script in one process. Start it without torchrun.")
    began = time.monotonic()
    options = Options(**request.choices)
    if options.loop == "none":
        raise UsageError("tune measures the steps of a loop. Give --loop training or inference.")
    if options.device == "cuda":
        from tracekit.record.machine import choose_device

        choose_device("cuda")
    tuning = Tuning(script=program.module or program.path.name)
    tuning.remedies = [_untried(remedy) for remedy in request.remedies]
    tuning.fit = Fit(limit_bytes=request.fit) if request.fit else None
    tuner = None
    try:
        with (
            tempfile.TemporaryDirectory(prefix="tracekit-") as scratch,
            closing(Trials(program, options, isolator_for(options), Path(scratch))) as trials,
        ):
            tuner = Tuner(trials, request, tuning, began + request.budget)
            tuner.run()
    except OutOfTimeError:
        tuning.stopped = "budget"
    except KeyboardInterrupt:
        tuning.stopped = "interrupted"
    except TrialError as error:
        printed = f"\nIt printed:\n{error.output.rstrip()}" if error.output.strip() else ""
        problem = f"{program.path}: does not run as it is: {error.reason}"
        raise TracekitError(problem + printed) from None
    why = NO_TIME if tuning.stopped == "budget" else "interrupted"
    for tried in tuning.remedies:
        if tried.outcome == "not tried":
            tried.reason = tried.reason or why
    if tuning.fit and not tuning.fit.reason and tuning.stopped and not tuning.fit.sizes:
        tuning.fit.reason = why
    tuning.notes += tuner.hindrances() if tuner else ()
    tuning.seconds = time.monotonic() - began
    return tuning


def _untried(remedy: Remedy) -> Tried:
    return Tried(id=remedy.id, lowers_precision=remedy.lowers_precision)


class Tuner:
    """Fills in `tuning` as it goes."""

    def __init__(self, trials: Trials, request: Request, tuning: Tuning, until: float) -> None:
        self._trials, self._request, self._tuning, self._until = trials, request, tuning, until
        self._bench: Bench | None = None

    def hindrances(self) -> Iterator[str]:
        """A busy machine, and a budget that was too small."""
        bench, budget = self._bench, self._request.budget
        if bench and (starved := median(bench.starved)) >= STARVED_SHARE:
            has_workers = any(loader.workers for loader in bench.survey.loaders)
            cause = ", perhaps with the loader's own workers" if has_workers else ""
            yield (
                f"The machine was busy{cause}: the script waited for a core {starved:.0%} of the "
                "time. With cores to spare its steps are shorter, and other remedies may pay."
            )
        if self._tuning.stopped == "budget":
            needed = bench.seconds * usual_runs(len(self._tuning.remedies)) if bench else 0
            minutes = math.ceil(max(budget + needed, 2 * budget) / 60)
            yield f"The budget was too small. Try --budget {minutes * 60}."

    def run(self) -> None:
        request, tuning = self._request, self._tuning
        surveyed = self._survey()
        assert surveyed.report.survey
        project = Project(surveyed.report.survey)
        tuning.device, tuning.loop = project.script.survey.device, project.script.survey.loop
        tuning.before_us = tuning.after_us = step_of(surveyed.report)
        candidates = self._candidates(project)
        bench = self._bench = Bench(self._trials, project, surveyed, request.budget)
        bench.until = self._until
        best = bench.original()
        if not best.checked.report.results:
            tuning.notes.append("The loop shows no losses or outputs, so none were compared.")
        self._order(candidates)
        exact = [one for one in candidates if not one.remedy.lowers_precision]
        rough = [one for one in candidates if one.remedy.lowers_precision]
        searches_end = self._before(self._until, _FOR_FIT if tuning.fit else 0)
        exact_end = self._before(searches_end, _FOR_PRECISION if rough else 0)
        best = self._search(bench, best, exact, tuning, exact_end)
        if rough:
            try:
                tuning.lower_precision = Gain()
                self._search(bench, best, rough, tuning.lower_precision, searches_end)
            finally:
                if not any(one.tried.outcome == "kept" for one in rough):
                    tuning.lower_precision = None
        if tuning.fit:
            bench.until = self._until
            Fitter(bench, best, tuning.fit, request.tell).run()
            tuning.stopped = "budget" if tuning.fit.reason == NO_TIME else tuning.stopped

    def _survey(self) -> Ran:
        trials, tuning = self._trials, self._tuning
        self._request.tell("running the script as it is")
        trials.choose_case(self._until)
        if trials.plan and trials.case:
            tuning.case = trials.case.name
            if len(trials.plan.cases) > 1:
                cases = counted(len(trials.plan.cases), "case")
                tuning.notes.append(f"This is the first of {cases}. Choose with --scenario, --set.")
        trial = Trial(steps=_SURVEYED_STEPS, patience=self._request.budget * _PATIENCE)
        ran = trials.run(trial, self._until)
        if ran.report.steps < _FEWEST_STEPS or step_of(ran.report) == math.inf:
            raise TracekitError(
                f"{tuning.script}: has {counted(ran.report.steps, 'step')}, and tuning needs "
                f"{_FEWEST_STEPS}, some of which do not compile. A step is an optimizer's update, "
                "a backward pass or a model's call. Let the script run for longer."
            )
        return ran

    def _candidates(self, project: Project) -> list[Candidate]:
        tuning, candidates = self._tuning, []
        for tried in tuning.remedies:
            remedy = REMEDIES[tried.id]
            try:
                proposals = list(remedy.propose(project.script))
            except NotApplicable as why:
                tuning.not_applicable[remedy.id] = str(why)
                continue
            tried.edits = project.pastes(proposals[0].edits, proposals[0].edits)
            tried.change = code_of(tried.edits)
            candidates.append(Candidate(remedy, proposals, tried))
        tuning.remedies = [candidate.tried for candidate in candidates]
        return candidates

    def _order(self, candidates: list[Candidate]) -> None:
        """By predicted gain. Compiling comes last, since it slows every trial after it."""
        for remedy, _, tried in candidates:
            if remedy.change and self._trials.trace:
                with suppress(TracekitError):
                    change = prediction.Request(changes=(remedy.change,))
                    tried.predicted_ratio = prediction.predict([self._trials.trace], change).ratio
        candidates.sort(
            key=lambda one: (
                one.remedy.lowers_precision,
                one.remedy.compiles,
                one.remedy.replaces is not None,
                one.tried.predicted_ratio or 1,
            )
        )
        self._tuning.remedies = [candidate.tried for candidate in candidates]

    def _search(
        self, bench: Bench, start: Variant, candidates: list[Candidate], gain: Gain, until: float
    ) -> Variant:
        search = Search(bench, start, gain, self._request.tell)
        search.run(candidates, until)
        if search.ran_out:
            self._tuning.stopped = "budget"
        return search.best

    @staticmethod
    def _before(end: float, share: float) -> float:
        return end - share * max(end - time.monotonic(), 0)
