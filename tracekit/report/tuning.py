"""What `tune` found, as a report to read. Code is never wrapped, so that it can be pasted."""

import html
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracekit.compare.tuned import Fit, Gain, Tried, Tuning, percent
from tracekit.remedies import REMEDIES
from tracekit.remedies.edits import Paste
from tracekit.report import blocks, units
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.escape import printable
from tracekit.wording import counted, duration, shortened, size

_LONGEST_REASON = 200
_OTHER_OUTCOMES = ("no gain", "changes results", "failed", "not tried")
_IDENTICAL = 1e-4


class Code(NamedTuple):
    text: str

    @property
    def shown(self) -> str:
        lines = self.text.split("\n")
        return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)


Part = Block | Code


def as_text(tuning: Tuning, width: int = 80) -> str:
    text = ""
    for part in report(tuning):
        if isinstance(part, Code):
            text += f"\n{part.shown}"
        else:
            follows = isinstance(part, Paragraph) and not part.apart
            text += ("\n" if follows else "\n\n") + blocks.as_text([part], width)
    return text.lstrip("\n")


def as_markdown(tuning: Tuning) -> str:
    def fenced(code: str) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
        return f"{fence}python\n{code}\n{fence}"

    return "\n\n".join(_laid_out(tuning, blocks.as_markdown, fenced))


def as_html(tuning: Tuning) -> str:
    return "".join(_laid_out(tuning, blocks.as_html, lambda c: f"<pre>{html.escape(c)}</pre>"))


def _laid_out(
    tuning: Tuning, prose: Callable[[list[Block]], str], code: Callable[[str], str]
) -> list[str]:
    return [code(p.shown) if isinstance(p, Code) else prose([p]) for p in report(tuning)]


def report(tuning: Tuning) -> list[Part]:
    kept = [tried for tried in tuning.remedies if tried.outcome == "kept"]
    exact = [tried for tried in kept if not tried.lowers_precision]
    rough = [tried for tried in kept if tried.lowers_precision]
    parts: list[Part] = [Paragraph(_headline(tuning, exact)), *_details(tuning, exact)]
    if gain := tuning.lower_precision:
        same = _sameness(rough, exact=False)
        text = f"With lower precision, a further {_speed(gain)}{same}: {_times(gain)}"
        parts += [Paragraph(text, apart=True), *_details(gain, rough)]
    rest = [*_others(tuning.remedies), *tuning.notes]
    may_redraw = {name for name, remedy in REMEDIES.items() if remedy.redraws}
    if redrawing := [tried.id for tried in exact if tried.id in may_redraw]:
        rest.insert(
            0,
            f"With {', '.join(redrawing)}, shuffling, augmentation or dropout may draw other "
            "random numbers, so a whole run can differ as it would with another seed.",
        )
    parts += [Paragraph(text, apart=not index) for index, text in enumerate(rest)]
    return parts + (_fit(tuning.fit) if tuning.fit else [])


def _headline(tuning: Tuning, kept: Sequence[Tried]) -> str:
    case = f"{tuning.case}: " if tuning.case else ""
    if kept:
        return f"{case}{_speed(tuning, ' faster')}{_sameness(kept, exact=True)}: {_times(tuning)}"
    if tuning.before_us is None:
        why = "Interrupted" if tuning.stopped == "interrupted" else "The budget ran out"
        return f"{why} before the script's first steps had run."
    found = "No remedy was proven so far" if tuning.stopped else "No remedy helps"
    if not tuning.remedies:
        found = "No remedy applies"
    at = " at the same precision" if tuning.lower_precision else ""
    return f"{case}{found}{at}: {duration(tuning.before_us)} a step"


def _factor(ratio: float) -> str:
    return f"{1 / ratio:.{2 if ratio > 1 / 2 else 1}f}"


def _speed(gain: Gain, word: str = "") -> str:
    low, high = gain.interval
    return f"{_factor(gain.ratio)}×{word} ({_factor(high)} to {_factor(low)})"


