"""The viewer as one HTML file: its front end, and as much of the figures as the size cap allows."""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tracekit.compare import Comparison, compare_sides
from tracekit.compare.sides import load_side
from tracekit.errors import FileError, TracekitError
from tracekit.store.case import Run
from tracekit.store.discover import Source, discover
from tracekit.summary import Options, Summary, TraceSummary, cache, combine, summarize
from tracekit.summary.captures import with_captures
from tracekit.trace.parallel import Progress
from tracekit.viewer import assets, pages, tunings
from tracekit.viewer.comparison import comparison_page, relocated_comparison, usual_pair
from tracekit.viewer.events import EventPages
from tracekit.viewer.fallback import fallback
from tracekit.viewer.paths import Roots, shareable
from tracekit.viewer.runs import read_runs, run_briefs
from tracekit.wording import counted, duration, size

SIZE_CAP = 10_000_000
_ROOM_FOR_NOTES = 50_000
_MOST_IN_DETAIL = 48
_MOST_RANKS_IN_DETAIL = 4
_SHARES_OF_THE_FIRST = 20
_MOST_ROWS = 5000
_FEWEST_ROWS = 25
_BYTES_A_ROW = 120
_BYTES_A_SPAN = 24
_FEWEST_SPANS = 1000
_MOST_SPANS = 150_000
_TEXT = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"')  # a string in JSON
_ENTRY = 'import "tracekit/file.js";'


def read(
    paths: Iterable[str], options: Options, *, all_runs: bool, progress: Progress
) -> tuple[Summary, Source | None]:
    """As `summarize`. A lone trace's events are kept for `render`, and its source is given."""
    found = discover(paths, all_runs=all_runs, whole_runs=True)
    reduce = partial(cache.reduced, options=options, progress=progress)
    summary = combine(found, with_captures(found.sources, reduce))
    is_lone = len(found.sources) == len(summary.traces) == 1
    return summary, found.sources[0] if is_lone else None


def render(
    summary: Summary,
    comparison: Comparison | None = None,
    cap: int = SIZE_CAP,
    lone: Source | None = None,
) -> bytes:
    """The report opens at the comparison if one is given. A summary that has a pair of runs, or
    of traces, gets its own."""
    folders = [trace.run for trace in summary.traces if trace.run]
    folders += [remark.path for remark in summary.remarks if remark.path]
    files = [trace.path for trace in summary.traces if not trace.run]
    roots = Roots.above([*folders, *files, *(skipped.path for skipped in summary.skipped)])
    runs, moved = read_runs(folders), pages.relocated(summary, roots)
    briefs = run_briefs(runs, roots, (trace.run for trace in summary.traces))
    tuned = {roots.name(path): one for path, one in tunings.among(summary.skipped).items()}
    index = pages.index(moved, briefs, tuned)
    if comparison:
        sides = Roots.above([comparison.before, comparison.after])
        compared = {"compare": relocated_comparison(comparison, sides)}
        index["opens_at"] = "compare"
    else:
        compared, index["ordered_by"] = _own_comparisons(summary, runs, roots)
    index["comparisons"] = list(compared)
    head = _head(fallback(moved, compared.get("compare"), tuned))
    head += _block("plotly", assets.chart_library())
    head += b"".join(_block(name, comparison_page(one)) for name, one in compared.items())
    room = cap - len(head) - len(_block("index", index)) - _ROOM_FOR_NOTES
    if room < 0:
        raise TracekitError(
            f"The list of {counted(len(summary.traces), 'trace')} alone is over the report's "
            f"limit of {size(cap)}. Summarize fewer at once, or use `tracekit view`."
        )
    older_runs = {run.path for run in briefs if run.superseded}
    contents = _Contents(summary, roots, room, older_runs, lone)
    index |= {"left_out": contents.left_out, "with_events": contents.with_events}
    return b"".join([head, *contents.blocks, _block("index", index), b"</body></html>\n"])


def render_comparison(comparison: Comparison) -> bytes:
    """With the views of those of its traces that were kept."""
    sides = [side for case in comparison.cases for side in (case.before, case.after)]
    paths = [path for side in sides for path in (side.path, *side.captured_in)]
    return render(summarize(filter(None, paths), pages.OPTIONS), comparison)


def _own_comparisons(
    summary: Summary, runs: dict[str, Run], roots: Roots
) -> tuple[dict[str, Comparison], str | None]:
    """The usual pair in both orders, by their blocks' names, and what decided the first."""
    in_a_job = {rank.path for job in summary.jobs if len(job.ranks) > 1 for rank in job.per_rank}
    shown = {trace.run for trace in summary.traces if trace.traced}
    traces = [
        trace.path
        for trace in summary.traces
        if trace.path not in in_a_job and trace.traced and not (trace.is_capture or trace.trigger)
    ]
    captures = {trace.path: trace.captured_in for trace in summary.traces}
    if not (pair := usual_pair({path: runs[path] for path in runs.keys() & shown}, traces)):
        return {}, None
    try:
        before, after = (
            load_side(path, captures.get(path, ())) for path in (pair.before, pair.after)
        )
    except FileError:  # as when only a cluster's workers can reach them
        return {}, None
    both = {"compare": compare_sides(before, after), "swapped": compare_sides(after, before)}
    return {name: relocated_comparison(one, roots) for name, one in both.items()}, pair.ordered_by


def _block(name: str, value: object) -> bytes:
    """Base64 cannot end its element, whatever the names in it say."""
    packer = zlib.compressobj(wbits=zlib.MAX_WBITS + 16)
    raw = value if isinstance(value, bytes) else _TEXT.sub(_shared, msgspec.json.encode(value))
    packed = base64.b64encode(packer.compress(raw) + packer.flush())
    return b'<script type="application/gzip" data-block="%s">%s</script>\n' % (
        name.encode(),
        packed,
    )


def _shared(found: re.Match[bytes]) -> bytes:
    """Paths turn up in any text: frames' names, warnings, a scenario's parameters."""
    if b"/" not in found[0]:
        return found[0]
    return msgspec.json.encode(shareable(msgspec.json.decode(found[0])))


def _module(path: Path) -> str:
    """A module in the page has no folder, so it finds the others by name."""
    code = re.sub(rb'from "\./', b'from "tracekit/', path.read_bytes())
    return f"data:text/javascript;base64,{base64.b64encode(code).decode()}"


def _head(without_scripts: str) -> bytes:
    modules = {
        f"tracekit/{path.name}": _module(path) for path in sorted(assets.FOLDER.glob("*.js"))
    }
    imports = json.dumps({"imports": modules})
    digests = (hashlib.sha256(script.encode()).digest() for script in (imports, _ENTRY))
    allowed = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data: blob:; \