def _times(gain: Gain) -> str:
    return f"{units.time(gain.before_us)} → {units.time(gain.after_us)} a step"


def _sameness(kept: Sequence[Tried], exact: bool) -> str:
    for quantity in ("losses", "outputs"):
        found = [d.found for tried in kept for d in tried.differences if d.quantity == quantity]
        if found and exact:
            alike = f"{quantity} within the original's own spread"
            return f", same {quantity}" if max(found) <= _IDENTICAL else f", {alike}"
        if found:
            return f", {quantity} within {percent(sum(found))}"
    return ""


def _details(gain: Gain, kept: Sequence[Tried]) -> list[Part]:
    before, after = units.size(gain.peak_bytes_before), units.size(gain.peak_bytes_after)
    parts: list[Part] = []
    if before and after:
        parts.append(Paragraph(f"Peak memory: {before}" + (f" → {after}" if kept else "")))
    if kept and not gain.confirmed:
        parts.append(Paragraph("It was stopped before fresh runs could confirm this gain."))
    shown: set[Paste] = set()
    for tried in kept:
        assert tried.ratio
        title = f"{tried.id}, {_factor(tried.ratio)}×"
        if tried.compile_us is not None and tried.pays_off_after_steps is not None:
            steps = counted(tried.pays_off_after_steps, "step")
            title += f". It compiles for {duration(tried.compile_us)}, and pays off after {steps}"
        parts.append(Paragraph(title, apart=True))
        for paste in tried.edits:
            repeated = Paragraph(f"{_place(paste)}, as above")
            parts += [repeated] if paste in shown else _paste(paste)
            shown.add(paste)
    return parts


def _place(paste: Paste) -> str:
    to = f"-{paste.end_line}" if paste.end_line > paste.line else ""
    return f"{paste.file}:{paste.line}{to}"


def _paste(paste: Paste) -> list[Part]:
    action = "insert above it" if paste.action == "insert" else "replace with"
    return [Paragraph(f"{_place(paste)}, {action}:"), Code(paste.code)]


def _others(remedies: Sequence[Tried]) -> list[str]:
    lines = []
    for outcome in _OTHER_OUTCOMES:
        by_reason: dict[str | None, list[str]] = {}
        for tried in remedies:
            if tried.outcome == outcome:
                by_reason.setdefault(tried.reason, []).append(tried.id)
        for reason, names in by_reason.items():
            why = f" ({shortened(reason, _LONGEST_REASON)})" if reason else ""
            lines.append(f"{outcome.capitalize()}: {', '.join(names)}{why}.")
    return lines


def _fit(fit: Fit) -> list[Part]:
    limit, why = size(fit.limit_bytes), f": {fit.reason}" if fit.reason else ""
    if fit.batch_size is None:
        text = f"No batch was found to fit in {limit}{why}."
        if any(one.fits is not False for one in fit.sizes):
            text = f"The largest batch that fits in {limit} is unknown{why}."
    else:
        text = f"A batch of {fit.batch_size:,} fits in {limit}"
        if fit.predicted_batch_size:
            text += f" ({fit.predicted_batch_size:,} was predicted)"
        text += f", and none larger was found{why}." if why else "."
        text += (
            f" Any but the script's {fit.original_batch_size:,} changes the training: its learning "
            "rate and schedule may need changing too."
        )
    parts: list[Part] = [Paragraph(text, apart=True)]
    parts += [part for paste in fit.edits for part in _paste(paste)]
    if fit.change and not fit.edits:
        parts.append(Code(fit.change))
    columns = table(
        fit.sizes,
        {
            "batch": lambda one: units.count(one.batch_size),
            "peak": lambda one: units.size(one.peak_bytes),
            "samples a second": lambda one: units.metric(one.samples_per_second),
            "fits": lambda one: {True: "yes", False: "no", None: "failed"}[one.fits],
        },
    )
    return [*parts, *columns]