style-src 'unsafe-inline'; script-src data: blob: {allowed}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tracekit report</title><link rel="icon" href="data:,">
<style>{(assets.FOLDER / "style.css").read_text("utf-8")}</style>
<script type="importmap">{imports}</script>
<script type="module">{_ENTRY}</script>
</head><body><noscript><p>Open this file in a browser with JavaScript for all its views.</p>
{without_scripts}</noscript>
""".encode()


class _Contents:
    """Shares the room out: up to half for the traces' tables, and the rest for their events.

    Small traces go first, and leave what they do not need to the large ones.
    """

    def __init__(
        self, summary: Summary, roots: Roots, room: int, older_runs: set[str], lone: Source | None
    ) -> None:
        self.blocks: list[bytes] = []
        self.left_out: list[str] = []
        self.with_events: list[str] = []
        self._roots, self._lone = roots, lone
        self._position = {trace.path: position for position, trace in enumerate(summary.traces)}
        first, rest = _by_interest(summary)
        first.sort(key=lambda trace: bool(trace.run and roots.name(trace.run) in older_runs))
        room -= self._add_tables(sorted(first, key=_events), rest, room // 2)
        in_detail = [trace for trace in first if trace.traced][:_MOST_IN_DETAIL]
        traced = sum(trace.traced for trace in summary.traces)
        self._add_events(sorted(in_detail, key=_events), room, traced)

    def _add_tables(self, first: list[TraceSummary], rest: list[TraceSummary], room: int) -> int:
        used, shortened, missing = 0, 0, 0
        shares = len(first) * _SHARES_OF_THE_FIRST + len(rest)
        for done, trace in enumerate(first + rest):
            own = _SHARES_OF_THE_FIRST if done < len(first) else 1
            share, shares = (room - used) * own // shares, shares - own
            most = min(max(share // _BYTES_A_ROW, _FEWEST_ROWS), _MOST_ROWS)
            while True:
                page = pages.trace_page(trace, self._roots, most)
                block = _block(f"trace {self._position[trace.path]}", page)
                if len(block) <= share or most == _FEWEST_ROWS:
                    break
                most = max(most // 2, _FEWEST_ROWS)
            if used + len(block) > room:
                missing += 1
                continue
            self.blocks.append(block)
            used += len(block)
            shortened += max(page.rows.values()) > most
        if shortened:
            self.left_out.append(
                f"Tables of {counted(shortened, 'trace')} keep only their costliest rows."
            )
        if missing:
            self.left_out.append(f"There are no tables for {counted(missing, 'trace')}.")
        return used

    def _add_events(self, traces: list[TraceSummary], room: int, total: int) -> None:
        resolutions = []
        for done, trace in enumerate(traces):
            share = room // (len(traces) - done)
            try:
                lone = self._lone and EventPages(cache.analysed(self._lone), trace)
                events = lone or EventPages.read(trace)
            except FileError as error:  # as when only a cluster's workers can reach it
                self.left_out.append(f"{self._roots.name(trace.path)}: {error.reason}")
                continue
            most = min(share // _BYTES_A_SPAN, _MOST_SPANS)
            while most >= _FEWEST_SPANS:
                parts = events.everything(most)
                blocks = [_block(f"{n} {self._position[trace.path]}", p) for n, p in parts.items()]
                if (length := sum(map(len, blocks))) <= share:
                    self.blocks += blocks
                    self.with_events.append(self._roots.name(trace.path))
                    room -= length
                    resolutions += _resolutions(parts)
                    break
                most = int(most * min(0.9 * share / length, 0.7))
        if resolutions:
            self.left_out.append(
                f"Spans of up to {duration(max(resolutions) / 1000)} are merged in "
                f"{counted(len(resolutions), 'timeline')}."
            )
        if (kept := len(self.with_events)) < total:
            self.left_out.append(
                f"{total - kept:,} of {counted(total, 'trace')} have no timeline, memory curve or "
                "links between operators, kernels, modules and lines."
            )


def _events(trace: TraceSummary) -> int:
    on_host = int(np.sum(trace.operators.columns.get("calls", 0)))
    return on_host + sum(row.calls for row in trace.kernels)


def _resolutions(parts: dict[str, Any]) -> list[int]:
    coarsest = max(part.resolution_ns for name, part in parts.items() if name.startswith("window"))
    return [coarsest] if coarsest else []


def _by_interest(summary: Summary) -> tuple[list[TraceSummary], list[TraceSummary]]:
    """The traces worth showing event by event, and the others: a job has its straggler and its
    first few ranks."""
    spare = set()
    for job in summary.jobs:
        ranks = sorted(job.per_rank, key=lambda one: one.rank != job.straggler)
        spare |= {one.path for one in ranks[_MOST_RANKS_IN_DETAIL:]}
    first = [trace for trace in summary.traces if trace.path not in spare]
    return first, [trace for trace in summary.traces if trace.path in spare]
